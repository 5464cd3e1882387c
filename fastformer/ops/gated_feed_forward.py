"""Three matrix products with the activation, the gate and dropout fused before the last."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, rivals
from fastformer.backends.interface import Job
from fastformer.backends.reference.gated_feed_forward import OP, Plan, Request, formula
from fastformer.backends.tuples import replaced
from fastformer.ops import arguments, subclasses
from fastformer.ops.arguments import as_rows, autocast
from fastformer.ops.checking import checked
from fastformer.ops.feed_forward import MOST_HIDDEN_FOR_TORCH, check_activation, check_weight
from fastformer.ops.linear import needs_no_cast
from fastformer.ops.operator import Operator, Outputs


def gated_feed_forward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
) -> Tensor:
    """linear(dropout(activation(linear(x, w_gate)) * linear(x, w_up)), w_down).

    `activation` is one of `feed_forward`'s.
    """
    tensors = x, w_gate, w_up, w_down
    return checked(_check, tensors, (activation, dropout_p))(*tensors)


def _check(
    eager: bool,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: str,
    dropout_p: float,
) -> Callable[..., Tensor]:
    weights: dict[str, Any] = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    arguments.check_tensors({"x": x, **weights}, {})
    dtype = arguments.product_dtype("x", x, **weights)
    if x.dim() == 0:
        raise ValueError("x must be [..., width], not a scalar")
    check_weight("w_gate", w_gate, x.shape[-1])
    arguments.check_shape("w_up", w_up, w_gate.shape, "as w_gate")
    check_weight("w_down", w_down, w_gate.shape[0])
    check_activation(activation)
    dropout_p = arguments.probability("dropout_p", dropout_p)

    request = replaced(_request(x, w_gate, activation, dropout_p), dtype=dtype)
    chosen = choice.select(request.kind(), subclasses.why_no_kernel(x, w_gate, w_up, w_down))
    half = arguments.autocast_dtype(x.device)
    if not chosen.is_kernel():

        def fall_back(*tensors: Tensor) -> Tensor:
            choice.trace_fallback(OP, chosen)
            x, w_gate, w_up, w_down = (autocast(tensor, half) for tensor in tensors)
            return formula(x, w_gate, w_up, w_down, activation, dropout_p)

        return fall_back

    forward, plan = FORWARD.bind(eager, chosen.backend, request, (x, w_gate, w_up, w_down))
    weights_to = None if all(needs_no_cast(w, half) for w in weights.values()) else half

    def run(x: Tensor, *weights: Tensor) -> Tensor:
        cast = [autocast(weight, weights_to) for weight in weights]
        seed = arguments.draw_seed(dropout_p, request.device)
        return forward(autocast(x, half), *cast, seed, activation, dropout_p, plan)[0]

    sizes = x.numel() // (x.shape[-1] or 1), *w_gate.shape[::-1]
    if not eager or dropout_p or half or not 0 < sizes[0] * sizes[2] <= MOST_HIDDEN_FOR_TORCH:
        return run
    tensors = x, w_gate, w_up, w_down
    job = Job(request.kind(), sizes, rivals.trains(*tensors))
    torchs = partial(formula, activation=activation, dropout_p=0.0)
    return rivals.faster(job, chosen, run, torchs, tensors)


def _request(x: Tensor, w_gate: Tensor, activation: str, dropout_p: float) -> Request:
    return Request(x.device, x.dtype, w_gate.shape[0] or 1, activation, dropout_p)


# The second output holds the first two products side by side. The backward kernel computes the
# hidden layer again from it.
def _allocate(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *_: Any) -> Outputs:
    rows = x.shape[:-1]
    return x.new_empty(*rows, w_down.shape[0]), x.new_empty(*rows, 2 * w_gate.shape[0])


def _fill(
    outputs: Outputs,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    plan: Plan,
) -> None:
    choice.trace_kernel(OP, plan.backend.name)
    matmul, x = plan.backend.matmul, as_rows(x)
    out, projected = map(as_rows, outputs)
    gate, up = projected.tensor_split(2, 1)
    matmul(x, w_gate.t(), gate)
    matmul(x, w_up.t(), up)
    hidden = gate.new_empty(gate.shape)
    if hidden.numel():
        plan.forward(projected, seed, hidden)
    matmul(hidden, w_down.t(), out)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.options = inputs[5:]
    # Only the gradients of the first two weights read x.
    x = inputs[0] if any(ctx.needs_input_grad[1:3]) else None
    ctx.save_for_backward(x, *inputs[1:5], outputs[1])


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return BACKWARD(grad_out, *ctx.saved_tensors, *ctx.options, list(ctx.needs_input_grad[:4]))


def _allocate_gradients(grad_out: Tensor, x: Tensor | None, *args: Any) -> Outputs:
    weights, (x_needs_grad, *needed) = args[:3], args[-1]
    x_shape = *grad_out.shape[:-1], weights[0].shape[1]
    grads = [w.new_empty(w.shape) if n else None for w, n in zip(weights, needed, strict=True)]
    return grad_out.new_empty(x_shape) if x_needs_grad else None, *grads


def _fill_gradients(
    grads: Outputs,
    grad_out: Tensor,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    seed: Tensor | None,
    projected: Tensor,
    activation: str,
    dropout_p: float,
    plan: Plan,
    needed: list[bool],
) -> None:
    matmul = plan.backend.matmul
    grad_x, grad_w_gate, grad_w_up, grad_w_down = grads
    x, grad_out, projected = as_rows(x), as_rows(grad_out), as_rows(projected).contiguous()
    grad_projected = torch.empty_like(projected)
    grad_gate, grad_up = grad_projected.tensor_split(2, 1)
    hidden = grad_gate.new_empty(grad_gate.shape)  # its gradient first
    matmul(grad_out, w_down, hidden)
    if hidden.numel():
        plan.backward(
            projected, seed, hidden, grad_projected, None if grad_w_down is None else hidden
        )
    if grad_w_down is not None:
        matmul(grad_out.t(), hidden, grad_w_down)
    if grad_w_gate is not None:
        matmul(grad_gate.t(), x, grad_w_gate)
    if grad_w_up is not None:
        matmul(grad_up.t(), x, grad_w_up)
    if grad_x is not None:
        matmul(grad_gate, w_gate, as_rows(grad_x))
        matmul(grad_up, w_up, as_rows(grad_x), None, True)


FORWARD = Operator(
    OP,
    "(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? seed, str activation, "
    "float dropout_p, str backend) -> (Tensor, Tensor)",
    lambda x, w_gate, *args: _request(x, w_gate, args[3], args[4]),
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "gated_feed_forward_backward",
    "(Tensor grad_out, Tensor? x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? seed, "
    "Tensor projected, str activation, float dropout_p, str backend, bool[] needed)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda grad_out, x, w_gate, *args: _request(grad_out, w_gate, args[4], args[5]),
    _allocate_gradients,
    _fill_gradients,
)
