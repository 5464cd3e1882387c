"""Turns a spec, and what was read from one layer, into planned stages.

Kernels trust their arguments, so every size is checked here. A layer that does not fit is left to
the composed ops, which either serve it or word the error.
"""

from typing import Any

import torch
from torch import Tensor

from fastformer.backends import activations, choice, plans, sdpa
from fastformer.backends.interface import KERNEL_DTYPES, Backend, Request
from fastformer.backends.reference import attention, feed_forward, layer_norm
from fastformer.blocks import spec, stages
from fastformer.blocks.composed import Context
from fastformer.blocks.products import Part, Product, Slot
from fastformer.blocks.program import PlannedStep, Program
from fastformer.blocks.reading import Reading, training_flag
from fastformer.ops import arguments
from fastformer.ops.attention import settle_options


class _Unfit(Exception):
    pass


def plan(
    block: spec.Block, reading: Reading, x: Tensor, is_normalized: bool, context: Context
) -> Program | None:
    try:
        return _Planner(block, reading, x, context).program(is_normalized)
    except _Unfit:
        return None


def _require(condition: Any) -> None:
    if not condition:
        raise _Unfit


class _Planner:
    def __init__(self, block: spec.Block, reading: Reading, x: Tensor, context: Context) -> None:
        self.block, self.facts, self.parameters = block, reading.by_path(block), reading.parameters
        self.context, self.device, self.width = context, x.device, x.shape[-1]
        self.half = arguments.autocast_dtype(x.device)
        self.stream_dtype, self.dtype = x.dtype, self.half or x.dtype
        self.products: list[Product] = []
        self.calls: list[tuple[str, str]] = []
        self.seeds = 0
        _require(self.dtype in KERNEL_DTYPES and x.dtype in (self.dtype, torch.float32))
        for parameter in self.parameters:
            if parameter is not None:
                _require(parameter.device == x.device and parameter.dtype in KERNEL_DTYPES)
                _require(parameter.numel())

    def program(self, is_normalized: bool) -> Program:
        steps, count = [], len(self.block.steps)
        for index, step in enumerate(self.block.steps):
            opening = None
            if step.pre is not None and not is_normalized:
                opening = self.norm(step.pre)
            reads_stream = opening is None and not is_normalized
            if isinstance(step.body, spec.Attention):
                body: Any = self.attention(step.body)
            else:
                body = self.feed_forward(step.body)
            following = self.block.norm_after(index)
            # Past a bare sum, the stream's gradient is the caller's, which must not be added to.
            _require(step.post or following or (index == count - 1 and not reads_stream))
            out_dtype = self.dtype if index < count - 1 else following and self.stream_dtype
            total = self.sum(step, step.post or following, out_dtype or None, body.second)
            steps.append(PlannedStep(opening, body, total, reads_stream))
            is_normalized = following is not None
        closes, backend = self.block.closing is not None, self.products[0].backend
        return Program(steps, self.products, self.dtype, self.seeds, closes, backend, self.calls)

    def attention(self, body: spec.Attention) -> stages.Attention:
        context, size = self.context, self.facts[body.head_size]
        queries, memory = context.layout, context.memory if body.cross else None
        keys = context.memory_layout if body.cross else queries
        if keys is None or (body.cross and memory is None):
            raise _Unfit
        parts = [self.part(path) for path in body.inputs]
        inner = self.weight(body.output).shape[0 if self.facts[body.output][1] else 1]
        shared = sum(part.outputs for part in parts) - inner  # by the keys and the values
        _require(type(size) is int and size > 0 and shared > 0)
        heads, key_heads = inner // size, shared // (2 * size)
        _require(inner % size == 0 and shared % (2 * size) == 0 and heads % key_heads == 0)
        _require(len(parts) == 1 or parts[0].outputs == inner)
        _require(len(parts) < 3 or parts[1].outputs == parts[2].outputs)

        rate = context.attention_dropout if body.dropout is None else self.rate(body.dropout)
        scale = self.facts[body.scale] if isinstance(body.scale, str) else body.scale
        options = settle_options(size, keys.causal, *keys.window or (None, None), None, rate, scale)
        for term, dtypes in ((keys.mask, (torch.bool,)), (keys.bias, (self.dtype, torch.float32))):
            _require(term is None or (term.shape[1] in (1, heads) and term.dtype in dtypes))
        present = {
            "packed": keys.cu_seqlens is not None,
            "mask": keys.mask is not None,
            "bias": keys.bias is not None,
            "bias_grad": keys.bias is not None and keys.bias.requires_grad,
        }
        given = tuple(name for name, is_present in present.items() if is_present)
        request = attention.Request(
            self.device, self.dtype, heads, key_heads, size, size, given, options
        )
        torch_can_run = sdpa.can_express(request, not body.cross, keys.bias)
        caller = "packed_attention" if present["packed"] else "attention"
        plan = self.kernels(caller, request, torch_can_run)

        backend, from_memory = plan.backend, None
        if memory is not None:
            _require(
                memory.device == self.device and memory.dtype in (self.dtype, self.stream_dtype)
            )
            if len(parts) == 1:
                whole = parts[0]
                parts = [
                    whole._replace(outputs=inner, rows=slice(inner)),
                    whole._replace(outputs=shared, rows=slice(inner, None)),
                ]
            paths = body.inputs[1:] or body.inputs
            from_memory = self.product(backend, paths, memory.shape[-1], parts[1:])
            from_tokens = self.product(backend, body.inputs[:1], self.width, parts[:1])
        else:
            from_tokens = self.product(backend, body.inputs, self.width, parts)
        second = self.product(backend, [body.output], inner)
        return stages.Attention(from_tokens, from_memory, second, plan, self.seed(rate))

    def feed_forward(self, body: spec.FeedForward) -> stages.FeedForward:
        name = body.activation
        name = self.facts[name] if isinstance(name, str) else activations.NAMES[name]
        wide, rate = self.part(body.input).outputs, self.rate(body.dropout)
        request = feed_forward.Request(self.device, self.dtype, wide, name, rate)
        plan = self.kernels(feed_forward.OP, request)
        first = self.product(plan.backend, [body.input], self.width)
        second = self.product(plan.backend, [body.output], wide)
        return stages.FeedForward(first, second, plan, self.seed(rate))

    def norm(self, path: str) -> stages.Norm:
        return stages.Norm(*self.norm_kernels(path, 0.0), self.dtype)

    def sum(self, step: spec.Step, path: str | None, out_dtype: Any, source: Product) -> stages.Sum:
        _require(source.outputs == self.width)
        rate = self.rate(step.dropout)
        plan, slot = self.norm_kernels(path, rate)
        return stages.Sum(plan, self.seed(rate), slot, step.post is not None, out_dtype, source)

    def norm_kernels(self, path: str | None, rate: float) -> tuple[Any, Any]:
        """The plan, and the slot of the weight."""
        slot, eps = None, 0.0
        if path is not None:
            index, shape, eps = self.facts[path]
            _require(shape == (self.width,) and isinstance(eps, (int, float)) and eps >= 0)
            _require(all(v is None or v.shape == shape for v in self.parameters[index : index + 2]))
            slot = Slot.PARAMETERS + index
        request = layer_norm.Request(self.device, self.dtype, self.width, rate, float(eps), True)
        return self.kernels(path and layer_norm.OP, request), slot

    def kernels(self, caller: str | None, request: Request, torch_can_run: bool = False) -> Any:
        chosen = choice.select(request.kind(), None, torch_can_run)
        _require(chosen.is_kernel())
        self.calls += [(caller, chosen.backend)] if caller else []
        return plans.get(chosen.backend, request)

    def weight(self, path: spec.Projection) -> Tensor:
        weight = self.parameters[self.facts[path][0]]
        _require(weight is not None and weight.dim() == 2)
        return weight

    def part(self, path: spec.Projection) -> Part:
        (index, transposed), weight = self.facts[path], self.weight(path)
        outputs, bias = weight.shape[1 if transposed else 0], self.parameters[index + 1]
        _require(bias is None or (bias.shape == (outputs,) and bias.dtype == weight.dtype))
        return Part(Slot.PARAMETERS + index, outputs)

    def product(
        self, backend: Backend, paths: Any, inputs: int, parts: list[Part] | None = None
    ) -> Product:
        parts, first = parts or [self.part(path) for path in paths], self.weight(paths[0])
        transposed = any(self.facts[path][1] for path in paths)
        _require(not transposed or (len(parts) == 1 and parts[0].rows is None))
        _require(first.dtype == self.dtype or (self.half and first.dtype == torch.float32))
        for weight in map(self.weight, paths):
            _require(weight.dtype == first.dtype and weight.shape[0 if transposed else 1] == inputs)
        self.products.append(Product(backend, parts, inputs, self.dtype, transposed))
        return self.products[-1]

    def rate(self, dropout: spec.Dropout) -> float:
        if isinstance(dropout, spec.Rate):
            rate = self.facts[dropout.path] if self.facts[training_flag(dropout)] else 0.0
        else:
            rate = 0.0 if dropout is None else self.facts[dropout]
        return arguments.probability("dropout_p", rate)

    def seed(self, rate: float) -> int | None:
        if not rate:
            return None
        self.seeds += 1
        return self.seeds - 1
