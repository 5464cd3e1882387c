"""Attention's tile shapes, by architecture, dtype and head size.

They were chosen from compiled figures. `benchmarks/sweep_tiles.py` times the candidates on a card
and prints the fastest.
"""

from typing import Literal, NamedTuple

import torch

from fastformer.backends.interface import KERNEL_DTYPES

HEAD_SIZES = (32, 64, 128, 256)  # a smaller head is filled up with zeros as it is loaded
TENSOR_CORE_ARCHITECTURE = 75  # the first with mma.m16n8k8 and ldmatrix
_SMALL_SCORES = 32 * 32

Product = Literal["fma", "mma"]
Direction = Literal["forward", "backward"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")


class Tile(NamedTuple):
    product: Product
    queries: int
    keys: int
    warps: int
    panel: int = 0  # "fma" only: the head columns in shared memory at a time

    def shared_bytes(self, direction: Direction, head_size: int) -> int:
        """The size of the schedule's `Buffers`."""
        pairs = self.queries * self.keys
        if self.product == "fma":
            panel = max(self.queries, self.keys) * self.panel
            return 4 * (max(panel, pairs) + panel)
        by_query, by_key = self.queries * head_size, self.keys * head_size
        if direction == "forward":
            return 2 * max(by_query, 2 * by_key)
        return 2 * (2 * by_query + by_key + max(by_key, 2 * pairs))


class Row(NamedTuple):
    """Each pass has its tiles in the order of their need for registers. A call takes the first
    that does not spill, and short sequences start at the first that is small.
    """

    oldest_architecture: int
    dtypes: tuple[torch.dtype, ...]
    head_size: int
    forward: tuple[Tile, ...]
    backward: tuple[Tile, ...]

    def tiles(self, direction: Direction, short: bool = False) -> tuple[Tile, ...]:
        every = self.forward if direction == "forward" else self.backward
        small = (i for i, tile in enumerate(every) if tile.queries * tile.keys <= _SMALL_SCORES)
        return every[next(small, 0) :] if short else every


def _mma(*shapes: tuple[int, ...]) -> tuple[Tile, ...]:
    return tuple(Tile("mma", *shape) for shape in shapes)


def _fma(*shapes: tuple[int, ...]) -> tuple[Tile, ...]:
    return tuple(Tile("fma", *shape) for shape in shapes)


_HALF = (torch.float16,)

# The first row that fits a call serves it.
# fmt: off
TABLE = (
    Row(75, _HALF, 32,          _mma((128, 64, 4), (128, 32, 4), (32, 32, 2)),
                                _mma((64, 128, 8), (64, 64, 8), (32, 32, 2))),
    Row(75, _HALF, 64,          _mma((128, 64, 4), (128, 32, 4), (32, 32, 2)),
                                _mma((64, 128, 8), (64, 64, 8), (32, 32, 2), (32, 32, 4))),
    Row(75, _HALF, 128,         _mma((64, 64, 4), (64, 32, 4), (32, 32, 2)),
                                _mma((64, 64, 8), (32, 64, 8), (32, 32, 4), (64, 32, 8))),
    Row(60, KERNEL_DTYPES, 32,  _fma((64, 64, 4, 32), (32, 32, 2, 32)),
                                _fma((64, 64, 4, 32), (32, 32, 2, 32))),
    Row(60, KERNEL_DTYPES, 64,  _fma((64, 64, 4, 64), (64, 64, 4, 32), (32, 32, 2, 32)),
                                _fma((64, 64, 4, 64), (64, 64, 8, 64), (32, 32, 2, 32),
                                     (32, 32, 4, 64))),
    Row(60, KERNEL_DTYPES, 128, _fma((64, 64, 4, 32), (64, 32, 4, 32), (32, 32, 2, 32)),
                                _fma((64, 64, 8, 64), (32, 32, 4, 64))),
    Row(60, KERNEL_DTYPES, 256, _fma((64, 64, 4, 32)),
                                _fma((64, 64, 8, 64))),
)
# fmt: on


def choose(architecture: int, dtype: torch.dtype, head_size: int) -> Row:
    for row in TABLE:
        suits_card = architecture >= row.oldest_architecture
        if suits_card and dtype in row.dtypes and head_size <= row.head_size:
            return row
    raise ValueError(f"no attention tile for {dtype}, head size {head_size}, sm_{architecture}")
