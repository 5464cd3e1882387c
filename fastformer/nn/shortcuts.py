"""Fused ops in the place of torch's own modules, for calls in which nobody could tell.

Unlike the public ops, these stand in for code that had derivatives of every order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.backends import activations
from fastformer.backends.interface import KERNEL_DTYPES
from fastformer.blocks import leaves
from fastformer.ops.arguments import autocast, autocast_dtype
from fastformer.ops.checking import watcher
from fastformer.ops.dropout import add_dropout
from fastformer.ops.exporting import is_exporting
from fastformer.ops.feed_forward import feed_forward

FEWEST_DROPPED = 2**14  # elements; below that, torch's dropout is the faster


def are_open() -> bool:
    return not is_exporting() and watcher() not in ("transform", "tangents")


def is_ordinary(x: Any) -> bool:
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested:
        return False
    return x.dtype in KERNEL_DTYPES and (x.is_cpu or x.is_cuda) and x.dim() > 0


def fits_dropout(x: Any, rate: float) -> bool:
    """torch's keeps any strides, and a compiler fuses it with its neighbours."""
    if torch.compiler.is_compiling() or not (0 < rate <= 1 and is_ordinary(x)):
        return False
    return x.numel() >= FEWEST_DROPPED and x.is_contiguous()


def dropout_forward(module: nn.Dropout, input: Any) -> Any:
    """Becomes one module's `forward`. Its class stays, since programs test it with `is`."""
    if module.training and not module.inplace and fits_dropout(input, module.p) and are_open():
        return add_dropout(input, None, float(module.p))
    return type(module).forward(module, input)


def is_feed_forward(first: Any, activation: Any, second: Any) -> bool:
    projects = type(first) in leaves.LINEARS and type(second) in leaves.LINEARS
    return projects and activations.name_of(activation) is not None


def fits_feed_forward(x: Any, first: Any, activation: Any, second: Any) -> bool:
    if not (is_feed_forward(first, activation, second) and is_ordinary(x)):
        return False
    w1, w2 = leaves.weight_of(first), leaves.weight_of(second)
    if w1 is None or w2 is None or leaves.activation_name(activation) is None:
        return False
    # Before a frozen weight torch keeps no input, which the caller may then overwrite.
    if torch.is_grad_enabled() and not first.weight.requires_grad:
        return False
    if w1.dim() != 2 or w2.dim() != 2 or (x.shape[-1], w2.shape[1]) != (w1.shape[1], w1.shape[0]):
        return False
    biases = (first.bias, w1.shape[:1]), (second.bias, w2.shape[:1])
    return can_multiply(x, (w1, w1.shape), (w2, w2.shape), *biases)


def can_multiply(x: Tensor, *shaped: tuple[Tensor | None, tuple[int, ...]]) -> bool:
    """Whether each weight or bias has the shape beside it, and suits a product with `x`."""
    casts = autocast_dtype(x.device) is not None
    for tensor, shape in shaped:
        if tensor is not None and not (
            type(tensor) in (Tensor, nn.Parameter)
            and (tensor.shape, tensor.device, tensor.layout) == (shape, x.device, torch.strided)
            and (tensor.dtype in KERNEL_DTYPES if casts else tensor.dtype == x.dtype)
        ):
            return False
    return True


def expand_and_contract(x: Tensor, first: Any, activation: Any, second: Any) -> Tensor:
    name, x = leaves.activation_name(activation), autocast(x, autocast_dtype(x.device))
    tensors: Any = x, leaves.weight_of(first), first.bias, leaves.weight_of(second), second.bias
    assert name is not None
    return with_any_order(feed_forward(*tensors, activation=name), partial(_net, name), *tensors)


def _net(activation: str, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any) -> Tensor:
    return F.linear(activations.FUNCTIONS[activation](F.linear(x, w1, b1)), w2, b2)


def with_any_order(out: Tensor, formula: Callable[..., Tensor], *tensors: Any) -> Tensor:
    """`out`, which a fused op made of `tensors`, with the further derivatives of `formula`."""
    if out.requires_grad and not torch.compiler.is_compiling():
        return _AnyOrder.apply(out, formula, *tensors)
    return out


class _AnyOrder(torch.autograd.Function):
    """Hands an ordinary gradient to the fused op, and a recorded or batched one to torch's ops."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, formula: Any, *tensors: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*tensors)
        return out.detach()  # not a view, so it can be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        recorded = torch.is_grad_enabled()
        if not recorded and not torch._C._functorch.is_legacy_batchedtensor(grad):
            return grad, *[None] * (len(ctx.needs_input_grad) - 1)
        needed = ctx.needs_input_grad[2:]
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            # Views, so that a weight's gradient leaves out any earlier use of that weight.
            tensors: Any = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
            out = ctx.formula(*(t if t is None else t.to(grad.dtype) for t in tensors))
        wanted = [t for t, is_needed in zip(tensors, needed, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=recorded))
        return None, None, *[next(grads) if is_needed else None for is_needed in needed]
