"""Three matrix products. The kernel lies before the last: dropout(activation(gate) · up)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import activations, interface
from fastformer.backends.reference._arithmetic import dropout
from fastformer.backends.trials import Trial, exact, unfilled

OP = "gated_feed_forward"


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

    `projected` and its gradient are [rows, 2·width]: the gate's columns, and then up's.
    """

    request: Request

    def forward(self, projected: Tensor, seed: Tensor | None, hidden: Tensor) -> None:
        raise NotImplementedError

    def backward(
        self,
        projected: Tensor,
        seed: Tensor | None,
        grad_hidden: Tensor,
        grad_projected: Tensor,
        hidden: Tensor | None,
    ) -> None:
        """`hidden` takes the forward result again, and may be `grad_hidden` itself."""
        raise NotImplementedError


def formula(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str, dropout_p: float
) -> Tensor:
    hidden = activations.FUNCTIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up)
    return F.linear(dropout(hidden, dropout_p), w_down)


def trial(t: Trial) -> None:
    name = t.kind.features[0]
    plan: Plan = t.backend.plan(Request(t.kind.device, t.kind.dtype, t.width, name, t.dropout_p))
    projected, grad_hidden = t.noise(t.rows, 2 * t.width), t.noise(t.rows, t.width)
    hidden, revealed, grad = map(unfilled, (grad_hidden, grad_hidden, projected))
    plan.forward(projected, t.seed, hidden)
    plan.forward(torch.ones_like(projected), t.seed, revealed)
    again = grad_hidden.clone()
    plan.backward(projected, t.seed, again, grad, again)

    leaf = exact(projected)
    gate, up = leaf.chunk(2, -1)
    expected = activations.FUNCTIONS[name](gate) * up * t.dropout_factors(revealed)
    t.compare("the hidden layer", hidden, expected)
    t.compare("the recomputed hidden layer", again, expected)
    t.compare_gradients(expected, grad_hidden, [leaf], projected=grad)
