"""What the row-wise kernels share: tiles of a [rows, width] matrix, and sums over its rows.

A width is a property of a model, so it is compiled in; the number of rows is not.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from fastformer.triton_kernels.numerics import device_function, store_rounded, widen
from fastformer.triton_kernels.view import View


@dataclass(frozen=True)
class Tiling:
    width: int
    rows: int  # of a tile
    columns: int
    chunks: int  # tiles across the width


class Tile(NamedTuple):
    rows: tl.tensor  # int64 [n, 1]
    columns: tl.tensor  # [1, m]
    inside: tl.tensor


@device_function
def tile_columns(chunk: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    return chunk * tiling.columns + tl.arange(0, tiling.columns)[None, :]


@device_function
def tile_at(band: tl.tensor, chunk: tl.tensor, row_count: tl.tensor, tiling: tl.constexpr) -> Tile:
    rows = (band + tl.full((tiling.rows, 1), 0, tl.int64)) * tiling.rows
    rows += tl.arange(0, tiling.rows)[:, None]
    columns = tile_columns(chunk, tiling)
    return Tile(rows, columns, (rows < row_count) & (columns < tiling.width))


@device_function
def load_tile(matrix: View, tile: Tile) -> tl.tensor:
    pointers = matrix.pointer + tile.rows * matrix.strides[0] + tile.columns
    return widen(tl.load(pointers, tile.inside, other=0))


@device_function
def store_tile(matrix: View, tile: Tile, values: tl.tensor) -> None:
    store_rounded(
        matrix.pointer + tile.rows * matrix.strides[0] + tile.columns, values, tile.inside
    )


@device_function
def load_vector(vector: View, tile: Tile, tiling: tl.constexpr) -> tl.tensor:
    """In the whole tile's shape, which gives it the tile's layout in registers."""
    columns = tl.broadcast_to(tile.columns, (tiling.rows, tiling.columns))
    return widen(tl.load(vector.pointer + columns, columns < tiling.width, other=0))


@device_function
def store_partial_sum(
    partial_sums: View, part: tl.tensor, columns: tl.tensor, sums: tl.tensor, tiling: tl.constexpr
) -> None:
    pointers = partial_sums.pointer + part.to(tl.int64) * partial_sums.strides[0] + columns
    tl.store(pointers, tl.sum(sums, 0)[None, :], columns < tiling.width)


@device_function
def _finish_sum(partial_sums: View, result: View, parts: tl.tensor, tiling: tl.constexpr) -> None:
    chunk = tl.program_id(0)
    total = tl.full((tiling.rows, tiling.columns), 0, tl.float32)
    for band in range((parts.to(tl.int32) + (tiling.rows - 1)) // tiling.rows):
        total += load_tile(partial_sums, tile_at(band, chunk, parts, tiling))
    columns = tile_columns(chunk, tiling)
    store_rounded(result.pointer + columns, tl.sum(total, 0)[None, :], columns < tiling.width)


@triton.jit
def finish_column_sums(
    first_partial_sums: View,  # fp32 [parts, width]
    first_result: View,
    second_partial_sums: View,
    second_result: View,
    third_partial_sums: View,
    third_result: View,
    parts: tl.tensor,
    tiling: tl.constexpr,
) -> None:
    """Adds the programs' partial sums in a fixed order. Any pair may be None."""
    if first_result is not None:
        _finish_sum(first_partial_sums, first_result, parts, tiling)
    if second_result is not None:
        _finish_sum(second_partial_sums, second_result, parts, tiling)
    if third_result is not None:
        _finish_sum(third_partial_sums, third_result, parts, tiling)
