"""Two matrix products. The kernel is what lies between them: dropout(activation(projected))."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import activations, interface
from fastformer.backends.reference._arithmetic import dropout
from fastformer.backends.trials import Trial, exact, unfilled

OP = "feed_forward"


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
