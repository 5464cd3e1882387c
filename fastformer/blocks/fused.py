"""A layer as one autograd node, over launches that were planned when it was first seen."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fastformer.backends import choice, plans, tracing
from fastformer.blocks import planning, reading
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.blocks.planning import Program
from fastformer.blocks.spec import Block
from fastformer.blocks.stages import Pass, Slot
from fastformer.ops.arguments import SEEDS, autocast_dtype
from fastformer.ops.attention_operator import check_offsets
from fastformer.ops.checking import are_plain, watcher
from fastformer.ops.operator import no_derivative

_programs: plans.Cache[Program | None] = plans.Cache()
_describe = attrgetter("shape", "dtype", "device")
_OFFSETS = (torch.int32, torch.int64)
_Layouts = tuple[Layout, Layout | None]


def try_run(
    block: Block, layer: nn.Module, x: Tensor, normalized: Tensor | None, context: Context
) -> Any:
    """The layer's result, or None if it takes the composed ops."""
    found = reading.read(block, layer)
    queries, memory, keys = context[:3]
    if found is None or not isinstance(x, Tensor):
        return None
    inputs = [x, normalized, memory, queries.bias, keys and keys.bias, *found.parameters]
    if not are_plain((*inputs, queries.mask, keys and keys.mask)):
        return None
    own = _arrangement(queries, x, queries)
    other = True if memory is None or keys is None else _arrangement(keys, memory, queries)
    if not (own and other) or (normalized is not None and _describe(normalized) != _describe(x)):
        return None

    device = x.device
    parameters = tuple([None if p is None else _describe(p) for p in found.parameters])
    call = own, other, normalized is None, context.attention_dropout, autocast_dtype(device)
    key = block, found.facts, parameters, call, choice.settings(device)
    program = _programs.get(key, False)
    if program is False:
        program = _programs.keep(
            key, planning.plan(block, found, x, normalized is not None, context)
        )
    if not isinstance(program, Program):
        return None

    if program.backend.name == "cpu" and queries.cu_seqlens is not None:
        check_offsets("cu_seqlens_q", queries.cu_seqlens, x.numel() // x.shape[-1])
        if keys is not None and keys.cu_seqlens is not None and memory is not None:
            check_offsets("cu_seqlens_k", keys.cu_seqlens, memory.numel() // memory.shape[-1])
    if tracing.open_traces:
        for op, backend in program.calls:
            choice.trace_kernel(op, backend)
    if torch.is_grad_enabled():
        results = _apply(*inputs, program, (queries, keys))[1:]
    else:
        results, _ = _forward(program, (queries, keys), inputs, ())
    return results if program.closes else results[0]


def _arrangement(layout: Layout, tokens: Tensor, queries: Layout) -> tuple[Any, ...] | None:
    """What a plan depends on, or None if the kernels cannot take these tokens so laid out."""
    batch, length, offsets = layout[:3]
    shape, device, count = tokens.shape, tokens.device, tokens.numel()
    if not (count and shape) or batch != queries.batch:
        return None
    terms: list[Any] = []
    if offsets is not None:
        wanted = queries.cu_seqlens
        if wanted is None or layout.mask is not None or layout.bias is not None:
            return None
        if offsets.dtype not in _OFFSETS or _describe(offsets) != (
            (batch + 1,),
            wanted.dtype,
            device,
        ):
            return None
        if not offsets.is_contiguous():
            return None
    elif count != batch * length * shape[-1] or queries.cu_seqlens is not None:
        return None
    for term in (layout.mask, layout.bias):
        if term is None:
            terms.append(None)
            continue
        sizes = term.shape
        if len(sizes) != 4 or sizes[0] not in (1, batch) or term.device != device:
            return None
        if sizes[2] not in (1, queries.length) or sizes[3] not in (1, length):
            return None
        terms.append((sizes[1], term.dtype, term.requires_grad))
    return shape[-1], tokens.dtype, device, offsets is None, layout.causal, layout.window, *terms


def _forward(
    program: Program, layouts: _Layouts, inputs: Sequence[Any], needed: Sequence[bool]
) -> tuple[tuple[Tensor, ...], list[Any]]:
    """The results, and what the backward pass needs: the seeds first."""
    x, normalized, memory = inputs[:3]
    seeds = torch.randint(SEEDS, (program.seeds,), device=x.device) if program.seeds else None
    run = Pass(
        needed, any(needed), layouts, () if seeds is None else seeds.unbind(), [seeds], inputs
    )

    # One launch casts or joins all the operands.
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for product in program.products:
        product.stage(run, targets, sources)
    stream = x.contiguous().view(-1, x.shape[-1])
    operands = [stream if normalized is None else normalized, memory]
    for place, tokens in enumerate(operands):
        if tokens is not None and (place or program.steps[0].opening is None):
            operands[place] = tokens = tokens.contiguous().view(-1, tokens.shape[-1])
            if tokens.dtype != program.dtype:
                operands[place] = torch.empty_like(tokens, dtype=program.dtype)
                targets.append(operands[place])
                sources.append(tokens)
    if targets:
        torch._foreach_copy_(targets, sources)
    del targets, sources
    tokens, run.memory = operands

    for step in program.steps:
        if step.opening is not None:
            tokens = step.opening.forward(run, stream)
        # A view made inside the node could not be changed in place afterwards.
        shape = x.shape if step is program.steps[-1] else stream.shape
        stream, tokens = step.sum.forward(run, step.body.forward(run, tokens), stream, shape)
    return (stream, tokens) if program.closes else (stream,), run.saved


def _backward(
    program: Program, run: Pass, shapes: Sequence[Any], grad: Tensor, grad_tokens: Any = None
) -> list[Any]:
    run.grads = [None] * len(run.needed)
    grads = run.grads
    grad = grad.contiguous().view(-1, grad.shape[-1])
    if grad_tokens is not None:
        grad_tokens = grad_tokens.contiguous()
    for step in reversed(program.steps):
        grad_update, grad = step.sum.backward(run, grad, grad_tokens)
        is_first = step is program.steps[0]
        if step.reads_stream:
            grad_tokens = grad if not is_first or run.needed[Slot.X] else None
        elif is_first and step.opening is None:
            grad_tokens = torch.empty_like(grad) if run.needed[Slot.NORMALIZED] else None
            grads[Slot.NORMALIZED] = grad_tokens
        else:
            grad_tokens = torch.empty_like(grad_update)
        step.body.backward(run, grad_update, grad_tokens, step.reads_stream)
        del grad_update
        if step.opening is not None:
            grad = step.opening.backward(run, grad_tokens, grad)
    grads[Slot.X] = grad if run.needed[Slot.X] else None
    for slot, shape in enumerate(shapes):
        if grads[slot] is not None:
            grads[slot] = grads[slot].view(shape)
    return grads


class _Layer(torch.autograd.Function):
    """The first result is empty. It is what links the gradients to this node; see `_Gradients`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *inputs, program, layouts = arguments
        results, saved = _forward(program, layouts, inputs, ctx.needs_input_grad)
        x, memory, anchor = inputs[Slot.X], inputs[Slot.MEMORY], results[0].new_empty(0)
        ctx.program, ctx.shapes = (
            program,
            (x.shape, x.shape, None if memory is None else memory.shape),
        )
        ctx.layouts = []
        terms: list[Tensor | None] = []
        for layout in filter(None, layouts):
            ctx.layouts.append((layout.batch, layout.length, layout.time_major))
            terms += (layout.cu_seqlens, layout.mask, layout.bias)
        ctx.save_for_backward(anchor, *terms, *saved)
        ctx.set_materialize_grads(False)
        return anchor, *results

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Any) -> tuple[Any, ...]:
        anchor, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that each is freed when its stage is done
        layouts: list[Any] = [None, None]
        for side, (batch, length, time_major) in enumerate(ctx.layouts):
            offsets, mask, bias = saved[:3]
            del saved[:3]
            offsets = offsets if offsets is None else offsets.contiguous()
            layouts[side] = Layout(batch, length, offsets, None, None, time_major, mask, bias)
        if not are_plain(saved):
            raise RuntimeError("a tensor that a fused layer saved came back without plain memory")
        # A saved-tensor hook may have changed any layout.
        seeds, *saved = [tensor if tensor is None else tensor.contiguous() for tensor in saved]
        draws = () if seeds is None else seeds.unbind()
        run = Pass(ctx.needs_input_grad, True, (layouts[0], layouts[1]), draws, saved)

        if grads[0] is None or grads[-1] is None:
            given = grads[-1] if grads[0] is None else grads[0]
            if given is None:
                return (None,) * len(run.needed)
            grads = tuple([torch.zeros_like(given) if grad is None else grad for grad in grads])
        if torch.is_grad_enabled() or watcher() == "transform" or not are_plain(grads):

            def compute(*grads: Tensor) -> list[Any]:
                return _backward(ctx.program, replace(run, saved=list(saved)), ctx.shapes, *grads)

            return _Gradients.apply(compute, anchor, *grads)
        return tuple(_backward(ctx.program, run, ctx.shapes, *grads))


class _Gradients(torch.autograd.Function):
    """A backward pass that is itself recorded or mapped, or that gets lazy tensors."""

    @staticmethod
    def forward(compute: Any, anchor: Tensor, *grads: Tensor) -> tuple[Any, ...]:
        if any(map(torch._C._functorch.is_legacy_batchedtensor, grads)):
            raise RuntimeError(
                "fastformer's kernels cannot take is_grads_batched; use torch.func.vmap, or "
                'run the forward pass under use_backend("reference")'
            )
        return tuple(compute(*[grad.new_empty(grad.shape).copy_(grad) for grad in grads]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise no_derivative("fused layer")

    @staticmethod
    def vmap(info: Any, axes: Any, compute: Any, anchor: Tensor, *grads: Tensor) -> Any:
        def entry(index: int) -> tuple[Any, ...]:
            pairs = zip(grads, axes[2:], strict=True)
            own = [grad if axis is None else grad.select(axis, index) for grad, axis in pairs]
            return _Gradients.apply(compute, anchor, *own)

        columns = zip(*map(entry, range(info.batch_size)), strict=True)
        results = tuple(None if column[0] is None else torch.stack(column) for column in columns)
        return results, tuple(None if result is None else 0 for result in results)


# What `Function.apply` adds to this is for torch.func, which takes the composed ops.
_apply = super(torch.autograd.Function, _Layer).apply
