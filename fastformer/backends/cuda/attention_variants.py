"""The attention kernels that can be compiled."""

import functools
from dataclasses import dataclass
from itertools import product
from typing import Literal

import torch

from fastformer.backends.cuda import tiles
from fastformer.backends.cuda.attention_params import BackwardParams, ForwardParams, RowTermsParams
from fastformer.backends.cuda.tiles import Direction, Tile
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant

ROW_TERMS_LANES = 8  # that share a row

# A plain kernel has padding, causality, windows, packing and dropout. A full one has every other
# option but the relative bias, which the third adds.
OptionSet = Literal["plain", "full", "relative"]

_CONFIG = """struct Config {{
  using Element = {element};
  static constexpr int kHead = {head_size}, kPanel = {tile.panel}, kWarps = {tile.warps};
  static constexpr int kQueries = {tile.queries}, kKeys = {tile.keys};
  static constexpr bool kPlain = {plain:d}, kRelative = {relative:d};
}};"""


@dataclass(frozen=True, kw_only=True)
class TiledVariant(Variant):
    tile: Tile


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def tiled(
    direction: Direction,
    dtype: torch.dtype,
    head_size: int,
    choices: tuple[Tile, ...],
    options: OptionSet,
) -> TiledVariant:
    """For the first of the tiles; the others are its leaner variants."""
    tile, rest = choices[0], choices[1:]
    schedule = f"attention::{tile.product}::{direction.title()}"
    shape = tile.product + "x".join(str(size) for size in tile[1:] if size)
    return TiledVariant(
        name=f"attention_{direction}_{_dtype_name(dtype)}_{head_size}_{options}_{shape}",
        source="attention/kernels.cuh",
        instantiation=f"attention::{direction}<Config, {schedule}>",
        params=ForwardParams if direction == "forward" else BackwardParams,
        op="attention",
        dtype=dtype,
        head_size=head_size,
        threads=32 * tile.warps,
        shared_bytes=tile.shared_bytes(direction, head_size),
        definitions=_CONFIG.format(
            element=ELEMENT_TYPES[dtype],
            head_size=head_size,
            tile=tile,
            plain=options == "plain",
            relative=options == "relative",
        ),
        leaner=tiled(direction, dtype, head_size, rest, options) if rest else None,
        tile=tile,
    )


@functools.cache
def row_terms(dtype: torch.dtype) -> Variant:
    return Variant(
        name=f"attention_row_terms_{_dtype_name(dtype)}",
        source="attention/row_terms.cuh",
        instantiation=f"attention::row_terms<{ELEMENT_TYPES[dtype]}, {ROW_TERMS_LANES}>",
        params=RowTermsParams,
        op="attention",
        dtype=dtype,
        head_size=None,  # any
        threads=128,
    )


def of_row(row: tiles.Row, dtype: torch.dtype) -> list[TiledVariant]:
    """For long and for short sequences, without a relative bias."""
    option_sets: tuple[OptionSet, ...] = ("plain", "full")
    return [
        tiled(direction, dtype, row.head_size, row.tiles(direction, short), options)
        for short, direction, options in product((False, True), tiles.DIRECTIONS, option_sets)
    ]
