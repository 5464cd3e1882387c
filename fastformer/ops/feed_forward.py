"""Two matrix products with the bias, the activation and dropout fused between them."""

from __future__ import annotations  # torch 2.8 cannot trace those of inner functions

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import activations, choice, rivals
from fastformer.backends.interface import Job
from fastformer.backends.reference.feed_forward import OP, Plan, Request, formula
from fastformer.ops import arguments, subclasses
from fastformer.ops.arguments import as_rows, autocast
from fastformer.ops.checking import checked
from fastformer.ops.linear import needs_no_cast
from fastformer.ops.operator import Operator, Outputs

# Elements. torch keeps more wide tensors than we do, so it gets only calls where they are small.
MOST_HIDDEN_FOR_TORCH = 2**22


def feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    activation: str = "relu",
    dropout_p: float = 0.0,
) -> Tensor:
    """linear(dropout(activation(linear(x, w1, b1))), w2, b2).

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "relu_squared". Either bias may be None.
    """
    tensors = x, w1, b1, w2, b2
    return checked(_check, tensors, (activation, dropout_p))(*tensors)


def _check(
    eager: bool,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    dropout_p: float,
) -> Callable[..., Tensor]:
    arguments.check_tensors({"x": x, "w1": w1, "w2": w2}, {"b1": b1, "b2": b2})
    dtype = arguments.product_dtype("x", x, w1=w1, w2=w2, b1=b1, b2=b2)
    if x.dim() == 0:
        raise ValueError("x must be [..., width], not a scalar")
    check_weight("w1", w1, x.shape[-1])
    check_weight("w2", w2, w1.shape[0])
    arguments.check_shape("b1", b1, w1.shape[:1], "one per row of w1")
    arguments.check_shape("b2", b2, w2.shape[:1], "one per row of w2")
    check_activation(activation)
    dropout_p = arguments.probability("dropout_p", dropout_p)

    request = Request(x.device, dtype, w1.shape[0] or 1, activation, dropout_p)
    chosen = choice.select(request.kind(), subclasses.why_no_kernel(x, w1, b1, w2, b2))
    half = arguments.autocast_dtype(x.device)
    if not chosen.is_kernel():

        def fall_back(*tensors: Any) -> Tensor:
            choice.trace_fallback(OP, chosen)
            x, w1, b1, w2, b2 = (autocast(tensor, half) for tensor in tensors)
            return formula(x, w1, b1, w2, b2, activation, dropout_p)

        return fall_back

    forward, plan = FORWARD.bind(eager, chosen.backend, request, (x, w1, b1, w2, b2))
    weights_to = None if needs_no_cast(w1, half) and needs_no_cast(w2, half) else half
    trains = torch.is_grad_enabled()

    def run(x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None) -> Tensor:
        if half is not None:
            x, b1, b2 = autocast(x, half), autocast(b1, half), autocast(b2, half)
            w1, w2 = autocast(w1, weights_to), autocast(w2, weights_to)
        seed = arguments.draw_seed(dropout_p, request.device)
        return forward(x, w1, b1, w2, b2, seed, activation, dropout_p, trains, plan)[0]

    sizes = x.numel() // (x.shape[-1] or 1), *w1.shape[::-1]
    if not eager or dropout_p or half or not 0 < sizes[0] * sizes[2] <= MOST_HIDDEN_FOR_TORCH:
        return run
    tensors = x, w1, b1, w2, b2
    job = Job(request.kind(), sizes, rivals.trains(*tensors))
    torchs = partial(formula, activation=activation, dropout_p=0.0)
    return rivals.faster(job, chosen, run, torchs, tensors)


def check_weight(name: str, weight: Tensor, inputs: int) -> None:
    if weight.shape[1:] != (inputs,):
        raise ValueError(f"{name} must be [outputs, {inputs}], not {list(weight.shape)}")


def check_activation(activation: Any) -> None:
    if not isinstance(activation, str) or activation not in activations.FUNCTIONS:
        names = ", ".join(activations.FUNCTIONS)
        raise ValueError(f"activation must be one of {names}, not {activation!r}")


def _request(x: Tensor, w1: Tensor, activation: str, dropout_p: float) -> Request:
    return Request(x.device, x.dtype, w1.shape[0] or 1, activation, dropout_p)


# The second output is the one wide tensor kept for the backward pass. For ReLU it is the hidden
# layer, whose zeros are both the activation's and dropout's mask. Otherwise it is the first
# product, from which the backward kernel computes the hidden layer again.
def _allocate(x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, *_: Any) -> Outputs:
    rows = x.shape[:-1]
    return x.new_empty(*rows, w2.shape[0]), x.new_empty(*rows, w1.shape[0])


def _fill(
    outputs: Outputs,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    trains: bool,
    plan: Plan,
) -> None:
    choice.trace_kernel(OP, plan.backend.name)
    out, kept = map(as_rows, outputs)
    hidden = torch.empty_like(kept) if trains and activation != "relu" else kept
    if kept.numel():
        plan.expand(as_rows(x), w1.t(), b1, kept, seed, hidden)
    plan.backend.matmul(hidden, w2.t(), out, b2)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, w1, b1, w2, _, seed, ctx.activation, ctx.dropout_p, trains, ctx.backend = inputs
    ctx.mark_non_differentiable(outputs[1])
    # A graph captured under no_grad may yet be trained. Its hidden layer overwrote the product.
    ctx.save_for_backward(x, w1, b1, w2, seed, outputs[1] if trains else None)


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, w1, b1, w2, seed, kept = ctx.saved_tensors
    options = ctx.activation, ctx.dropout_p
    if kept is None:
        kept = FORWARD(x, w1, b1, w2, None, seed, *options, True, ctx.backend)[1]
    needed = list(ctx.needs_input_grad[:5])
    return BACKWARD(x, w1, b1, w2, seed, kept, grad_out, *options, ctx.backend, needed)


def _allocate_gradients(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, *args: Any
) -> Outputs:
    shapes = (x.shape, w1.shape, w1.shape[:1], w2.shape, w2.shape[:1])
    wanted = zip((x, w1, x, w2, x), shapes, args[-1], strict=True)  # the weights may be wider
    return tuple(like.new_empty(*shape) if needed else None for like, shape, needed in wanted)


def _fill_gradients(
    grads: Outputs,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    seed: Tensor | None,
    kept: Tensor,
    grad_out: Tensor,
    activation: str,
    dropout_p: float,
    plan: Plan,
    needed: list[bool],
) -> None:
    matmul = plan.backend.matmul
    grad_x, grad_w1, grad_b1, grad_w2, grad_b2 = grads
    hidden = kept = as_rows(kept).contiguous()
    grad_out, grad_wide = as_rows(grad_out), torch.empty_like(kept)
    matmul(grad_out, w2, grad_wide)
    if not kept.numel():
        if grad_b1 is not None:
            grad_b1.zero_()
    elif activation == "relu":
        plan.backward(kept, None, grad_wide, None, grad_b1)
    else:
        hidden = kept if grad_w2 is None else torch.empty_like(kept)
        plan.backward(kept, seed, grad_wide, None if grad_w2 is None else hidden, grad_b1)
    if grad_w2 is not None:
        matmul(grad_out.t(), hidden, grad_w2)
    if grad_b2 is not None:
        torch.sum(grad_out, 0, out=grad_b2)
    if grad_w1 is not None:
        matmul(grad_wide.t(), as_rows(x), grad_w1)
    if grad_x is not None:
        matmul(grad_wide, w1, as_rows(grad_x))


FORWARD = Operator(
    OP,
    "(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? seed, str activation, "
    "float dropout_p, bool trains, str backend) -> (Tensor, Tensor)",
    lambda x, w1, *args: _request(x, w1, args[4], args[5]),
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "feed_forward_backward",
    "(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? seed, Tensor kept, Tensor grad_out, "
    "str activation, float dropout_p, str backend, bool[] needed)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda x, w1, *args: _request(x, w1, args[5], args[6]),
    _allocate_gradients,
    _fill_gradients,
)
