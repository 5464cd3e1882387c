"""The attention kernels that can be compiled."""

import functools

import torch

from fastformer.backends.cuda import tiles
from fastformer.backends.cuda.attention_params import BackwardParams, ForwardParams, RowTermsParams
from fastformer.backends.cuda.tiles import Direction, Tile
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant

ROW_TERMS_LANES = 8  # that share a row

_CONFIG = """struct Config {{
  using Element = {element};
  static constexpr int kHead = {head_size}, kPanel = {tile.panel}, kWarps = {tile.warps};
  static constexpr int kQueries = {tile.queries}, kKeys = {tile.keys};
  static constexpr bool kPlain = {plain:d}, kRelative = {relative:d};
}};"""


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def tiled(
    direction: Direction,
    dtype: torch.dtype,
    head_size: int,
    tile: Tile,
    plain: bool,
    relative: bool = False,
) -> Variant:
    """A plain kernel has padding, causality, windows and packing. A full one has every other
    option but the relative bias, which a third adds.
    """
    options = "plain" if plain else "relative" if relative else "full"
    schedule = f"attention::{tile.product}::{direction.title()}"
    return Variant(
        name=f"attention_{direction}_{tile.product}_{_dtype_name(dtype)}_{head_size}_{options}",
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
            plain=plain,
            relative=relative,
        ),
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


def of_row(row: tiles.Row, dtype: torch.dtype) -> list[Variant]:
    return [
        tiled(direction, dtype, row.head_size, tile, plain)
        for direction, tile in row.passes().items()
        for plain in (True, False)
    ]
