"""What the attention kernels are given, and how a program finds its sequence, head and tile.

Query, key, value and their like are views with strides (entry, head, row). An entry is a batch
index, or for packed tensors a sequence's first row, so both layouts share all the addressing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from fastformer.triton_kernels.dropout import Dropout
from fastformer.triton_kernels.numerics import device_function, store_rounded
from fastformer.triton_kernels.view import View

_SEARCH_WIDTH = tl.constexpr(128)


@dataclass(frozen=True)
class TileShape:
    rows: int
    columns: int  # `size`, rounded up to a power of two
    size: int
    far: bool  # an offset within a head may pass 2³¹


@dataclass(frozen=True, eq=False)  # made once and compared by identity, on every launch
class Variant:
    """The compile-time facts of a kernel, beyond its dtypes and which of its inputs are None."""

    queries: TileShape
    keys: TileShape
    values: TileShape
    results: TileShape
    pieces: int  # walked tiles in each entry of a tile list; above 1 only in a leaner fallback
    mask_varies: str  # by "key", "query" or "pair"; empty without a mask
    bias_varies: str
    raw_scores: bool  # nothing comes between Q·Kᵀ and a positive scale, so the exponent applies it
    grouped: bool
    top_left: bool
    tf32: bool  # fp32 products may use it


class RelativeBias(NamedTuple):
    table: tl.tensor  # fp32 [heads, 2 radius + 1]
    radius: tl.tensor


class Inputs(NamedTuple):
    """Whatever a call does not use is None, and leaves no trace in the compiled code."""

    query: View
    key: View
    value: View
    mask: View | None  # uint8; strides (batch, head, query), zero where it is broadcast
    bias: View | None
    slopes: tl.tensor
    relative_bias: RelativeBias | None
    query_offsets: tl.tensor
    key_offsets: tl.tensor
    dropout: Dropout | None
    keep_scale: tl.tensor
    sequences: tl.tensor
    heads: tl.tensor
    group: tl.tensor  # query heads per key head
    query_rows: tl.tensor  # the length, or all the rows of a packed tensor
    key_rows: tl.tensor
    window_left: tl.tensor
    window_right: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor
    exponent_scale: tl.tensor  # turns a difference of scores into a power of two


class Sequence(NamedTuple):
    number: tl.tensor
    query_entry: tl.tensor
    key_entry: tl.tensor
    query_length: tl.tensor
    key_length: tl.tensor
    shift: tl.tensor  # query i stands at position i + shift


class Rows(NamedTuple):
    """Where a tile starts."""

    entry: tl.tensor
    head: tl.tensor
    first: tl.tensor


@device_function
def dense_sequence(inputs: Inputs, batch: tl.tensor, variant: tl.constexpr) -> Sequence:
    query_length, key_length = inputs.query_rows.to(tl.int32), inputs.key_rows.to(tl.int32)
    shift = (key_length - query_length) * (0 if variant.top_left else 1)
    return Sequence(batch, batch, batch, query_length, key_length, shift)


@device_function
def _boundary(
    offsets: tl.tensor, segment: tl.tensor, sequences: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Where a segment starts. Segment 0 precedes the first sequence, and one follows the last."""
    listed = (segment > 0) & (segment <= sequences + 1)
    offset = tl.load(offsets + (segment - 1), listed, other=0).to(tl.int64)
    offset = tl.where(segment > sequences + 1, rows, offset)
    return tl.minimum(tl.maximum(offset, 0), rows).to(tl.int32)


@device_function
def _find_segment(
    offsets: tl.tensor, slot: tl.tensor, sequences: tl.tensor, rows: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Segment s owns the slots from boundary(s) // block + s on, which is room for all its tiles.

    The grid therefore depends on shapes alone. Each round of the search narrows it 128-fold.
    """
    segment, candidates = slot * 0, sequences + 2
    while candidates > 1:
        candidates = (candidates + (_SEARCH_WIDTH - 1)) // _SEARCH_WIDTH
        probes = segment + tl.arange(0, _SEARCH_WIDTH) * candidates
        first_slots = _boundary(offsets, probes, sequences, rows) // block + probes
        segment = tl.max(tl.where((first_slots <= slot) & (probes < sequences + 2), probes, 0))
    return segment


@device_function
def _packed_sequence(
    inputs: Inputs, slot: tl.tensor, block: tl.constexpr, by_key: tl.constexpr
) -> tuple[Sequence, tl.tensor]:
    sequences = inputs.sequences.to(tl.int32)
    if by_key:
        segment = _find_segment(inputs.key_offsets, slot, sequences, inputs.key_rows, block)
    else:
        segment = _find_segment(inputs.query_offsets, slot, sequences, inputs.query_rows, block)
    first_query = _boundary(inputs.query_offsets, segment, sequences, inputs.query_rows)
    first_key = _boundary(inputs.key_offsets, segment, sequences, inputs.key_rows)
    query_end = _boundary(inputs.query_offsets, segment + 1, sequences, inputs.query_rows)
    key_end = _boundary(inputs.key_offsets, segment + 1, sequences, inputs.key_rows)
    query_length = tl.maximum(query_end - first_query, 0)
    key_length = tl.maximum(key_end - first_key, 0)
    # Rows outside every sequence meet nothing, and so are filled with zeros like any others.
    outside = (segment == 0) | (segment > sequences)
    if by_key:
        query_length = tl.where(outside, 0, query_length)
    else:
        key_length = tl.where(outside, 0, key_length)
    tile = slot - segment - (first_key if by_key else first_query) // block
    shift = key_length - query_length
    return Sequence(segment - 1, first_query, first_key, query_length, key_length, shift), tile


@device_function
def locate(
    inputs: Inputs, slots: tl.tensor, variant: tl.constexpr, by_key: tl.constexpr
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """This program's sequence, head and tile of queries, or key head and tile of keys.

    A head has `slots` programs, for each batch entry if dense. A packed tile may lie past its
    sequence's end. Neighbouring programs share a head, whose rows then stay in the L2 cache.
    """
    program, slots = tl.program_id(0), slots.to(tl.int32)
    heads = inputs.heads.to(tl.int32)
    slot, task = program % slots, program // slots
    if by_key:
        heads = heads // inputs.group.to(tl.int32)
    elif inputs.window_right is not None:
        slot = slots - 1 - slot  # late queries have the most keys, so they start first
    if inputs.query_offsets is not None:
        head = task
        sequence, slot = _packed_sequence(
            inputs, slot, variant.keys.rows if by_key else variant.queries.rows, by_key
        )
    else:
        if variant.bias_varies == "pair":  # usually shared by the batch, and larger than the keys
            head, batch = (
                task // inputs.sequences.to(tl.int32),
                task % inputs.sequences.to(tl.int32),
            )
        else:
            head, batch = task % heads, task // heads
        sequence = dense_sequence(inputs, batch, variant)
    return sequence, head, slot


@device_function
def head_start(view: View, entry: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = entry.to(tl.int64) * view.strides[0] + head.to(tl.int64) * view.strides[1]
    return view.pointer + offset


@device_function
def row_offsets(view: View, rows: tl.tensor, far: tl.constexpr) -> tl.tensor:
    """From a head's start. They take half the registers unless some row is `far` from it."""
    return rows * view.strides[2].to(tl.int64 if far else tl.int32)


@device_function
def _tile_pointers(view: View, rows: Rows, shape: tl.constexpr, columns: tl.tensor) -> tl.tensor:
    """Only a scalar changes from one tile of a loop to the next."""
    start = head_start(view, rows.entry, rows.head) + row_offsets(view, rows.first, shape.far)
    return start + (row_offsets(view, tl.arange(0, shape.rows)[:, None], shape.far) + columns)


@device_function
def load_rows(view: View, rows: Rows, present: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """A tile with zeros in the rows that are not `present`; None stands for all of them."""
    columns = tl.arange(0, shape.columns)[None, :]
    pointers = _tile_pointers(view, rows, shape, columns)
    if present is None and shape.size == shape.columns:
        tile = tl.load(pointers)
    elif present is None:
        tile = tl.load(pointers, columns < shape.size, other=0)
    else:
        tile = tl.load(pointers, present[:, None] & (columns < shape.size), other=0)
    return tile


@device_function
def store_rows(
    view: View, rows: Rows, present: tl.tensor, shape: tl.constexpr, tile: tl.tensor
) -> None:
    columns = tl.arange(0, shape.columns)[None, :]
    pointers = _tile_pointers(view, rows, shape, columns)
    store_rounded(pointers, tile, present[:, None] & (columns < shape.size))


@device_function
def row_values(plane: tl.tensor, inputs: Inputs, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """Where a head starts in a plane of one fp32 per query: [B, H, Lq], or packed [H, Tq]."""
    if inputs.query_offsets is not None:
        offset = head.to(tl.int64) * inputs.query_rows + sequence.query_entry
    else:
        offset = head_number(inputs, sequence, head) * inputs.query_rows
    return plane + offset


@device_function
def head_number(inputs: Inputs, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return sequence.number.to(tl.int64) * inputs.heads + head
