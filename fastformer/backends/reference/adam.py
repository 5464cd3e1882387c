"""Adam's update of many fp32 tensors at once, with unscaling and clipping folded in."""

import math
from array import array
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends import interface
from fastformer.backends.samples import Cost, Dropout, Function, Operands, Samples, sample
from fastformer.backends.trials import Trial, unfilled

OP = "optim"
USUAL_FEATURES = ()
CHUNK = 16384  # the elements of one task or block; the C++ and CUDA kernels have it too


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the weights' copies; fp32 if there are none

    def kind(self) -> interface.Kind:
        return interface.Kind(OP, self.device, self.dtype)


class Options(NamedTuple):
    rate: float
    mean_share: float  # 1 − β₁
    square_decay: float  # β₂
    square_share: float  # 1 − β₂, which fp32 could not recover from β₂
    eps: float
    l2: float  # times the weight, is added to the gradient
    shrink: float  # multiplies the weight
    sign: float  # multiplies the gradient


class Columns(NamedTuple):
    """An entry for each weight. Tensors are contiguous, not empty, and but for copies in fp32."""

    weights: list[Tensor]
    grads: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]  # of one element
    copies: list[Tensor | None]
    options: list[Options]


class Table(NamedTuple):
    """A row for each weight. The caller keeps the tensors alive."""

    places: Tensor  # int64 [n, 8]: its six addresses, its size, and its first chunk's number
    options: Tensor  # fp32 [n, 8]
    chunks: int

    @staticmethod
    def of(columns: Columns) -> "Table":
        """Reaches a card in one copy, for which the host does not wait."""
        sizes, device = list(map(Tensor.numel, columns.weights)), columns.weights[0].device
        starts = list(accumulate((-(-size // CHUNK) for size in sizes), initial=0))
        addresses = [map(Tensor.data_ptr, column) for column in columns[:5]]
        copies = [0 if copy is None else copy.data_ptr() for copy in columns.copies]
        words = array("q", [*chain(*zip(*addresses, copies, sizes, starts, strict=False))])
        words.frombytes(array("f", [*chain(*columns.options)]).tobytes())
        both = torch.frombuffer(words, dtype=torch.int64)
        both = both.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else both
        places, options = both.split_with_sizes((8 * len(sizes), 4 * len(sizes)))
        return Table(places.view(-1, 8), options.view(torch.float32).view(-1, 8), starts[-1])


class Plan(interface.Plan):
    request: Request

    def forward(
        self,
        table: Table,
        scale: Tensor | None,
        overflowed: Tensor | None,
        max_norm: float,
        sums: Tensor | None,
        outcome: Tensor,
    ) -> None:
        """Writes `judge` to `outcome` [3], updates unless that says to skip, and writes the copies.

        `sums` asks for the norm. It is scratch for each chunk's unscaled squares, and may end with
        one more element: those of gradients that are not in the table.
        """
        raise NotImplementedError

    def mend(self, table: Table) -> None:
        """On a GPU: writes a chunk's copy anew if any of its first 256 elements is out of date.

        It reads the weights and the copies alone, which are half-precision and all present.
        """
        raise NotImplementedError


def judge(
    squares: Tensor | None, scale: Tensor | None, overflowed: Tensor | None, max_norm: float
) -> Tensor:
    """The unscaled gradients' norm or 0, whether to skip the step, and the gradients' factor."""
    given = next(each for each in (squares, scale, overflowed) if each is not None)
    norm = given.new_zeros(()) if squares is None else squares.sqrt()
    factor = given.new_ones(()) if squares is None else (max_norm / (norm + 1e-6)).clamp(max=1)
    skipped = torch.zeros_like(norm, dtype=torch.bool) if overflowed is None else overflowed != 0
    if scale is not None:
        factor, skipped = factor / scale, skipped | ~norm.isfinite()
    return torch.stack((norm, skipped.to(norm.dtype), factor))


def formula(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, o: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight and the moments after step number `step`."""
    grad = o.sign * grad + o.l2 * weight
    mean = mean + o.mean_share * (grad - mean)
    square = o.square_decay * square + o.square_share * grad * grad
    spread = (square / (1 - o.square_decay**step)).sqrt() + o.eps
    change = o.rate * mean / (1 - (1 - o.mean_share) ** step) / spread
    return o.shrink * weight - change, mean, square


def trial(t: Trial) -> None:
    """A step that is clipped, and one that overflows. The second tensor is not aligned."""
    options = Options(0.5, 0.1, 0.99, 0.01, 1e-8, 0.1, 0.9, 1.0)
    c = Columns([], [], [], [], [], [], [options] * 2)
    for start, size in ((0, CHUNK + 13), (1, 70)):
        weight, grad, mean, root = (t.noise(start + size).float()[start:] for _ in range(4))
        copy = None if t.kind.dtype == torch.float32 else unfilled(weight.to(t.kind.dtype))
        row = weight, grad, mean, root * root + 0.1, weight.new_full((), 6), copy
        for column, tensor in zip(c, row, strict=False):
            column.append(tensor)  # type: ignore[attr-defined]
    weights, grads, means, squares = ([x.to("cpu", torch.float64) for x in each] for each in c[:4])
    norm = torch.cat(grads).norm() / 2

    plan: Plan = t.backend.plan(Request(t.kind.device, t.kind.dtype))
    table, scale = Table.of(c), weight.new_full((), 2)
    for skipped in (0, 1):
        outcome, sums = scale.new_full((3,), math.nan), scale.new_full((table.chunks,), math.nan)
        plan.forward(table, scale, None, 50.0, sums, outcome)
        t.compare("whether to skip", outcome[1], norm.new_tensor(skipped))
        for i, copy in enumerate(c.copies):
            expected = formula(weights[i], grads[i] * 25 / norm, means[i], squares[i], 7, options)
            t.compare("a count of steps", c.steps[i], norm.new_tensor(7))
            t.compare("a weight", c.weights[i], expected[0])
            t.compare("a first moment", c.means[i], expected[1])
            t.compare("a second moment", c.squares[i], expected[2])
            if copy is not None:
                t.compare("a weight's copy", copy, expected[0])
                copy.fill_(math.nan)
        c.grads[0][-1] = math.inf
    if c.copies[0] is not None and t.backend.name != "cpu":
        plan.mend(table)
        for weight, copy in zip(c.weights, c.copies, strict=True):
            t.compare("a mended copy", weight if copy is None else copy, weight.cpu().double())


def samples(on_gpu: bool) -> Samples:
    """The optimizer has a workload of its own for timing."""
    return Samples([sample("adamw+clipping", 67, 301)], (), (), ())


def cost(rows: int, width: int) -> Cost:
    return Cost(elements_moved=8 * rows * width)


def operands(optim: Any, normal: Function, rows: int, width: int) -> Operands:
    """Three steps on fp32 weights, with gradients from the rows of one matrix in turn."""
    options = Options(0.1, 0.1, 0.999, 0.001, 1e-3, 0.0, 0.99, 1.0)

    def ours(initial: Tensor, grads: Tensor) -> Tensor:
        weight = initial.to(torch.float32, copy=True)
        optimizer = optim.AdamW([weight], lr=0.1, eps=1e-3, weight_decay=0.1, max_grad_norm=50)
        for step in (1, 2, 3):
            weight.grad = grads.roll(step, 0).float()
            optimizer.step()
        return weight.to(initial.dtype)

    def plain(weight: Tensor, grads: Tensor, dropout: Dropout) -> Tensor:
        mean = square = torch.zeros_like(weight)
        grads = grads * (50 / grads.norm()).clamp(max=1)
        for step in (1, 2, 3):
            weight, mean, square = formula(weight, grads.roll(step, 0), mean, square, step, options)
        return weight

    return Operands(
        {"weight": normal(rows, width), "grads": normal(rows, width)}, None, ours, plain
    )
