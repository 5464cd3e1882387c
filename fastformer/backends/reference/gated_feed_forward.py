"""Three matrix products. The kernel lies before the last: dropout(activation(gate) · up)."""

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

OP = "gated_feed_forward"
USUAL_FEATURES = ("silu",)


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


def samples(on_gpu: bool) -> Samples:
    tokens, widths = 4096 * (16 if on_gpu else 1), (576, 1536)  # SmolLM2-135M's
    return Samples(
        check=[
            sample("silu+dropout", 67, 48, 203, dropout_p=0.1),
            sample("gelu_tanh", 67, 48, 264, activation="gelu_tanh"),
        ],
        quick=[sample("silu", tokens // 4, *widths)],
        full=[sample("silu", tokens, *widths, has_target=True)],
        small=[sample("small", tokens, width, 3 * width) for tokens, width in SMALL_SIZES],
    )


def cost(tokens: int, width: int, hidden: int, **_: Any) -> Cost:
    return Cost(flops=18 * tokens * width * hidden)


def operands(
    op: Function,
    normal: Function,
    tokens: int,
    width: int,
    hidden: int,
    activation: str = "silu",
    dropout_p: float = 0.0,
) -> Operands:
    x, grad_out = normal(tokens, width), normal(tokens, width)
    w_gate, w_up = (normal(hidden, width, deviation=width**-0.5) for _ in range(2))
    w_down = normal(width, hidden, deviation=hidden**-0.5)
    ours = partial(op, activation=activation, dropout_p=dropout_p)

    def plain(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, dropout: Dropout) -> Tensor:
        gate = activations.FUNCTIONS[activation](F.linear(x, w_gate))
        return F.linear(dropout(gate * F.linear(x, w_up)), w_down)

    def find_kept(seed: Callable[[], object]) -> tuple[Tensor, int]:
        ones = x.new_ones(hidden, 1)
        seed()
        return ours(x.new_ones(tokens, 1), ones, ones, ones[:, 0].diag()) != 0, tokens * hidden

    inputs = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    return Operands(inputs, grad_out, ours, plain, find_kept)
