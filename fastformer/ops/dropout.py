"""residual + dropout(x) for the package's own layers: the LayerNorm kernel without its norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import KERNEL_DTYPES
from fastformer.backends.reference.layer_norm import Plan, Request
from fastformer.ops.arguments import as_dtype, contiguous, draw_seed
from fastformer.ops.checking import has_plain_type
from fastformer.ops.operator import Operator, Outputs


def add_dropout(x: Tensor, residual: Tensor | None, dropout_p: float) -> Tensor:
    """Whatever the kernel does not take as it stands is left to torch."""
    # On a GPU, dropout alone is one launch of torch's, and two with our seed.
    is_faster = x.is_cpu if residual is None else _fits(residual, x)
    if 0 < dropout_p <= 1 and is_faster and _fits(x, x):
        chosen = choice.select(_request(x, None, None, dropout_p).kind())
        if chosen.is_kernel():
            return FORWARD(x, residual, draw_seed(dropout_p, x.device), dropout_p, chosen.backend)[
                0
            ]
    dropped = F.dropout(x, dropout_p) if dropout_p else x
    return dropped if residual is None else residual + dropped


def _fits(tensor: Tensor, x: Tensor) -> bool:
    if not has_plain_type(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_like_x = tensor.shape == x.shape and tensor.device == x.device
    return is_like_x and tensor.dtype in KERNEL_DTYPES and x.dim() > 0 and x.numel() > 0


def _request(x: Tensor, residual: Any, seed: Any, dropout_p: float, *_: Any) -> Request:
    return Request(x.device, x.dtype, x.shape[-1], dropout_p, 0.0, in_block=True)


def _allocate(x: Tensor, residual: Tensor | None, *_: Any) -> Outputs:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return x.new_empty(*x.shape, dtype=dtype), None


def _fill(outputs: Outputs, x: Tensor, residual: Any, seed: Tensor, _: float, plan: Plan) -> None:
    x, residual = contiguous(x, residual)
    plan.forward(x, residual, None, None, seed, None, outputs[0], None, None)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    ctx.save_for_backward(inputs[2])
    ctx.options, ctx.dtype = inputs[3:], inputs[0].dtype


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    """Dropout is linear and its own transpose, so this has derivatives of every order."""
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = as_dtype(FORWARD(grad, None, *ctx.saved_tensors, *ctx.options)[0], ctx.dtype)
    return grad_x, grad if ctx.needs_input_grad[1] else None


# The second output is always None: the dispatcher does not return a single result as a tuple.
FORWARD = Operator(
    "add_dropout",
    "(Tensor x, Tensor? residual, Tensor seed, float dropout_p, str backend) -> (Tensor, Tensor?)",
    _request,
    _allocate,
    _fill,
    _save,
    _backward,
)
