"""A layer as one autograd node, which replays launches recorded for inputs of the same sizes."""

from typing import Any

import torch
from torch import Tensor, nn

from fastformer.backends import choice, plans, replay, tracing
from fastformer.blocks import attention_choice, frozen, planning, reading, relay
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.blocks.products import Slot
from fastformer.blocks.program import Extras
from fastformer.blocks.spec import Block
from fastformer.ops import weight_copies
from fastformer.ops.arguments import autocast_dtype
from fastformer.ops.attention_operator import check_offsets
from fastformer.ops.checking import PLAIN_TENSORS, are_plain, describe, watcher
from fastformer.ops.linear import needs_no_cast
from fastformer.ops.operator import for_each_gradient, has_batched_gradients, no_derivative

# Both hold False for a layer that takes the composed ops.
_programs: plans.Cache[Any] = plans.Cache()
_recordings: plans.Cache[Any] = plans.Cache(512)  # about 50 kB each
_NO_LAYOUT = Layout(0, 0)
_storage, _bytes = Tensor.untyped_storage, torch._C.StorageBase.nbytes  # type: ignore[attr-defined]


def try_run(
    block: Block, layer: nn.Module, x: Tensor, normalized: Tensor | None, context: Context
) -> Any:
    """The layer's result, or None if it takes the composed ops."""
    found = reading.read(block, layer)
    if found is None:
        return None
    inputs, arrangement = [x, normalized, context.memory], []
    for layout in (context.layout, context.memory_layout or _NO_LAYOUT):
        offsets, mask, bias = layout.cu_seqlens, layout.mask, layout.bias
        inputs += offsets, mask, bias
        length = (
            layout.length if offsets is None else attention_choice.bound_class(layout, x.device)
        )
        arrangement.append((layout.batch, length, layout.time_major, layout.causal, layout.window))
        # A copy of an expanded term could be quadratic in the length.
        if not ((mask is None or mask.is_contiguous()) and (bias is None or bias.is_contiguous())):
            return None
    cos, sin, pairs = context.rotation or (None, None, None)
    inputs += cos, sin, context.relative_bias, *found.parameters
    described = describe(inputs)
    if described is None:
        return None

    device, trains = x.device, torch.is_grad_enabled()
    half = autocast_dtype(device)
    copies = weight_copies.active.copies
    if copies and not (copies.dtype == half and copies.knows(found.parameters)):
        copies = None
    if half is not None and trains and not copies and _cast_frozen(inputs, half):
        described = describe(inputs) or ()
    setting = context.attention_dropout, pairs, half, choice.settings(device)
    shared = relay.current()
    rounded = shared.take_copy(x, half) if shared else None
    extras = copies is not None, shared is not None, rounded is not None
    key = block, found.facts, described, *arrangement, setting, trains, extras
    recorded = _recordings.get(key)
    if recorded is None:
        program = _program(
            block, found, inputs, context, (described[Slot.RELATIVE_BIAS :], setting)
        )
        needed = [trains and t is not None and t.requires_grad for t in inputs]
        layouts = context.layout, context.memory_layout
        recorded = program and program.record(inputs, layouts, needed, Extras(*extras))
        _recordings.keep(key, recorded)
    if not recorded:
        return None

    program, passes, copied, hands_on = recorded
    if copies:
        inputs += [copies.joined([*map(inputs.__getitem__, slots)], rows) for slots, rows in copied]
    if shared:
        inputs += shared.seeds(program.seeds, x), rounded
    if program.backend.name == "cpu":
        for name, tokens, terms in zip("qk", (x, context.memory), Slot.TERMS, strict=True):
            if tokens is not None and (offsets := inputs[terms]) is not None:
                check_offsets(f"cu_seqlens_{name}", offsets, tokens.numel() // tokens.shape[-1])
    if tracing.open_traces:
        for call in program.calls:
            choice.trace_kernel(*call)
    results = (
        _apply(*inputs, recorded, shared)[1:] if len(passes) == 2 else passes[0].run(inputs, x)
    )
    if shared and hands_on:
        shared.note_source(results[0])
    return tuple(results) if program.closes else results[0]


def _cast_frozen(inputs: list[Any], half: torch.dtype) -> bool:
    """Puts kept copies in the place of frozen matrices, and tells whether there were any."""
    places, learns = [], False
    for place, tensor in enumerate(inputs):
        if tensor is not None and tensor.requires_grad:
            learns = True
        elif tensor is not None and place >= Slot.PARAMETERS and tensor.dtype == torch.float32:
            places += [place] * (tensor.dim() == 2)
    if not (places and learns) or needs_no_cast(inputs[places[0]], half):
        return False
    for place in places:
        inputs[place] = frozen.cast(inputs[place], half)
    return True


def _program(
    block: Block, found: reading.Reading, inputs: list[Any], context: Context, facts: Any
) -> Any:
    """`facts` are those of the parameters and the settings. Lengths do not count here."""
    x, normalized, memory = inputs[:3]
    queries, keys = context.layout, context.memory_layout
    own = _arrangement(queries, x, queries)
    other = True if memory is None or keys is None else _arrangement(keys, memory, queries)
    is_like_x = normalized is None or (normalized.shape, normalized.device) == (x.shape, x.device)
    if not (own and other and is_like_x and (normalized is None or normalized.dtype == x.dtype)):
        return False
    tables = () if context.rotation is None else context.rotation[:2]
    if not all(_fits(table, context.rotation, x) for table in tables):
        return False
    found = found._replace(parameters=inputs[Slot.PARAMETERS :])
    key = block, found.facts, facts, own, other, normalized is None, *[t.dtype for t in tables]
    key = *key, attention_choice.size_classes(x, context)
    if key not in _programs:
        _programs.keep(
            key, planning.plan(block, found, x, normalized is not None, context) or False
        )
    return _programs.get(key, False)


def _fits(table: Tensor, rotation: Any, x: Tensor) -> bool:
    if table.requires_grad or table.device != x.device or not 2 <= table.dim() <= x.dim() <= 3:
        return False
    sizes = zip(table.shape[-2::-1], x.shape[-2::-1], strict=False)
    return table.shape[-1] >= rotation.pairs and all(size in (1, full) for size, full in sizes)


def _arrangement(layout: Layout, tokens: Tensor, queries: Layout) -> tuple[Any, ...] | None:
    """What a plan depends on, or None if the kernels cannot take these tokens so laid out."""
    batch, length, offsets = layout[:3]
    shape, device, count = tokens.shape, tokens.device, tokens.numel()
    if not (count and shape) or batch != queries.batch:
        return None
    if offsets is None:
        if count != batch * length * shape[-1] or queries.cu_seqlens is not None:
            return None
    elif (
        queries.cu_seqlens is None
        or layout.mask is not None
        or layout.bias is not None
        or offsets.dtype not in (torch.int32, torch.int64)
        or offsets.dtype != queries.cu_seqlens.dtype
        or (offsets.shape, offsets.device) != ((batch + 1,), device)
    ):
        return None
    terms: list[Any] = []
    for term in (layout.mask, layout.bias):
        if term is not None:
            sizes = term.shape
            if len(sizes) != 4 or sizes[0] not in (1, batch) or term.device != device:
                return None
            if sizes[2] not in (1, queries.length) or sizes[3] not in (1, length):
                return None
        terms.append(None if term is None else (term.shape[1], term.dtype, term.requires_grad))
    return shape[-1], tokens.dtype, device, offsets is None, layout.causal, layout.window, *terms


class _Layer(torch.autograd.Function):
    """The first result is empty. It is what links the gradients to this node; see `_Gradients`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *inputs, (program, (forward, ctx.backward_pass), _, hands_on), shared = arguments
        anchor = inputs[Slot.X].new_empty(0)
        outputs, count = forward.run(inputs, anchor), 1 + program.closes
        if hands_on:
            shared.copy = outputs.pop(count)
        ctx.save_for_backward(anchor, *outputs[count:])
        ctx.set_materialize_grads(False)
        return anchor, *outputs[:count]

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Any) -> tuple[Any, ...]:
        anchor, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
        if grads[0] is None or grads[-1] is None:
            given = grads[-1] if grads[0] is None else grads[0]
            if given is None:
                return (None,) * len(ctx.needs_input_grad)
            grads = tuple([torch.zeros_like(given) if grad is None else grad for grad in grads])
        # A hook may give back anything, and FSDP frees the weights' memory between the passes.
        if not PLAIN_TENSORS.issuperset(map(type, saved)) or not all(
            map(_bytes, map(_storage, saved))
        ):
            raise RuntimeError("a tensor that a fused layer saved has come back without memory")
        if torch.is_grad_enabled() or watcher() == "transform" or not are_plain(grads):
            arguments = ctx.backward_pass, _Held(saved), anchor, *grads
            if has_batched_gradients(grads):
                return *for_each_gradient(_Gradients.apply, arguments), None, None
            return *_Gradients.apply(*arguments), None, None
        saved[:0] = grads
        return *ctx.backward_pass.run(saved, anchor), None, None


class _Held:
    """Hides tensors from torch.func, which looks into lists."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


class _Gradients(torch.autograd.Function):
    """A backward pass that is itself recorded or mapped, or that gets lazy tensors."""

    @staticmethod
    def forward(backward: replay.Pass, saved: _Held, anchor: Tensor, *grads: Tensor) -> Any:
        real = [anchor.new_empty(grad.shape, dtype=grad.dtype).copy_(grad) for grad in grads]
        return tuple(backward.run([*real, *saved.tensors], anchor))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise no_derivative("fused layer")

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> Any:
        def entry(index: int) -> tuple[Any, ...]:
            pairs = zip(arguments, axes, strict=True)
            return _Gradients.apply(
                *[a if axis is None else a.select(axis, index) for a, axis in pairs]
            )

        columns = zip(*map(entry, range(info.batch_size)), strict=True)
        results = tuple(None if column[0] is None else torch.stack(column) for column in columns)
        return results, tuple(None if result is None else 0 for result in results)


# What `Function.apply` adds to this is for torch.func, which takes the composed ops.
_apply = super(torch.autograd.Function, _Layer).apply
