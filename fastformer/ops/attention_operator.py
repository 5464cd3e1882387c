"""Runs checked attention inputs on the chosen back end, with autograd."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, sdpa
from fastformer.backends.reference.attention import (
    OP,
    Inputs,
    Options,
    Request,
    empty_like_heads,
    empty_outputs,
    formula,
    formula_with_weights,
    packed_formula_for_export,
)
from fastformer.ops.arguments import contiguous, draw_seed
from fastformer.ops.exporting import is_exporting
from fastformer.ops.operator import Operator, Outputs, mark_constant

_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, Tensor? alibi_slopes, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, SymInt window_left, SymInt window_right, bool top_left, float scale, "
    "float softcap, float dropout_p"
)
_BIAS, _SLOPES, _SEED = map(Inputs._fields.index, ("bias", "alibi_slopes", "seed"))
_INPUTS = len(Inputs._fields)
_FIELDS = _INPUTS + len(Options._fields)
_NO_SLOPE_GRADIENT = "no kernel gives a gradient for alibi_slopes"


def prepare(
    eager: bool,
    caller: str,
    dtype: torch.dtype,
    example: Inputs,
    options: Options,
    return_weights: bool,
) -> Callable[[Inputs], Any]:
    """What runs every call whose inputs are like the example's, once they are cast to `dtype`."""
    learned_bias = example.bias is not None and _needs_grad(example.bias)
    request = Request.of(example, options, learned_bias)._replace(dtype=dtype)
    uncovered = None
    if return_weights:
        uncovered = "no kernel builds the matrix for return_weights"
    elif example.alibi_slopes is not None and _needs_grad(example.alibi_slopes):
        uncovered = _NO_SLOPE_GRADIENT
    exporting = is_exporting()  # a graph meets other lengths, and ONNX's tracer refuses groups
    is_square = not exporting and example.query.shape[2] == example.key.shape[2]
    torch_can_run = sdpa.can_express(request, is_square, example.bias)
    torch_can_run = torch_can_run and not (exporting and request.heads != request.key_heads)
    chosen = choice.select(request.kind(), uncovered, torch_can_run)

    if not chosen.is_kernel():
        plain = formula_with_weights if return_weights else formula

        def fall_back(inputs: Inputs) -> Any:
            choice.trace_fallback(caller, chosen)
            if exporting and inputs.cu_seqlens_q is not None:
                return packed_formula_for_export(inputs, options)
            _check_all_offsets(inputs)
            return (sdpa.attention if chosen.backend == "sdpa" else plain)(inputs, options)

        return fall_back

    differentiable = (*example[:3], example.bias)
    forward, plan = FORWARD.bind(eager, chosen.backend, request, differentiable)
    keep_remainder = request.dtype != torch.float32 and (
        learned_bias or _needs_grad(example.query) or _needs_grad(example.key)
    )
    constants = (*options, keep_remainder, caller, plan)

    def run(inputs: Inputs) -> Tensor:
        if options.dropout_p:
            seed = draw_seed(options.dropout_p, request.device)
            return forward(*inputs[:_SEED], seed, *inputs[_SEED + 1 :], *constants)[0]
        return forward(*inputs, *constants)[0]

    return run


def _needs_grad(tensor: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    # Inside vmap, a tensor does not show that an outer transform differentiates it.
    return tensor.requires_grad or (
        tensor.dim() > 1 and torch._C._are_functorch_transforms_active()
    )


def _check_all_offsets(inputs: Inputs) -> None:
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
    return Request.of(Inputs(*args[:_INPUTS]), Options(*args[_INPUTS:_FIELDS]))


def _allocate(*args: Any) -> Outputs:
    return empty_outputs(args[0], args[2], keep_remainder=args[_FIELDS])


def _fill(outputs: Outputs, *args: Any) -> None:
    inputs, (caller, plan) = Inputs._make(args[:_INPUTS]), args[-2:]
    _check_all_offsets(inputs)
    choice.trace_kernel(caller, plan.backend.name)
    plan.forward(inputs, *outputs)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    mark_constant(ctx, *outputs[1:])
    ctx.save_for_backward(*inputs[: _SEED + 1], *outputs)
    ctx.options, ctx.backend = inputs[_SEED + 1 : _FIELDS], inputs[-1]


def _backward(ctx: Any, grad_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if needed[_SLOPES]:  # vmap hid that from the choice of back end
        raise RuntimeError(f'{_NO_SLOPE_GRADIENT}; run the call under use_backend("reference")')
    saved = ctx.saved_tensors
    bias = saved[_BIAS]
    # Softmax ignores a shift of a whole row, so a bias that is constant along it has no gradient.
    compute_bias_grad = bool(needed[_BIAS] and bias.shape[-1] > 1)
    *grads, grad_bias = BACKWARD(
        *saved[:-3], *ctx.options, *saved[-3:], grad_out, compute_bias_grad, ctx.backend
    )
    if needed[_BIAS]:
        grad_bias = grad_bias.to(bias.dtype) if compute_bias_grad else torch.zeros_like(bias)
    return (*grads, None, grad_bias)


def _allocate_gradients(*args: Any) -> Outputs:
    bias, compute_bias_grad = args[_BIAS], args[-2]
    grads = [empty_like_heads(tensor, tensor.shape[-1]) for tensor in args[:3]]
    return (*grads, bias.new_empty(bias.shape, dtype=torch.float32) if compute_bias_grad else None)


def _fill_gradients(grads: Outputs, *args: Any) -> None:
    out, remainder, stats, grad_out, _, plan = args[_FIELDS:]
    if grads[-1] is not None:
        grads[-1].zero_()
    # A saved-tensor hook may have changed any layout.
    vectors = contiguous(*args[_SLOPES:_SEED])
    inputs = Inputs._make((*args[:_SLOPES], *vectors, *args[_SEED:_INPUTS]))
    if out.stride(-1) != 1 or (remainder is not None and remainder.stride(-1) != 1):
        out, remainder = contiguous(out, remainder)
    plan.backward(inputs, out, remainder, stats.contiguous(), grad_out, *grads)


FORWARD = Operator(
    OP,
    f"({_SCHEMA}, bool keep_remainder, str caller, str backend) -> (Tensor, Tensor?, Tensor)",
    _request,
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "attention_backward",
    f"({_SCHEMA}, Tensor out, Tensor? remainder, Tensor stats, Tensor grad_out, "
    "bool compute_bias_grad, str backend) -> (Tensor, Tensor, Tensor, Tensor?)",
    _request,
    _allocate_gradients,
    _fill_gradients,
)
