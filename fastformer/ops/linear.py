"""`F.linear` for the package's own layers, on the CPU back end's choice of matrix product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import KERNEL_DTYPES
from fastformer.ops.arguments import as_dtype, as_rows, autocast, autocast_dtype
from fastformer.ops.checking import PLAIN_TENSORS
from fastformer.ops.operator import Operator, Outputs


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    named = choice.named_backend()
    if x.is_cpu and named in ("auto", "cpu") and not choice.stands_aside(named):
        dtype = autocast_dtype(x.device)
        x, bias = autocast(x, dtype), autocast(bias, dtype)
        uncast = x.dtype == dtype and needs_no_cast(weight, dtype)
        if not uncast:
            weight = autocast(weight, dtype)
        if (uncast or weight.dtype == x.dtype) and _fits_kernel(x, weight, bias):
            return FORWARD(x, weight, bias, x.dtype)[0]
    return F.linear(x, weight, bias)  # which also words the errors


def needs_no_cast(weight: Tensor, autocast_to: torch.dtype | None) -> bool:
    """Whether the product rounds this weight itself, which spares copying it and its gradient."""
    if not (autocast_to == torch.bfloat16 and weight.dtype == torch.float32):
        return False
    return _is_ordinary(weight) and choice.cpu_rounds_weights(choice.named_backend())


def _fits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.dtype not in KERNEL_DTYPES or not _is_ordinary(x) or weight.dim() != 2:
        return False
    if bias is not None and not (
        _is_ordinary(bias) and bias.shape == weight.shape[:1] and bias.dtype == x.dtype
    ):
        return False
    return x.shape[-1:] == weight.shape[1:] and _is_ordinary(weight)


def _is_ordinary(tensor: Tensor) -> bool:
    """Subclasses are left to torch: a quantised or sharded weight has its own `F.linear`."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in PLAIN_TENSORS and is_dense and tensor.is_cpu


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Outputs:
    return (x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype), None)


def _fill(outputs: Outputs, x: Tensor, weight: Tensor, bias: Tensor | None, _: Any) -> None:
    choice.kernels("cpu").matmul(as_rows(x), weight.T, as_rows(outputs[0]), bias)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, weight, *_ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad[:3]
    grad_out = as_dtype(grad_out, ctx.dtype)
    rows = as_rows(grad_out)
    return (
        FORWARD(grad_out, weight.T, None, ctx.dtype)[0] if x_needs_grad else None,
        FORWARD(rows.T, as_rows(x).T, None, weight.dtype)[0] if weight_needs_grad else None,
        rows.sum(0) if bias_needs_grad else None,
    )


# The second output is always None: the dispatcher does not return a single result as a tuple.
FORWARD = Operator(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> (Tensor, Tensor?)",
    None,
    _allocate,
    _fill,
    _save,
    _backward,
)
