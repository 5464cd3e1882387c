"""What the plans of the row-wise kernels share: their tiles, and sums over the rows."""

import torch
from torch import Tensor

from fastformer.backends.triton.arguments import count_tiles, power_of_two, row_views
from fastformer.backends.triton.launch import Card, Launch
from fastformer.triton_kernels.rows import Tiling, finish_column_sums
from fastformer.triton_kernels.view import View

_SMALLEST_TILE = 2048  # elements: 16 for each thread of four warps
_WIDEST_SUM_TILE = 32
_RESIDENT_WARPS = 16  # on each processor, in the kernels that loop over rows


def tiling(width: int, widest: int) -> tuple[Tiling, int]:
    """And the warps that go with it."""
    columns = min(max(power_of_two(width), 4), widest)  # a dropout draw covers four
    rows = max(_SMALLEST_TILE // columns, 1)
    return Tiling(width, rows, columns, count_tiles(width, columns)), rows * columns // 512


def most_parts(card: Card, tiles: Tiling, warps: int) -> int:
    """How many programs may share a column of tiles: just enough to fill the card."""
    return max(card.processors * _RESIDENT_WARPS // warps // tiles.chunks, 1)


class ColumnSums:
    """Up to three vectors, of which each program of a backward kernel leaves a part."""

    def __init__(self, card: Card, width: int) -> None:
        self._card, self._width = card, width
        self._tiling, self._warps = tiling(width, _WIDEST_SUM_TILE)

    def partial(self, parts: int, *results: Tensor | None) -> list[View | None]:
        size = parts * self._width
        sums = [r if r is None else r.new_empty(size, dtype=torch.float32) for r in results]
        return row_views(self._width, 4, *sums)

    def finish(self, parts: int, partial: list[View | None], *results: Tensor | None) -> None:
        if any(partial):
            first, second, third = (*partial, None, None)[:3]
            views = row_views(self._width, 8, *(*results, None, None)[:3])
            arguments = (first, views[0], second, views[1], third, views[2], parts)
            constants, programs = (self._tiling,), self._tiling.chunks
            self._card.launch(
                Launch(finish_column_sums, programs, arguments, constants, self._warps)
            )
