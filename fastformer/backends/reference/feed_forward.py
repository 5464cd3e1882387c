"""Two matrix products. The kernel is what lies between them: dropout(activation(projected))."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import activations, interface
from fastformer.backends.reference._arithmetic import dropout
from fastformer.backends.samples import (
    SMALL_SIZES,
    Cost,
    Dropout,
    Function,
    Operands,
    Samples,
    sample,
)
from fastformer.backends.trials import Trial, exact, unfilled

OP = "feed_forward"
USUAL_FEATURES = ("gelu",)
# Among more, some sum is so near zero that the order of its fp32 additions decides its sign.
_MOST_FREE_SUMS = 2**16


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    width: int  # of the hidden layer
    activation: str
    dropout_p: float

    def kind(self) -> interface.Kind:
        features = (self.activation, "dropout") if self.dropout_p else (self.activation,)
        return interface.Kind(OP, self.device, self.dtype, 0, features)


class Plan(interface.Plan):
    """Matrices are contiguous, of the request's dtype and not empty.

    With no seed nothing is dropped, but the keep scale still applies: ReLU's backward pass reads
    the mask off its own output.
    """

    request: Request

    def expand(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projected: Tensor,
        seed: Tensor | None,
        hidden: Tensor,
    ) -> None:
        """`Backend.matmul` into `projected`, and then `forward`. A back end may fuse the two."""
        # The bias goes in before the product is rounded, which could cross ReLU's kink.
        self.backend.matmul(x, weight, projected, bias)
        self.forward(projected, seed, hidden)

    def forward(self, projected: Tensor, seed: Tensor | None, hidden: Tensor) -> None:
        """`hidden` may be `projected` itself."""
        raise NotImplementedError

    def backward(
        self,
        projected: Tensor,
        seed: Tensor | None,
        grad: Tensor,
        hidden: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Turns `grad` in place from the gradient of `hidden` into that of `projected`.

        `grad_bias`, in its own dtype, takes the column sums, and `hidden` the forward result again.
        """
        raise NotImplementedError


def formula(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    dropout_p: float,
) -> Tensor:
    hidden = activations.FUNCTIONS[activation](F.linear(x, w1, b1))
    return F.linear(dropout(hidden, dropout_p), w2, b2)


def trial(t: Trial) -> None:
    name = t.kind.features[0]
    plan: Plan = t.backend.plan(Request(t.kind.device, t.kind.dtype, t.width, name, t.dropout_p))
    projected, grad_hidden = t.noise(t.rows, t.width), t.noise(t.rows, t.width)
    hidden, again, revealed = (unfilled(projected) for _ in range(3))
    plan.forward(projected, t.seed, hidden)
    plan.forward(torch.ones_like(projected), t.seed, revealed)
    grad, grad_bias = grad_hidden.clone(), unfilled(projected[0])
    if name == "relu":  # as the op calls it
        plan.backward(hidden, None, grad, None, grad_bias)
    else:
        plan.backward(projected, t.seed, grad, again, grad_bias)

    leaves = [exact(projected), exact(torch.zeros_like(grad_bias))]
    expected = activations.FUNCTIONS[name](leaves[0] + leaves[1]) * t.dropout_factors(revealed)
    t.compare("the hidden layer", hidden, expected)
    if name != "relu":
        t.compare("the recomputed hidden layer", again, expected)
    t.compare_gradients(expected, grad_hidden, leaves, projected=grad, bias=grad_bias)


def samples(on_gpu: bool) -> Samples:
    quick, full = (8 * 1024, 16 * 4096) if on_gpu else (1024, 4096)
    return Samples(
        check=[
            sample(f"{name}+dropout", 67, 48, 203, activation=name, dropout_p=0.1)
            for name in activations.FUNCTIONS
        ],
        quick=[sample("relu+dropout", quick, 512, 2048, dropout_p=0.1)],
        full=[sample("relu+dropout", full, 512, 2048, dropout_p=0.1)],
        small=[sample("small", tokens, width, 4 * width) for tokens, width in SMALL_SIZES],
    )


def cost(tokens: int, width: int, hidden: int, **_: Any) -> Cost:
    return Cost(flops=12 * tokens * width * hidden)


def operands(
    op: Function,
    normal: Function,
    tokens: int,
    width: int,
    hidden: int,
    activation: str = "relu",
    dropout_p: float = 0.0,
) -> Operands:
    x, grad_out = normal(tokens, width), normal(tokens, width)
    w1 = normal(hidden, width, deviation=width**-0.5)
    w2 = normal(width, hidden, deviation=hidden**-0.5)
    b1, b2 = normal(hidden), normal(width)
    if activation == "relu" and tokens * hidden > _MOST_FREE_SUMS:
        # Crossing ReLU's kink changes a gradient by far more than any tolerance.
        # On this grid the first product is exact, and the bias keeps it half a step from zero.
        x, w1 = (x * 8).round() / 8, (w1 * 256).round() / 256
        b1 = torch.full_like(b1, 0.5 / (8 * 256)).copysign(b1)
    ours = partial(op, activation=activation, dropout_p=dropout_p)

    def plain(
        x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, dropout: Dropout
    ) -> Tensor:
        return F.linear(dropout(activations.FUNCTIONS[activation](F.linear(x, w1, b1))), w2, b2)

    def find_kept(seed: Callable[[], object]) -> tuple[Tensor, int]:
        ones = torch.ones_like(b1)
        seed()
        return ours(x, torch.zeros_like(w1), ones, ones.diag(), None) != 0, tokens * hidden

    inputs = {"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}
    return Operands(inputs, grad_out, ours, plain, find_kept)
