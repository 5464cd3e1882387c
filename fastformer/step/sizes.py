"""The few sizes that batches are rounded up to: a padded shape, and a number of packed rows."""

from typing import NamedTuple

from torch import Tensor

from fastformer.ops import fixed_size
from fastformer.step.batches import LABELS, ROWS, Batch, Shape

_TOKEN_STEP, _SHORTEST_PACKED = 64, 64
# Labels may fill less of their rows than tokens do, or each number of tokens would need several.
_LABEL_SLACK = 1.25


def round_up(count: int, least_step: int, steps_to_double: int) -> int:
    power_below = 1 << (max(count - 1, 1).bit_length() - 1)
    step = max(least_step, power_below // steps_to_double)
    return -(-max(count, 1) // step) * step


def round_tokens(count: int) -> int:
    return round_up(count, _TOKEN_STEP, 8)


def round_shape(shape: Shape, packs: bool) -> Shape:
    """Coarsely if the model `packs`, since padding then costs it little."""
    rows, lengths = ((8, 4), (_SHORTEST_PACKED, 1)) if packs else ((1, 8), (8, 8))
    return {
        axis: round_up(size, *rows if axis == ROWS else lengths) for axis, size in shape.items()
    }


class Size(NamedTuple):
    shape: Shape
    limits: dict[str, int]  # the packed rows for each mask, and for the labels, that the model uses

    def suits(self, batch: Batch, largest: Shape) -> bool:
        """Whether the batch fits, with no more to spare than its own rounding would leave."""
        if not all(batch.shape[axis] <= size <= largest[axis] for axis, size in self.shape.items()):
            return False
        bounds = {name: max(counts) for name, counts in batch.counts(self.shape).items()}
        slack = {LABELS: _LABEL_SLACK} if batch.labelled else {}
        return all(
            bounds[name] <= limit <= round_tokens(int(bounds[name] * slack.get(name, 1)))
            for name, limit in self.limits.items()
        )


class Survey(fixed_size.Sizes):
    """Learns, on one pass, which of a batch's counts each packing goes by, and then repeats that.

    One that matches none keeps all its rows, as nothing is known to bound it.
    """

    def __init__(self, batch: Batch, shape: Shape) -> None:
        super().__init__()
        self.size, self._counts = Size(shape, {}), batch.counts(shape)
        self._rows: list[int] = []
        self._turn: int | None = None  # None while it learns

    def again(self) -> "Survey":
        self._turn = 0
        return self

    def may_look(self, tensor: Tensor) -> bool:
        return self._turn is None

    def rows(self, wanted: Tensor) -> int:
        if self._turn is not None:
            self._turn += 1
            return self._rows[self._turn - 1]
        count = int(wanted.sum())
        found = {n: round_tokens(max(each)) for n, each in self._counts.items() if count in each}
        self.size.limits.update(found)
        self._rows.append(min(max(found.values(), default=wanted.numel()), wanted.numel()))
        return self._rows[-1]
