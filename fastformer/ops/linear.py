"""`F.linear` for the package's own layers, on the CPU back end's choice of matrix product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import KERNEL_DTYPES
from fastformer.ops.arguments import as_rows, autocast, autocast_dtype
from fastformer.ops.operator import PLAIN_TENSORS, Operator, Outputs


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cpu and choice.named_backend() in ("auto", "cpu"):
        dtype = autocast_dtype(x.device)
        x, weight, bias = autocast(x, dtype), autocast(weight, dtype), autocast(bias, dtype)
        if _fits_kernel(x, weight, bias):
            return FORWARD(x, weight, bias)[0]
    return F.linear(x, weight, bias)  # which also words the errors


def _fits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.dtype not in KERNEL_DTYPES or not _is_like(x, x) or weight.dim() != 2:
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or not _is_like(bias, x)):
        return False
    return x.shape[-1:] == weight.shape[1:] and _is_like(weight, x)


def _is_like(tensor: Tensor, x: Tensor) -> bool:
    """Subclasses are left to torch: a quantised or sharded weight has its own `F.linear`."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in PLAIN_TENSORS and is_dense and tensor.is_cpu and tensor.dtype == x.dtype


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Outputs:
    return (x.new_empty(*x.shape[:-1], weight.shape[0]), None)


def _fill(outputs: Outputs, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    choice.kernels("cpu").matmul(as_rows(x), weight.T, as_rows(outputs[0]), bias)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
    return (
        FORWARD(grad_out, weight.T, None)[0] if x_needs_grad else None,
        FORWARD(as_rows(grad_out).T, as_rows(x).T, None)[0] if weight_needs_grad else None,
        as_rows(grad_out).sum(0) if bias_needs_grad else None,
    )


# The second output is always None: the dispatcher does not return a single result as a tuple.
FORWARD = Operator(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> (Tensor, Tensor?)",
    _allocate,
    _fill,
    _save,
    _backward,
)
