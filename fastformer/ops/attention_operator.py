"""Runs checked attention inputs on a back end's kernels, with autograd."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, rivals, tracing
from fastformer.backends.reference.attention import (
    OP,
    Inputs,
    Options,
    Request,
    empty_like_heads,
    empty_outputs,
)
from fastformer.ops import direct
from fastformer.ops.arguments import contiguous, draw_seed
from fastformer.ops.operator import Operator, Outputs, mark_constant

# Takes the fields of `Inputs`, or the first few of them.
Attend = Callable[..., Any]

_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, Tensor? alibi_slopes, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, SymInt window_left, SymInt window_right, bool top_left, float scale, "
    "float softcap, float dropout_p"
)
_BIAS, _SLOPES, _SEED = map(Inputs._fields.index, ("bias", "alibi_slopes", "seed"))
_INPUTS = Inputs._fields.index("relative_bias")
_FIELDS = _INPUTS + len(Options._fields)
# Stored graphs fix the order of the arguments, so `relative_bias` comes last. The dispatcher
# leaves it out when it is None.
_PLAN, _RELATIVE = _FIELDS + 2, _FIELDS + 3
NO_SLOPE_GRADIENT = "no kernel gives a gradient for alibi_slopes"


def on_kernels(eager: bool, caller: str, backend: str, request: Request, example: Inputs) -> Attend:
    options = request.options
    differentiable = (
        example.query,
        example.key,
        example.value,
        example.bias,
        example.relative_bias,
    )
    forward, plan = FORWARD.bind(eager, backend, request, differentiable)
    scored = example.query, example.key, example.bias, example.relative_bias
    keep_remainder = request.dtype != torch.float32 and any(map(needs_grad, scored))
    constants = (*options, keep_remainder, caller, plan)
    if eager and _is_usual(example):
        if all(needs_grad(t) and t.is_contiguous() for t in example[:3]):
            return _direct(caller, plan, options, example.query, keep_remainder)
        if not (options.dropout_p or tracing.open_traces or rivals.trains(*differentiable)):
            return _direct_inference(plan, example.query)

    def run(*fields: Any) -> Tensor:
        inputs = Inputs(*fields)
        seed = draw_seed(options.dropout_p, request.device) if options.dropout_p else None
        hints = inputs.max_seqlen_q, inputs.max_seqlen_k
        return forward(*tuple(inputs)[:_SEED], seed, *hints, *constants, inputs.relative_bias)[0]

    return run


def _is_usual(inputs: Inputs) -> bool:
    return (
        all(t is None for t in (*inputs[_BIAS:_SEED], inputs.relative_bias))
        and all(t.numel() for t in inputs[:3])
        and inputs.query.is_contiguous()
        and inputs.value.shape[-1] == inputs.query.shape[-1]
    )


def _direct_inference(plan: Any, query: Tensor) -> Attend:
    """As a step of decoding needs, whose kernel takes a few microseconds."""
    rows, rest = query.shape[:-1], Inputs(query, query, query)[_BIAS:]

    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *_: Any) -> Tensor:
        out, stats = torch.empty_like(query), query.new_empty(*rows, 2, dtype=torch.float32)
        plan.forward(tuple.__new__(Inputs, (query, key, value, mask, *rest)), out, None, stats)
        return out

    return direct.untracked(forward)


def _direct(
    caller: str, plan: Any, options: Options, query: Tensor, keep_remainder: bool
) -> Attend:
    name, rate, device, rows = plan.backend.name, options.dropout_p, query.device, query.shape[:-1]
    absent, empty_like = (None, None, None, None), torch.empty_like  # between the mask and the seed

    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> tuple[Any, ...]:
        choice.trace_kernel(caller, name)
        seed = draw_seed(rate, device) if rate else None
        out, stats = empty_like(query), query.new_empty(*rows, 2, dtype=torch.float32)
        results = out, empty_like(out) if keep_remainder else None, stats
        plan.forward(Inputs(query, key, value, mask, *absent, seed), *results)
        return out, query, key, value, mask, seed, *results

    def backward(grad: Tensor, *saved: Any) -> tuple[Any, ...]:
        grads = *map(empty_like, saved[:3]), None
        plan.backward(
            Inputs._make((*saved[:4], *absent, saved[4], 0, 0, None)),
            *saved[5:],
            grad,
            *grads,
            None,
        )
        return grads

    def general_backward(grad: Tensor, *saved: Any) -> tuple[Any, ...]:
        inputs = *saved[:4], *absent, saved[4], 0, 0
        return BACKWARD(*inputs, *options, *saved[5:], None, grad, False, False, plan)[:4]

    attend = direct.differentiable(forward, backward, general_backward)
    return lambda query, key, value, mask=None, *_: attend(query, key, value, mask)


def needs_grad(tensor: Tensor | None) -> bool:
    if tensor is None or not torch.is_grad_enabled():
        return False
    # Inside vmap, a tensor does not show that an outer transform differentiates it.
    return tensor.requires_grad or (
        tensor.dim() > 1 and torch._C._are_functorch_transforms_active()
    )


def check_all_offsets(inputs: Inputs) -> None:
    """On the CPU alone, where reading the values costs no synchronisation."""
    if inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None and inputs.query.is_cpu:
        check_offsets("cu_seqlens_q", inputs.cu_seqlens_q, inputs.query.shape[0])
        check_offsets("cu_seqlens_k", inputs.cu_seqlens_k, inputs.key.shape[0])


def check_offsets(name: str, offsets: Tensor, rows: int) -> None:
    values = offsets.tolist()
    if values[0] < 0:
        raise ValueError(f"{name} must not be negative, and starts at {values[0]}")
    if values != sorted(values):
        before, after = next(pair for pair in pairwise(values) if pair[1] < pair[0])
        raise ValueError(f"{name} must not fall, and goes from {before} to {after}")
    if values[-1] > rows:
        raise ValueError(f"{name} ends at {values[-1]}, past the buffer's {rows} rows")


def _request(*args: Any) -> Request:
    inputs = Inputs(*args[:_INPUTS], *args[_RELATIVE : _RELATIVE + 1])
    return Request.of(inputs, Options(*args[_INPUTS:_FIELDS]))


def _allocate(*args: Any) -> Outputs:
    return empty_outputs(args[0], args[2], keep_remainder=args[_FIELDS])


def _fill(outputs: Outputs, *args: Any) -> None:
    inputs, plan = Inputs(*args[:_INPUTS], *args[_RELATIVE:]), args[_PLAN]
    check_all_offsets(inputs)
    choice.trace_kernel(args[_PLAN - 1], plan.backend.name)
    plan.forward(inputs, *outputs)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    mark_constant(ctx, *outputs[1:])
    ctx.save_for_backward(*inputs[: _SEED + 1], *outputs, *inputs[_RELATIVE:])
    ctx.options, ctx.backend = inputs[_SEED + 1 : _FIELDS], inputs[_PLAN]


def _backward(ctx: Any, grad_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if needed[_SLOPES]:  # vmap hid that from the choice of back end
        raise RuntimeError(f'{NO_SLOPE_GRADIENT}; run the call under use_backend("reference")')
    *saved, out, remainder, stats, relative_bias = ctx.saved_tensors
    bias = saved[_BIAS]
    # Softmax ignores a shift of a whole row, so a bias that is constant along it has no gradient.
    compute_bias_grad = bool(needed[_BIAS] and bias.shape[-1] > 1)
    compute_relative_grad = relative_bias is not None and needed[_RELATIVE]
    wanted = compute_bias_grad, compute_relative_grad
    *grads, grad_bias, grad_relative = BACKWARD(
        *saved, *ctx.options, out, remainder, stats, relative_bias, grad_out, *wanted, ctx.backend
    )
    if needed[_BIAS]:
        grad_bias = grad_bias.to(bias.dtype) if compute_bias_grad else torch.zeros_like(bias)
    if compute_relative_grad:
        return (*grads, None, grad_bias, *(None,) * (_RELATIVE - _SLOPES), grad_relative)
    return (*grads, None, grad_bias)


def _allocate_gradients(*args: Any) -> Outputs:
    bias, table = args[_BIAS], args[_RELATIVE]
    compute_bias_grad, compute_relative_grad = args[-3:-1]
    grads = [empty_like_heads(tensor, tensor.shape[-1]) for tensor in args[:3]]
    grad_bias = bias.new_empty(bias.shape, dtype=torch.float32) if compute_bias_grad else None
    return (*grads, grad_bias, table.new_empty(table.shape) if compute_relative_grad else None)


def _fill_gradients(grads: Outputs, *args: Any) -> None:
    out, remainder, stats, relative_bias, grad_out, _, _, plan = args[_FIELDS:]
    for sums in grads[3:]:
        if sums is not None:
            sums.zero_()
    # A saved-tensor hook may have changed any layout.
    *vectors, relative_bias = contiguous(*args[_SLOPES:_SEED], relative_bias)
    inputs = Inputs._make((*args[:_SLOPES], *vectors, *args[_SEED:_INPUTS], relative_bias))
    if out.stride(-1) != 1 or (remainder is not None and remainder.stride(-1) != 1):
        out, remainder = contiguous(out, remainder)
    plan.backward(inputs, out, remainder, stats.contiguous(), grad_out, *grads)


FORWARD = Operator(
    OP,
    f"({_SCHEMA}, bool keep_remainder, str caller, str backend, Tensor? relative_bias=None) "
    "-> (Tensor, Tensor?, Tensor)",
    _request,
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "attention_backward",
    f"({_SCHEMA}, Tensor out, Tensor? remainder, Tensor stats, Tensor? relative_bias, "
    "Tensor grad_out, bool compute_bias_grad, bool compute_relative_grad, str backend) "
    "-> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _request,
    _allocate_gradients,
    _fill_gradients,
)
