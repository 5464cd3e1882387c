"""The rest of a layer, and the loss, beside the same formulas in stock ops."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastformer as ff
from fastformer.backends import activations
from fastformer.bench.op_workload import Dropout, Operands, OpWorkload

_ORACLE_ELEMENTS = 2**26
# Among more, some sum is so near zero that the order of its fp32 additions decides its sign.
_MOST_FREE_SUMS = 2**16


@dataclass(frozen=True)
class _RowWise(OpWorkload):
    tokens: int
    width: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def size(self) -> str:
        return "x".join(map(str, (self.tokens, *self.widths)))

    def affordable(self) -> OpWorkload:
        if self.tokens * sum(self.widths) <= _ORACLE_ELEMENTS:
            return self
        return replace(self, tokens=self.tokens // 2).affordable()


@dataclass(frozen=True)
class AddLayerNorm(_RowWise):
    op = "add_layer_norm"

    @property
    def bytes_moved(self) -> int:
        """Each pass reads both addends. Without dropout, the two share one gradient."""
        return (8 if self.dropout_p else 7) * self.tokens * self.width * self.dtype.itemsize

    def operands(self, device: torch.device) -> Operands:
        x, residual, grad_out = (self.normal(device, self.tokens, self.width) for _ in range(3))
        weight, bias = (self.normal(device, self.width) for _ in range(2))
        ours = partial(ff.add_layer_norm, dropout_p=self.dropout_p)

        def formula(x: Tensor, residual: Tensor, *affine: Tensor, dropout: Dropout) -> Tensor:
            weight, bias = affine
            return F.layer_norm(residual + dropout(x), (self.width,), weight, bias)

        def find_kept(seed: Callable[[], object]) -> tuple[Tensor, int]:
            seed()
            _, total = ours(torch.ones_like(x), torch.zeros_like(x), weight, bias, return_sum=True)
            return total != 0, x.numel()

        inputs = {"x": x, "residual": residual, "weight": weight, "bias": bias}
        return Operands(inputs, grad_out, ours, formula, find_kept)


@dataclass(frozen=True)
class FeedForward(_RowWise):
    op = "feed_forward"

    hidden: int
    activation: str = "relu"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.width, self.hidden

    @property
    def flops(self) -> float:
        return 12 * self.tokens * self.width * self.hidden

    def operands(self, device: torch.device) -> Operands:
        x, grad_out = (self.normal(device, self.tokens, self.width) for _ in range(2))
        w1 = self.normal(device, self.hidden, self.width, deviation=self.width**-0.5)
        w2 = self.normal(device, self.width, self.hidden, deviation=self.hidden**-0.5)
        b1, b2 = self.normal(device, self.hidden), self.normal(device, self.width)
        if self.activation == "relu" and self.tokens * self.hidden > _MOST_FREE_SUMS:
            # Crossing ReLU's kink changes a gradient by far more than any tolerance.
            # On this grid the first product is exact, and the bias keeps it half a step from zero.
            x, w1 = (x * 8).round() / 8, (w1 * 256).round() / 256
            b1 = torch.full_like(b1, 0.5 / (8 * 256)).copysign(b1)
        ours = partial(ff.feed_forward, activation=self.activation, dropout_p=self.dropout_p)

        def formula(x: Tensor, *parameters: Tensor, dropout: Dropout) -> Tensor:
            w1, b1, w2, b2 = parameters
            hidden = activations.FUNCTIONS[self.activation](F.linear(x, w1, b1))
            return F.linear(dropout(hidden), w2, b2)

        def find_kept(seed: Callable[[], object]) -> tuple[Tensor, int]:
            identity = torch.eye(self.hidden, dtype=self.dtype, device=device)
            seed()
            hidden = ours(x, torch.zeros_like(w1), torch.ones_like(b1), identity, None)
            return hidden != 0, hidden.numel()

        inputs = {"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}
        return Operands(inputs, grad_out, ours, formula, find_kept)


@dataclass(frozen=True)
class LinearCrossEntropy(_RowWise):
    op = "linear_cross_entropy"

    classes: int
    label_smoothing: float = 0.0
    ignored_share: float = 0.0

    @property
    def widths(self) -> tuple[int, ...]:
        return self.width, self.classes

    @property
    def flops(self) -> float:
        return 6 * self.tokens * (1 - self.ignored_share) * self.width * self.classes

    def operands(self, device: torch.device) -> Operands:
        x = self.normal(device, self.tokens, self.width)
        weight = self.normal(device, self.classes, self.width, deviation=self.width**-0.5)
        target = torch.randint(self.classes, (self.tokens,), device=device)
        target[torch.randperm(self.tokens)[: round(self.tokens * self.ignored_share)]] = -100
        ours = partial(ff.linear_cross_entropy, target=target, label_smoothing=self.label_smoothing)

        def formula(x: Tensor, weight: Tensor, *, dropout: Dropout) -> Tensor:
            return F.cross_entropy(
                F.linear(x, weight), target, label_smoothing=self.label_smoothing
            )

        # A loss scale: the gradients of a mean would hide beneath the accuracy rule's floor.
        grad_out = x.new_tensor(self.tokens)
        return Operands({"input": x, "linear_weight": weight}, grad_out, ours, formula)
