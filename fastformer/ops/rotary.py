"""Rotary positions in one pass. The backward pass is the same kernel, turning the other way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import KERNEL_DTYPES
from fastformer.backends.reference._arithmetic import widen
from fastformer.backends.reference.rotary import OP, Plan, Request, formula, split
from fastformer.backends.tuples import replaced
from fastformer.ops import arguments, subclasses
from fastformer.ops.checking import checked
from fastformer.ops.operator import Operator, Outputs


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates the first 2R features of `x`; `cos` and `sin` broadcast to [*x.shape[:-1], R].

    The pairs are (i, i + R), or (2i, 2i + 1) if `interleaved`. The result has the dtype of `x`.
    """
    return checked(_check, (x, cos, sin), (interleaved,))(x, cos, sin)


def _check(
    eager: bool, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Callable[..., Tensor]:
    tensors: dict[str, Any] = {"x": x, "cos": cos, "sin": sin}
    arguments.check_tensors(tensors, {})
    arguments.check_floating(**tensors)
    for name, tensor in tensors.items():
        if tensor.dim() == 0:
            raise ValueError(f"{name} must have an axis of features, and is a scalar")
    pairs, size = cos.shape[-1], x.shape[-1]
    if 2 * pairs > size:
        raise ValueError(
            f"cos must have one value for each pair, which is at most {size // 2} for the {size} "
            f"features of x, and has {pairs}"
        )
    _check_broadcast("cos", cos, (*x.shape[:-1], pairs))
    _check_broadcast("sin", sin, (*x.shape[:-1], pairs))
    interleaved = arguments.flag("interleaved", interleaved)

    others = [t.dtype for t in (cos, sin) if t.dtype not in KERNEL_DTYPES]
    request = _request(x, cos, sin, interleaved)
    kind = replaced(request, dtype=others[0] if others else x.dtype).kind()
    chosen = choice.select(kind, subclasses.why_no_kernel(x, cos, sin))
    if not chosen.is_kernel():

        def fall_back(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            choice.trace_fallback(OP, chosen)
            return formula(x, cos, sin, interleaved)

        return fall_back

    forward, plan = FORWARD.bind(eager, chosen.backend, request, (x, cos, sin))
    return lambda x, cos, sin: forward(x, cos, sin, interleaved, plan)[0]


def _check_broadcast(name: str, angles: Tensor, shape: tuple[int, ...]) -> None:
    sizes = zip(angles.shape[::-1], shape[::-1][: angles.dim()], strict=False)
    fits = angles.dim() <= len(shape) and all(own in (1, size) for own, size in sizes)
    if not fits or angles.shape[-1] != shape[-1]:
        raise ValueError(
            f"{name} must broadcast to {list(shape)} (the leading axes of x, and exactly the last "
            f"of cos), and has shape {list(angles.shape)}"
        )


def _request(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *_: Any) -> Request:
    return Request(x.device, x.dtype, x.shape[-1] or 2, cos.shape[-1] or 1, interleaved)


def _allocate(x: Tensor, *_: Any) -> Outputs:
    """In the layout of `x`, so that heads which were split off by a view can be merged by one."""
    out = torch.empty_like(x)
    return out if x.dim() <= 4 and out.stride(-1) == 1 else x.new_empty(x.shape), None


def _rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, plan: Plan, inverse: bool) -> None:
    if not (x.numel() and cos.numel()):
        out.copy_(x)
        return
    if cos.dtype != sin.dtype or cos.dtype != x.dtype:
        cos, sin = cos.float(), sin.float()
    if x.dim() > 4:
        cos, sin = (t.expand(*x.shape[:-1], -1) for t in (cos, sin))
    plan.forward(_four_axes(x), _four_axes(cos), _four_axes(sin), _four_axes(out), inverse)


def _four_axes(tensor: Tensor) -> Tensor:
    if tensor.stride(-1) != 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    missing = 4 - tensor.dim()
    return tensor[(None,) * missing] if missing > 0 else tensor.flatten(0, -4)


def _fill(outputs: Outputs, x: Tensor, cos: Tensor, sin: Tensor, _: bool, plan: Plan) -> None:
    choice.trace_kernel(OP, plan.backend.name)
    _rotate(outputs[0], x, cos, sin, plan, False)


def _fill_gradient(
    grads: Outputs, grad: Tensor, cos: Tensor, sin: Tensor, _: bool, plan: Plan
) -> None:
    _rotate(grads[0], grad, cos, sin, plan, True)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, cos, sin, ctx.interleaved, ctx.backend = inputs
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, cos, sin)


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = BACKWARD(grad_out, cos, sin, ctx.interleaved, ctx.backend)[0]
    if x is None:
        return (grad_x,)
    # Learned angles are rare, and torch's ops serve them.
    (a, b), (da, db) = (split(widen(t), cos.shape[-1], ctx.interleaved) for t in (x, grad_out))
    grad_cos, grad_sin = da * a + db * b, db * a - da * b
    return grad_x, grad_cos.sum_to_size(cos.shape), grad_sin.sum_to_size(sin.shape)


# The second output is always None: the dispatcher does not return a single result as a tuple.
_SCHEMA = "(Tensor x, Tensor cos, Tensor sin, bool interleaved, str backend) -> (Tensor, Tensor?)"
FORWARD = Operator(OP, _SCHEMA, _request, _allocate, _fill, _save, _backward)
BACKWARD = Operator("rotary_backward", _SCHEMA, _request, _allocate, _fill_gradient)
