"""Attention's tile shapes, by architecture, head size and length."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

OLDEST_ARCHITECTURE = 80
NARROWEST_PRODUCT = 16
_MOST_WARPS = 8  # beyond it, a thread gets fewer registers


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class KernelTiles(NamedTuple):
    forward: Tiles
    query: Tiles  # of the three backward kernels
    key: Tiles
    bias: Tiles


def _row(*kernels: tuple[int, int, int, int]) -> KernelTiles:
    return KernelTiles(*(Tiles(*tiles) for tiles in kernels))


# A program holds 16 rows or more for each warp, and on sm_80 as many rows as a head is wide, or
# Triton would split the warps the other way and pass every score through shared memory. A busy tile
# also needs registers for dropout, a softcap, or a mask or bias of its own size.
# fmt: off
_HALF_PRECISION = {
    # (architecture, head size, busy): (queries, keys, warps, stages) of each kernel
    #                      forward          query            key              bias
    (80, 64, False):  _row((128, 64, 4, 3), (128, 32, 4, 3), (32, 64, 4, 3),  (64, 32, 4, 2)),
    (80, 64, True):   _row((128, 32, 4, 3), (64, 32, 4, 3),  (32, 64, 4, 3),  (64, 32, 4, 2)),
    (80, 128, False): _row((128, 64, 8, 3), (128, 32, 8, 3), (16, 128, 8, 3), (64, 32, 4, 2)),
    (80, 128, True):  _row((128, 32, 8, 3), (128, 32, 8, 2), (16, 128, 8, 2), (64, 32, 4, 2)),
    (90, 64, False):  _row((128, 64, 4, 3), (64, 64, 4, 3),  (64, 64, 4, 3),  (64, 64, 8, 3)),
    (90, 64, True):   _row((64, 64, 4, 3),  (64, 64, 4, 3),  (32, 64, 4, 3),  (64, 64, 8, 3)),
    (90, 128, False): _row((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3), (64, 64, 8, 2)),
    (90, 128, True):  _row((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 2), (64, 64, 8, 2)),
}
# sm_80 and head size 128, when several options make a tile busy: 128 held keys would spill.
_CROWDED =            _row((128, 32, 8, 3), (128, 32, 8, 2), (32, 64, 8, 2),  (32, 32, 4, 2))
_MOST_CROWDED =       _row((128, 32, 8, 3), (128, 32, 8, 2), (32, 32, 8, 2),  (32, 32, 4, 2))
_WIDEST_HEADS =       _row((64, 32, 8, 2),  (32, 32, 8, 2),  (32, 32, 8, 2),  (32, 32, 4, 2))
_SINGLE_PRECISION = {
    64:               _row((64, 32, 8, 2),  (64, 32, 8, 2),  (32, 32, 8, 2),  (32, 32, 4, 2)),
    128:              _row((32, 32, 8, 2),  (32, 32, 8, 2),  (16, 32, 8, 2),  (32, 32, 8, 2)),
    256:              _row((32, 16, 8, 2),  (16, 16, 8, 2),  (16, 16, 8, 2),  (16, 16, 8, 2)),
}
# For short sequences. One warp has no other way to be split.
_SHORT_HALF_PRECISION = {
    64:               _row((16, 32, 1, 2),  (16, 16, 1, 2),  (16, 16, 1, 2),  (16, 16, 1, 2)),
    128:              _row((16, 16, 1, 2),  (16, 16, 1, 2),  (16, 16, 2, 2),  (16, 16, 1, 2)),
}
_SHORT_OTHERWISE =    _row((16, 16, 8, 2),  (16, 16, 8, 2),  (16, 16, 8, 2),  (16, 16, 8, 2))
# fmt: on


def attention_tiles(
    architecture: int, dtype: torch.dtype, head_size: int, extras: int, short: bool
) -> KernelTiles:
    """`extras` counts the options that make a tile busy."""
    size = 64 if head_size <= 64 else 128 if head_size <= 128 else 256
    if short:
        is_usual = dtype != torch.float32 and size < 256
        return _SHORT_HALF_PRECISION[size] if is_usual else _SHORT_OTHERWISE
    if dtype == torch.float32:
        return _SINGLE_PRECISION[size]
    if size == 256:
        return _WIDEST_HEADS
    family = 90 if 90 <= architecture < 120 else 80
    if (family, size) == (80, 128) and extras > 1:
        return _CROWDED if extras < 4 else _MOST_CROWDED
    return _HALF_PRECISION[family, size, extras > 0]


def leaner_tiles(tiles: Tiles, walked: str | None) -> Iterator[Tiles]:
    """What to try when a mix of options spills or outgrows shared memory; no table foresees all.

    `walked` names the side, "queries" or "keys", that may shrink without changing the grid.
    """
    while walked and getattr(tiles, walked) > NARROWEST_PRODUCT:
        tiles = tiles._replace(**{walked: getattr(tiles, walked) // 2})
        yield tiles
    for stages in range(tiles.stages - 1, 0, -1):
        yield tiles._replace(stages=stages)
    while tiles.warps < _MOST_WARPS:
        tiles = tiles._replace(warps=2 * tiles.warps)
        yield tiles
