"""Dropout, residual and LayerNorm in one pass each way."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from fastformer.backends import choice, reference
from fastformer.backends.interface import KERNEL_DTYPES, Request
from fastformer.backends.problems import LayerNormProblem
from fastformer.ops import arguments
from fastformer.ops.arguments import MaybeTensor, as_rows, contiguous
from fastformer.ops.operator import Operator, Outputs, mark_constant


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = ...,
    eps: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = ...,
    eps: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm(residual + dropout(x)) over the last axis, in the promoted dtype of the two.

    `residual`, `weight` and `bias` may be None. `return_sum` gives (output, sum), for pre-norm
    stacks.
    """
    optional = {"residual": residual, "weight": weight, "bias": bias}
    arguments.check_tensors({"x": x}, optional)
    arguments.check_floating(x=x, **optional)
    if x.dim() == 0:
        raise ValueError("x must be [..., width], not a scalar")
    arguments.check_shape("residual", residual, x.shape, "as x")
    arguments.check_shape("weight", weight, x.shape[-1:], "the width of x")
    arguments.check_shape("bias", bias, x.shape[-1:], "the width of x")
    dropout_p = arguments.probability("dropout_p", dropout_p)
    eps = arguments.finite_number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps must not be negative, and is {eps}")

    others = [t.dtype for t in optional.values() if t is not None and t.dtype not in KERNEL_DTYPES]
    dtype = others[0] if others else x.dtype
    request = Request("add_layer_norm", x.device, dtype, 0, ("dropout",) if dropout_p else ())
    backend = choice.select("add_layer_norm", request)
    if backend == "reference":
        out, total = reference.add_layer_norm(x, residual, weight, bias, dropout_p, eps)
    else:
        seed = arguments.draw_seed(dropout_p, x.device)
        out, total, _ = FORWARD(
            x, residual, weight, bias, seed, dropout_p, eps, return_sum, backend
        )
    return (out, total) if return_sum else out


def _rows(tensor: MaybeTensor) -> MaybeTensor:
    if tensor is None:
        return tensor
    rows = as_rows(tensor)
    return rows if rows.stride()[1] == 1 else rows.clone(memory_format=torch.contiguous_format)


def _allocate(x: Tensor, residual: Tensor | None, *args: Any) -> Outputs:
    return_sum = args[-2]
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    out = x.new_empty(*x.shape, dtype=dtype)
    stats = x.new_empty(*x.shape[:-1], 2, dtype=torch.float32)
    return out, torch.empty_like(out) if return_sum else None, stats


def _fill(
    outputs: Outputs,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    return_sum: bool,
    backend: str,
) -> None:
    choice.trace_kernel("add_layer_norm", backend)
    if x.numel():
        problem = LayerNormProblem(
            _rows(x), _rows(residual), contiguous(weight), contiguous(bias), seed, dropout_p, eps
        )
        out, total, stats = outputs
        choice.kernels(backend).layer_norm_forward(
            problem, as_rows(out), as_rows(total), as_rows(stats)
        )


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, residual, weight, bias, seed, ctx.dropout_p, ctx.eps, ctx.summed, ctx.backend = inputs
    _, total, stats = outputs
    mark_constant(ctx, stats)
    ctx.dtypes = [None if t is None else t.dtype for t in inputs[:4]]
    # Adding the inputs again is cheaper than writing their sum, unless the caller asked for it.
    addends = (total, None) if ctx.summed else (x, residual)
    ctx.save_for_backward(*addends, weight, bias, seed, stats)


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(saved[0])
    wanted = zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
    dtypes = [dtype if needed else None for dtype, needed in wanted]
    one_grad_for_both = not ctx.dropout_p and dtypes[0] == dtypes[1]
    if one_grad_for_both:
        dtypes[1] = None
    grad_x, grad_residual, grad_weight, grad_bias = BACKWARD(
        *saved, grad_out, grad_total, ctx.dropout_p, ctx.eps, ctx.summed, ctx.backend, *dtypes
    )
    return grad_x, grad_x if one_grad_for_both else grad_residual, grad_weight, grad_bias


def _allocate_gradients(x: Tensor, *args: Any) -> Outputs:
    shapes = (x.shape, x.shape, x.shape[-1:], x.shape[-1:])
    pairs = zip(shapes, args[-4:], strict=True)
    return tuple(
        None if dtype is None else x.new_empty(*shape, dtype=dtype) for shape, dtype in pairs
    )


def _fill_gradients(
    grads: Outputs,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    stats: Tensor,
    grad_out: Tensor,
    grad_total: Tensor | None,
    dropout_p: float,
    eps: float,
    summed: bool,
    backend: str,
    *_: torch.dtype | None,
) -> None:
    if not x.numel():
        for grad in grads:
            if grad is not None:
                grad.zero_()
        return
    problem = LayerNormProblem(
        _rows(x),
        _rows(residual),
        contiguous(weight),
        contiguous(bias),
        seed,
        dropout_p,
        eps,
        summed,
    )
    grad_x, grad_residual, grad_weight, grad_bias = grads
    choice.kernels(backend).layer_norm_backward(
        problem,
        as_rows(stats),
        _rows(grad_out),
        _rows(grad_total),
        as_rows(grad_x),
        as_rows(grad_residual),
        grad_weight,
        grad_bias,
    )


_INPUTS = "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed"
FORWARD = Operator(
    "add_layer_norm",
    f"({_INPUTS}, float dropout_p, float eps, bool return_sum, str backend)"
    " -> (Tensor, Tensor?, Tensor)",
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "add_layer_norm_backward",
    f"({_INPUTS}, Tensor stats, Tensor grad_out, Tensor? grad_total, float dropout_p, float eps, "
    "bool summed, str backend, ScalarType? x_dtype, ScalarType? residual_dtype, "
    "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_gradients,
    _fill_gradients,
)
