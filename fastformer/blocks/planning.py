"""Turns a spec, and what was read from one layer, into planned stages.

Kernels trust their arguments, so every size is checked here. A layer that does not fit is left to
the composed ops, which either serve it or word the error.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import activations, choice, plans
from fastformer.backends.interface import KERNEL_DTYPES, Backend, Case, Request
from fastformer.backends.reference import (
    attention,
    feed_forward,
    gated_feed_forward,
    layer_norm,
    rms_norm,
    rotary,
)
from fastformer.blocks import attention_choice, spec, stages
from fastformer.blocks.attention_stage import Attention
from fastformer.blocks.composed import Context
from fastformer.blocks.products import LowRank, Part, Product, Slot
from fastformer.blocks.program import PlannedStep, Program
from fastformer.blocks.reading import Reading, training_flag
from fastformer.ops import arguments
from fastformer.ops.attention_checks import settle_options
from fastformer.ops.attention_routes import case_of
from fastformer.ops.norm import autocast_widens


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
        self.x, self.context, self.device, self.width = x, context, x.device, x.shape[-1]
        self.half = arguments.autocast_dtype(x.device)
        self.stream_dtype, self.dtype = x.dtype, self.half or x.dtype
        self.products: list[Product] = []
        self.calls: list[Any] = []
        self.attentions: list[tuple[Attention, int]] = []  # each with its place among the calls
        self.seeds = 0
        _require(self.dtype in KERNEL_DTYPES and x.dtype in (self.dtype, torch.float32))
        for parameter in self.parameters:
            if parameter is not None:
                _require(parameter.device == x.device and parameter.dtype in KERNEL_DTYPES)
                _require(parameter.numel())

    def program(self, is_normalized: bool) -> Program:
        steps, count = [], len(self.block.steps)
        for index, step in enumerate(self.block.steps):
            opens = step.pre is not None and not is_normalized
            reads_stream = not (opens or is_normalized)
            is_own = step.pre is not None and (opens or index > 0)
            pre = self.norm(step.pre, self.width, is_traced=opens) if is_own else None
            if isinstance(step.body, spec.Attention):
                body: Any = self.attention(step.body)
            else:
                body = self.feed_forward(step.body)
            _require(body.second.outputs == self.width)
            inner = None if step.inner is None else self.norm(step.inner, self.width)
            following = self.block.norm_after(index)
            # Past a bare sum, the stream's gradient is the caller's, which must not be added to.
            _require(step.post or following or (index == count - 1 and not reads_stream))
            out_dtype = self.dtype if index < count - 1 else following and self.stream_dtype
            total = self.sum(
                step, step.post or following, out_dtype or None, None if inner else body.second
            )
            steps.append(PlannedStep(pre, opens, body, inner, total, reads_stream))
            is_normalized = following is not None
        for stage, place in self.attentions:
            self.contest(stage, place)
        closes, backend = self.block.closing is not None, self.products[0].backend
        return Program(steps, self.products, self.dtype, self.seeds, closes, backend, self.calls)

    def attention(self, body: spec.Attention) -> Attention:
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
        softcap = None if body.softcap is None else self.facts[body.softcap]
        table = None if body.cross else context.relative_bias
        if table is not None:
            _require(table.dim() == 2 and len(table) == heads and table.shape[1] % 2)
            _require((table.dtype, table.device) == (torch.float32, self.device))
        scale = self.facts[body.scale] if isinstance(body.scale, str) else body.scale
        options = settle_options(
            size, keys.causal, *keys.window or (None, None), softcap, rate, scale
        )
        for term, dtypes in ((keys.mask, (torch.bool,)), (keys.bias, (self.dtype, torch.float32))):
            _require(term is None or (term.shape[1] in (1, heads) and term.dtype in dtypes))
        present = {
            "packed": keys.cu_seqlens is not None,
            "mask": keys.mask is not None,
            "bias": keys.bias is not None,
            "bias_grad": keys.bias is not None and keys.bias.requires_grad,
            "relative": table is not None,
        }
        given = tuple(name for name, is_present in present.items() if is_present)
        request = attention.Request(
            self.device, self.dtype, heads, key_heads, size, size, given, options
        )
        norms = [self.norm(path, size) for path in body.head_norms or ()]
        turning = None if body.rotary is None else self.rotary(body, size)
        caller = "packed_attention" if present["packed"] else "attention"
        shapes = attention_choice.example(request, self.x, context, body.cross)
        case, place = case_of(shapes, torch.is_grad_enabled()), len(self.calls)
        plan = self.kernels(caller, request, case)

        backend, paths = plan.backend, list(body.inputs)
        if memory is not None:
            _require(
                memory.device == self.device and memory.dtype in (self.dtype, self.stream_dtype)
            )
        # The products begin at the queries, and where there is a reason to, at the keys and values.
        count = 3 if norms else 2 if memory is not None else 1
        if len(parts) < count:  # the rows of one weight serve several products
            _require(len(parts) == 1 and parts[0].low_rank is None)
            cuts = (
                (0, inner, inner + shared // 2, inner + shared)
                if norms
                else (0, inner, inner + shared)
            )
            parts = [parts[0]._replace(outputs=b - a, rows=slice(a, b)) for a, b in pairwise(cuts)]
            paths *= count
        products = []
        for index in range(count):
            own = slice(index, index + 1 if index < count - 1 else None)
            width = memory.shape[-1] if index and memory is not None else self.width
            products.append(self.product(backend, paths[own], width, parts[own]))
        seed, second = self.seed(rate), self.product(backend, [body.output], inner)
        stage = Attention(products, body.cross, norms, turning, second, plan, seed)
        self.attentions.append((stage, place))
        return stage

    def contest(self, stage: Attention, place: int) -> None:
        """Gives attention to torch where that is faster: within the node, or else by leaving it."""
        # A checkpoint's first pass has no gradient, and has to draw the masks of its second.
        trains = torch.is_grad_enabled() or self.seeds > 0
        shapes = attention_choice.example(stage.plan.request, self.x, self.context, stage.cross)
        plan, winner = attention_choice.settle(stage.plan, shapes, trains, not stage.cross)
        _require(plan)
        stage.plan, self.calls[place] = plan, (self.calls[place][0], *winner)

    def rotary(self, body: spec.Attention, size: int) -> rotary.Plan:
        """`fused` has checked the tables' shapes."""
        rotation = self.context.rotation
        if rotation is None or body.cross or not 0 < 2 * rotation.pairs <= size:
            raise _Unfit
        for table in rotation[:2]:
            _require(
                table.dtype == rotation.cos.dtype and table.dtype in (self.dtype, torch.float32)
            )
        interleaved = body.rotary == "interleaved"
        request = rotary.Request(self.device, self.dtype, size, rotation.pairs, interleaved)
        plan = self.kernels(rotary.OP, request)
        self.calls.append(self.calls[-1])  # once for the queries, and once for the keys
        return plan

    def feed_forward(self, body: spec.FeedForward | spec.GatedFeedForward) -> Any:
        name = body.activation
        name = self.facts[name] if isinstance(name, str) else activations.NAMES[name]
        paths = [body.input] if isinstance(body, spec.FeedForward) else body.inputs
        parts, rate = [self.part(path) for path in paths], self.rate(body.dropout)
        wide = sum(part.outputs for part in parts)
        op: Any = feed_forward
        stage: Any = stages.FeedForward
        if isinstance(body, spec.GatedFeedForward):
            _require(wide % 2 == 0 and len({part.outputs for part in parts}) == 1)
            op, stage, wide = gated_feed_forward, stages.GatedFeedForward, wide // 2
        plan = self.kernels(op.OP, op.Request(self.device, self.dtype, wide, name, rate))
        first, seed = self.product(plan.backend, paths, self.width, parts), self.seed(rate)
        return stage(first, self.product(plan.backend, [body.output], wide), plan, seed)

    def norm(self, path: Any, width: int, is_traced: bool = True) -> stages.Norm:
        return stages.Norm(*self.norm_kernels(path, width, 0.0, is_traced), self.dtype)

    def sum(self, step: spec.Step, path: str | None, out_dtype: Any, source: Any) -> stages.Sum:
        rate = self.rate(step.dropout)
        if step.post is not None:  # the node's stream keeps one dtype
            _require(not autocast_widens(self.x, self.facts[step.post][1].centred))
        plan, slot = self.norm_kernels(path, self.width, rate, path is not None)
        return stages.Sum(plan, self.seed(rate), slot, step.post is not None, out_dtype, source)

    def norm_kernels(
        self, path: str | None, width: int, rate: float, is_traced: bool
    ) -> tuple[Any, Any]:
        """The plan, and the slot of the weight. With no path, the plan only drops and adds."""
        request: Any = layer_norm.Request(self.device, self.dtype, width, rate, 0.0, True)
        slot = None
        if path is not None:
            index, kind, shape, eps = self.facts[path]
            _require(shape in (None, (width,)) and isinstance(eps, (int, float)) and eps >= 0)
            _require(
                all(v is None or v.shape == (width,) for v in self.parameters[index : index + 2])
            )
            slot, request = Slot.PARAMETERS + index, request._replace(eps=float(eps))
            if not kind.centred:
                request = rms_norm.Request._make((*request, kind.offset))
        return self.kernels(request.kind().op if is_traced else None, request), slot

    def kernels(self, caller: str | None, request: Request, case: Case | None = None) -> Any:
        chosen = choice.select(request.kind()._replace(case=case))
        _require(chosen.is_kernel())
        self.calls += [(caller, chosen.backend)] if caller else []
        return plans.get(chosen.backend, request)

    def weight(self, path: spec.Projection) -> Tensor:
        weight = self.parameters[self.facts[path][0]]
        _require(weight is not None and weight.dim() == 2)
        return weight

    def part(self, path: spec.Projection) -> Part:
        (index, transposed, adapter), weight = self.facts[path], self.weight(path)
        inputs, outputs = weight.shape if transposed else weight.shape[::-1]
        bias, slot = self.parameters[index + 1], Slot.PARAMETERS + index
        _require(bias is None or (bias.shape == (outputs,) and self.is_operand(bias)))
        if adapter is None:
            return Part(slot, outputs)
        # peft keeps these in fp32 beside a half-precision base, also without autocast.
        down, up = self.parameters[index + 2 : index + 4]
        _require(down.shape[1:] == (inputs,) and up.shape == (outputs, down.shape[0]))
        _require({down.dtype, up.dtype} <= {self.dtype, torch.float32})
        rate = arguments.probability("lora_dropout", adapter.dropout_p)
        dropout = self.norm_kernels(None, inputs, rate, False)[0] if rate else None
        return Part(slot, outputs, None, LowRank(slot + 2, adapter.scale, dropout, self.seed(rate)))

    def is_operand(self, parameter: Tensor) -> bool:
        return parameter.dtype == self.dtype or bool(self.half and parameter.dtype == torch.float32)

    def product(
        self, backend: Backend, paths: Any, inputs: int, parts: list[Part] | None = None
    ) -> Product:
        parts = parts or [self.part(path) for path in paths]
        transposed = any(self.facts[path][1] for path in paths)
        _require(not transposed or (len(parts) == 1 and parts[0].rows is None))
        for weight in map(self.weight, paths):
            _require(self.is_operand(weight) and weight.shape[0 if transposed else 1] == inputs)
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
