"""The gradient of the relative bias, without atomics and in linear memory.

The square tiles on one diagonal of the scores share their distances. A program adds up such tiles,
and leaves a record: the sums for a run of the table's columns. A second kernel adds up the records.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from fastformer.triton_kernels.attention_backward import Saved, score_gradients
from fastformer.triton_kernels.attention_inputs import Inputs, locate
from fastformer.triton_kernels.attention_scores import table_column
from fastformer.triton_kernels.numerics import device_function

_RECORDS_AT_ONCE = tl.constexpr(64)


class Records(NamedTuple):
    sums: tl.tensor  # fp32 zeros [heads, count, twice a tile's side]
    first_columns: tl.tensor  # int32 [heads, count]
    count: tl.tensor


@device_function
def _sum_by_column(
    total: tl.tensor, corner: tl.tensor, inputs: Inputs, side: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first column and the sums from it on, for a tile whose first pair is `corner` apart."""
    steps = tl.arange(0, side)
    # Shifting row r left by r puts diagonals c and c − side in column c.
    skewed = steps[:, None] + steps[None, :]
    shifted = tl.gather(total, skewed % side, 1)
    above = tl.sum(tl.where(skewed < side, shifted, 0), 0)[:, None]
    below = tl.sum(tl.where(skewed < side, 0, shifted), 0)[:, None]
    first = table_column(inputs, corner - side)
    columns, ahead = first + tl.arange(0, 2 * side)[None, :], corner + steps[:, None]
    sums = tl.where(table_column(inputs, ahead) == columns, above, 0)
    sums += tl.where(table_column(inputs, ahead - side) == columns, below, 0)
    return first, tl.sum(sums, 0)


@triton.jit
def attention_backward_diagonals(
    inputs: Inputs,
    saved: Saved,
    records: Records,
    first_record: tl.tensor,
    slots: tl.tensor,
    variant: tl.constexpr,
    by_key: tl.constexpr,
) -> None:
    """A diagonal starts at a tile of queries and the first keys, or the reverse if `by_key`."""
    side: tl.constexpr = variant.queries.rows
    sequence, first_head, tile = locate(inputs, slots, variant, by_key)
    if tile < (1 if by_key else 0):  # the main diagonal belongs to the queries
        return
    first_query, first_key = tile * (0 if by_key else side), tile * (side if by_key else 0)
    length = tl.minimum(sequence.query_length - first_query, sequence.key_length - first_key)
    corner = first_key - first_query - sequence.shift
    if inputs.window_left is not None:
        length = tl.where(corner + side > -inputs.window_left, length, 0)
    if inputs.window_right is not None:
        length = tl.where(corner - side < inputs.window_right, length, 0)
    if length <= 0:
        return

    record = first_record + tl.program_id(0) % slots
    if inputs.query_offsets is None:
        record += sequence.number * slots
    seed = None if inputs.dropout is None else tl.load(inputs.dropout.seed)
    group = inputs.group.to(tl.int32) if by_key and variant.grouped else 1
    for member in range(group):
        head = first_head * group + member
        total = tl.full((side, side), 0, tl.float32)
        for step in range(0, length, side):
            total += score_gradients(
                inputs, saved, seed, sequence, head, first_query + step, first_key + step, variant
            )
        first_column, sums = _sum_by_column(total, corner, inputs, side)
        place = head * records.count + record
        tl.store(records.first_columns + place, first_column)
        tl.store(records.sums + place * (2 * side) + tl.arange(0, 2 * side), sums)


@triton.jit
def attention_add_records(
    records: Records, grad_table: tl.tensor, width: tl.tensor, run: tl.constexpr
) -> None:
    """A program holds `run` columns of one head, as many as a record has."""
    runs = (width + (run - 1)) // run
    head = tl.program_id(0) // runs
    columns = tl.program_id(0) % runs * run + tl.arange(0, run)
    total = tl.full((_RECORDS_AT_ONCE, run), 0, tl.float32)
    for first in range(0, records.count, _RECORDS_AT_ONCE):
        numbers = first + tl.arange(0, _RECORDS_AT_ONCE)[:, None]
        exists, places = numbers < records.count, head * records.count + numbers
        steps = columns[None, :] - tl.load(records.first_columns + places, exists, other=0)
        inside = exists & (steps >= 0) & (steps < run)
        total += tl.load(records.sums + places * run + steps, inside, other=0)
    tl.store(grad_table + head * width + columns, tl.sum(total, 0), columns < width)
