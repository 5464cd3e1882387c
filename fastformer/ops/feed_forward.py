"""Two matrix products with the bias, the activation and dropout fused between them."""

from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, reference
from fastformer.backends.interface import Request
from fastformer.backends.problems import ACTIVATIONS, ActivationProblem
from fastformer.ops import arguments
from fastformer.ops.arguments import as_rows, autocast, contiguous
from fastformer.ops.linear import needs_no_cast
from fastformer.ops.operator import Operator, Outputs, mark_constant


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

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". Either bias may be None.
    """
    arguments.check_tensors({"x": x, "w1": w1, "w2": w2}, {"b1": b1, "b2": b2})
    dtype = arguments.autocast_dtype(x.device)
    x, b1, b2 = autocast(x, dtype), autocast(b1, dtype), autocast(b2, dtype)
    if not (needs_no_cast(w1, x, dtype) and needs_no_cast(w2, x, dtype)):
        w1, w2 = autocast(w1, dtype), autocast(w2, dtype)
        arguments.check_same_dtype("x", x, w1=w1, w2=w2)
    arguments.check_same_dtype("x", x, b1=b1, b2=b2)
    if x.dim() == 0:
        raise ValueError("x must be [..., width], not a scalar")
    for name, weight, width in (("w1", w1, x.shape[-1:]), ("w2", w2, w1.shape[:1])):
        if weight.shape[1:] != width:
            raise ValueError(f"{name} must be [outputs, {width[0]}], not {list(weight.shape)}")
    arguments.check_shape("b1", b1, w1.shape[:1], "one per row of w1")
    arguments.check_shape("b2", b2, w2.shape[:1], "one per row of w2")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    dropout_p = arguments.probability("dropout_p", dropout_p)

    features = (activation, "dropout") if dropout_p else (activation,)
    backend = choice.select("feed_forward", Request("feed_forward", x.device, x.dtype, 0, features))
    if backend == "reference":
        return reference.feed_forward(x, w1, b1, w2, b2, activation, dropout_p)
    seed = arguments.draw_seed(dropout_p, x.device)
    trains = torch.is_grad_enabled()
    return FORWARD(x, w1, b1, w2, b2, seed, activation, dropout_p, trains, backend)[0]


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
    backend: str,
) -> None:
    choice.trace_kernel("feed_forward", backend)
    kernels = choice.kernels(backend)
    out, kept = map(as_rows, outputs)
    kernels.matmul(as_rows(x), w1.T, kept)
    hidden = torch.empty_like(kept) if trains and activation != "relu" else kept
    if kept.numel():
        problem = ActivationProblem(kept, contiguous(b1), activation, seed, dropout_p)
        kernels.activation_forward(problem, hidden)
    kernels.matmul(hidden, w2.T, out, b2)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, w1, b1, w2, _, seed, ctx.activation, ctx.dropout_p, trains, ctx.backend = inputs
    mark_constant(ctx, outputs[1])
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
    backend: str,
    needed: list[bool],
) -> None:
    kernels = choice.kernels(backend)
    grad_x, grad_w1, grad_b1, grad_w2, grad_b2 = grads
    kept, grad_out = as_rows(kept).contiguous(), as_rows(grad_out)
    if activation == "relu":
        problem = ActivationProblem(kept, None, activation, None, dropout_p)
    else:
        problem = ActivationProblem(kept, contiguous(b1), activation, seed, dropout_p)
    recomputed = torch.empty_like(kept) if activation != "relu" and grad_w2 is not None else None

    grad_wide = torch.empty_like(kept)
    kernels.matmul(grad_out, w2, grad_wide)
    if kept.numel():
        kernels.activation_backward(problem, grad_wide, recomputed, grad_b1)
    elif grad_b1 is not None:
        grad_b1.zero_()
    if grad_w2 is not None:
        kernels.matmul(grad_out.T, kept if recomputed is None else recomputed, grad_w2)
    if grad_b2 is not None:
        torch.sum(grad_out, 0, out=grad_b2)
    if grad_w1 is not None:
        kernels.matmul(grad_wide.T, as_rows(x), grad_w1)
    if grad_x is not None:
        kernels.matmul(grad_wide, w1, as_rows(grad_x))


FORWARD = Operator(
    "feed_forward",
    "(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? seed, str activation, "
    "float dropout_p, bool trains, str backend) -> (Tensor, Tensor)",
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
    _allocate_gradients,
    _fill_gradients,
)
