"""Runs an `AttentionProblem` on the chosen back end, with autograd."""

import operator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, reference, sdpa
from fastformer.backends.interface import Request
from fastformer.backends.problems import UNBOUNDED, AttentionProblem, empty_like_heads, is_packed
from fastformer.ops.arguments import draw_seed
from fastformer.ops.operator import Operator, Outputs, mark_constant

_PROBLEM_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, Tensor? alibi_slopes, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, SymInt window_left, SymInt window_right, bool top_left, float scale, "
    "float softcap, float dropout_p"
)
_FIELDS = len(AttentionProblem._fields)
_TENSOR_FIELDS = AttentionProblem._fields.index("seed") + 1
_BIAS = AttentionProblem._fields.index("bias")
_SLOPES = AttentionProblem._fields.index("alibi_slopes")
_NO_SLOPE_GRADIENT = "no kernel gives a gradient for alibi_slopes"


def attend(caller: str, problem: AttentionProblem) -> Tensor:
    p = problem
    learned_slopes = p.alibi_slopes is not None and _needs_grad(p.alibi_slopes)
    uncovered = _NO_SLOPE_GRADIENT if learned_slopes else None
    backend = choice.select(caller, _request(p), uncovered, sdpa.can_express(p))
    if backend == "sdpa":
        return sdpa.attention(p)
    if backend == "reference":
        _check_offsets(p)
        return reference.attention(p)
    if p.dropout_p:
        p = p._replace(seed=draw_seed(p.dropout_p, p.query.device))
    keep_remainder = p.query.dtype != torch.float32 and any(
        t is not None and _needs_grad(t) for t in (p.query, p.key, p.bias)
    )
    return FORWARD(*p, keep_remainder, caller, backend)[0]


def attend_with_weights(caller: str, problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    choice.select(caller, _request(problem), "no kernel builds the matrix for return_weights")
    return reference.attention_with_weights(problem)


def _needs_grad(tensor: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    # Inside vmap, a tensor does not show that an outer transform differentiates it.
    return tensor.requires_grad or (
        tensor.dim() > 1 and torch._C._are_functorch_transforms_active()
    )


def _request(p: AttentionProblem) -> Request:
    present = (
        ("dropout", p.dropout_p > 0),
        ("packed", is_packed(p)),
        ("mask", p.mask is not None),
        ("bias", p.bias is not None),
        ("bias_grad", p.bias is not None and _needs_grad(p.bias)),
        ("causal", p.window_right == 0),
        ("window", p.window_left != UNBOUNDED or p.window_right > 0),
        ("alibi", p.alibi_slopes is not None),
        ("softcap", p.softcap > 0),
        ("grouped", p.query.shape[1] != p.key.shape[1]),
    )
    head_size = max(operator.index(p.query.shape[-1]), operator.index(p.value.shape[-1]))
    features = tuple([name for name, is_present in present if is_present])
    return Request("attention", p.query.device, p.query.dtype, head_size, features)


def _check_offsets(p: AttentionProblem) -> None:
    """On the CPU alone, where reading the values costs no synchronisation."""
    for name, offsets, rows in (
        ("cu_seqlens_q", p.cu_seqlens_q, p.query),
        ("cu_seqlens_k", p.cu_seqlens_k, p.key),
    ):
        if offsets is None or not offsets.is_cpu:
            return
        values = offsets.tolist()
        if values[0] < 0:
            raise ValueError(f"{name} must not be negative, and starts at {values[0]}")
        for before, after in pairwise(values):
            if after < before:
                raise ValueError(f"{name} must not fall, and goes from {before} to {after}")
        if values[-1] > len(rows):
            raise ValueError(f"{name} ends at {values[-1]}, past the buffer's {len(rows)} rows")


def _allocate(*args: Any) -> Outputs:
    return AttentionProblem(*args[:_FIELDS]).empty_outputs(keep_remainder=args[_FIELDS])


def _fill(outputs: Outputs, *args: Any) -> None:
    problem, (_, caller, backend) = AttentionProblem(*args[:_FIELDS]), args[_FIELDS:]
    _check_offsets(problem)
    choice.trace_kernel(caller, backend)
    choice.kernels(backend).attention_forward(problem, *outputs)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    mark_constant(ctx, *outputs[1:])
    ctx.save_for_backward(*inputs[:_TENSOR_FIELDS], *outputs)
    ctx.options, ctx.backend = inputs[_TENSOR_FIELDS:_FIELDS], inputs[-1]


def _backward(ctx: Any, grad_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[_SLOPES]:  # vmap hid that from the choice of back end
        raise RuntimeError(f'{_NO_SLOPE_GRADIENT}; run the call under use_backend("reference")')
    saved = ctx.saved_tensors
    tensors, outputs = saved[:_TENSOR_FIELDS], saved[_TENSOR_FIELDS:]
    bias, bias_needs_grad = tensors[_BIAS], ctx.needs_input_grad[_BIAS]
    # Softmax ignores a shift of a whole row, so a bias that is constant along it has no gradient.
    compute_bias_grad = bool(bias_needs_grad and bias.shape[-1] > 1)
    *grads, grad_bias = BACKWARD(
        *tensors, *ctx.options, *outputs, grad_out, compute_bias_grad, ctx.backend
    )
    if bias_needs_grad:
        grad_bias = grad_bias.to(bias.dtype) if compute_bias_grad else torch.zeros_like(bias)
    return (*grads, None, grad_bias)


def _allocate_gradients(*args: Any) -> Outputs:
    bias, compute_bias_grad = args[_BIAS], args[-2]
    grads = [empty_like_heads(tensor, tensor.shape[-1]) for tensor in args[:3]]
    return (*grads, bias.new_empty(bias.shape, dtype=torch.float32) if compute_bias_grad else None)


def _fill_gradients(grads: Outputs, *args: Any) -> None:
    out, remainder, stats, grad_out, _, backend = args[_FIELDS:]
    if grads[-1] is not None:
        grads[-1].zero_()
    choice.kernels(backend).attention_backward(
        AttentionProblem(*args[:_FIELDS]), out, remainder, stats, grad_out, *grads
    )


FORWARD = Operator(
    "attention",
    f"({_PROBLEM_SCHEMA}, bool keep_remainder, str caller, str backend)"
    " -> (Tensor, Tensor?, Tensor)",
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "attention_backward",
    f"({_PROBLEM_SCHEMA}, Tensor out, Tensor? remainder, Tensor stats, Tensor grad_out, "
    "bool compute_bias_grad, str backend) -> (Tensor, Tensor, Tensor, Tensor?)",
    _allocate_gradients,
    _fill_gradients,
)
