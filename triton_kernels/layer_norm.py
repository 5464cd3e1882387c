"""LayerNorm(residual + dropout(x)), reading and writing each matrix once in either direction.

Only a row too wide for registers, which then spans several chunks, is read more than once. Unless
`centred`, this is RMSNorm: the mean is taken as zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from fastformer.triton_kernels.dropout import Dropout, kept_in_rows
from fastformer.triton_kernels.numerics import device_function, narrow, widen
from fastformer.triton_kernels.rows import (
    Tile,
    load_tile,
    load_vector,
    store_partial_sum,
    store_tile,
    tile_at,
    tile_columns,
)
from fastformer.triton_kernels.view import View


class Inputs(NamedTuple):
    x: View | None
    residual: View | None
    weight: View | None
    dropout: Dropout | None
    keep_scale: tl.tensor
    rows: tl.tensor
    stats: tl.tensor  # fp32 [rows, 2]: the mean and 1/√(variance + eps); None without a norm
    weight_offset: tl.tensor | None


@device_function
def _dropped(
    values: tl.tensor, inputs: Inputs, tile: Tile, chunk: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    if inputs.dropout is not None:
        kept = kept_in_rows(inputs.dropout, tile.rows, chunk * tiling.columns, tiling.columns)
        values = tl.where(kept, values * inputs.keep_scale, 0)
    return values


@device_function
def _load_sum(
    inputs: Inputs, total: View, tile: Tile, chunk: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """residual + dropout(x), rounded as `total` will hold it if there is one."""
    values = _dropped(load_tile(inputs.x, tile), inputs, tile, chunk, tiling)
    if inputs.residual is not None:
        values += load_tile(inputs.residual, tile)
    if total is not None:
        values = widen(narrow(values, total.pointer.dtype.element_ty))
    return values


@device_function
def _load_weight(inputs: Inputs, tile: Tile, tiling: tl.constexpr) -> tl.tensor:
    weight = load_vector(inputs.weight, tile, tiling)
    if inputs.weight_offset is not None:
        weight += inputs.weight_offset
    return weight


@device_function
def _mean(terms: tl.tensor, count: tl.constexpr, centred: tl.constexpr) -> tl.tensor:
    return (
        tl.sum(terms, 1)[:, None] / count
        if centred
        else tl.full((terms.shape[0], 1), 0, tl.float32)
    )


@triton.jit
def dropout_and_add(inputs: Inputs, total: View, tiling: tl.constexpr) -> None:
    band, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    tile = tile_at(band, chunk, inputs.rows, tiling)
    store_tile(total, tile, _load_sum(inputs, None, tile, chunk, tiling))


@triton.jit
def layer_norm_forward(
    inputs: Inputs,
    bias: View,
    eps: tl.tensor,
    out: View,
    total: View,
    copy: View,
    tiling: tl.constexpr,
    centred: tl.constexpr,
) -> None:
    band = tl.program_id(0)
    tile = tile_at(band, 0, inputs.rows, tiling)
    values = _load_sum(inputs, total, tile, 0, tiling)
    # Moments are taken about the first chunk's mean, so that a large mean cancels nothing.
    guess = _mean(values, min(tiling.width, tiling.columns), centred)
    offsets = tl.where(tile.inside, values - guess, 0)
    first_moment, second_moment = offsets, offsets * offsets
    for chunk in range(1, tiling.chunks):
        later = tile_at(band, chunk, inputs.rows, tiling)
        offsets = tl.where(later.inside, _load_sum(inputs, total, later, chunk, tiling) - guess, 0)
        first_moment += offsets
        second_moment += offsets * offsets
    correction = _mean(first_moment, tiling.width, centred)
    variance = tl.sum(second_moment, 1)[:, None] / tiling.width - correction * correction
    inverse_deviation = 1 / tl.sqrt_rn(tl.maximum(variance, 0, tl.PropagateNan.ALL) + eps)
    tl.store(inputs.stats + tile.rows * 2, guess + correction, tile.rows < inputs.rows)
    tl.store(inputs.stats + tile.rows * 2 + 1, inverse_deviation, tile.rows < inputs.rows)

    for chunk in range(tiling.chunks):
        if tiling.chunks > 1:
            tile = tile_at(band, chunk, inputs.rows, tiling)
            values = _load_sum(inputs, total, tile, chunk, tiling)
        if total is not None:
            store_tile(total, tile, values)
        result = (values - guess - correction) * inverse_deviation
        if inputs.weight is not None:
            result *= _load_weight(inputs, tile, tiling)
        if bias is not None:
            result += load_vector(bias, tile, tiling)
        store_tile(out, tile, result)
        if copy is not None:
            store_tile(copy, tile, result)


@device_function
def _load_backward(
    inputs: Inputs,
    grad_out: View,
    tile: Tile,
    chunk: tl.tensor,
    tiling: tl.constexpr,
    summed: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The normalised sum, the gradients of the output and of that sum, and 1/deviation."""
    values = load_tile(inputs.x, tile) if summed else _load_sum(inputs, None, tile, chunk, tiling)
    mean = tl.load(inputs.stats + tile.rows * 2, tile.rows < inputs.rows, other=0)
    inverse_deviation = tl.load(inputs.stats + tile.rows * 2 + 1, tile.rows < inputs.rows, other=0)
    grad = load_tile(grad_out, tile)
    weighted = grad
    if inputs.weight is not None:
        weighted = grad * _load_weight(inputs, tile, tiling)
    normal = tl.where(tile.inside, (values - mean) * inverse_deviation, 0)
    return normal, grad, weighted, inverse_deviation


@triton.jit
def layer_norm_backward_row_sums(
    inputs: Inputs,
    grad_out: View,
    row_sums: tl.tensor,  # fp32 [rows, 2]
    tiling: tl.constexpr,
    summed: tl.constexpr,
) -> None:
    """For rows of several chunks, the two sums that the backward kernel needs of a whole row."""
    band = tl.program_id(0)
    along = tl.full((tiling.rows, tiling.columns), 0, tl.float32)
    plain = along
    for chunk in range(tiling.chunks):
        tile = tile_at(band, chunk, inputs.rows, tiling)
        normal, _, weighted, _ = _load_backward(inputs, grad_out, tile, chunk, tiling, summed)
        along += weighted * normal
        plain += weighted
    rows = tile_at(band, 0, inputs.rows, tiling).rows
    tl.store(row_sums + rows * 2, tl.sum(along, 1)[:, None], rows < inputs.rows)
    tl.store(row_sums + rows * 2 + 1, tl.sum(plain, 1)[:, None], rows < inputs.rows)


@triton.jit
def layer_norm_backward(
    inputs: Inputs,
    grad_out: View,
    grad_total: View,
    row_sums: tl.tensor,  # None for rows of one chunk
    grad_x: View,
    grad_residual: View,
    weight_sums: View,  # fp32 [parts, width]
    bias_sums: View,
    x_sums: View,
    parts: tl.tensor,
    tiling: tl.constexpr,
    summed: tl.constexpr,  # `x` is the sum that the forward pass wrote
    centred: tl.constexpr,
) -> None:
    """A program takes every `parts`-th band of rows, and keeps its column sums in registers."""
    part, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    weight_sum = tl.full((tiling.rows, tiling.columns), 0, tl.float32)
    bias_sum, x_sum = weight_sum, weight_sum
    for band in range(part, (inputs.rows + (tiling.rows - 1)) // tiling.rows, parts):
        tile = tile_at(band, chunk, inputs.rows, tiling)
        if inputs.stats is None:
            grad_sum = load_tile(grad_total, tile)
        else:
            normal, grad, weighted, inverse_deviation = _load_backward(
                inputs, grad_out, tile, chunk, tiling, summed
            )
            weight_sum += grad * normal
            bias_sum += grad
            if row_sums is None:
                along, plain = tl.sum(weighted * normal, 1)[:, None], tl.sum(weighted, 1)[:, None]
            else:
                along = tl.load(row_sums + tile.rows * 2, tile.rows < inputs.rows, other=0)
                plain = tl.load(row_sums + tile.rows * 2 + 1, tile.rows < inputs.rows, other=0)
            grad_sum = weighted - normal * (along / tiling.width)
            if centred:
                grad_sum -= plain / tiling.width
            grad_sum *= inverse_deviation
            if grad_total is not None:
                grad_sum += load_tile(grad_total, tile)
        if grad_residual is not None:
            store_tile(grad_residual, tile, grad_sum)
        if grad_x is not None:
            grad_sum = _dropped(grad_sum, inputs, tile, chunk, tiling)
            store_tile(grad_x, tile, grad_sum)
            x_sum += grad_sum
    if x_sums is not None:
        store_partial_sum(x_sums, part, tile_columns(chunk, tiling), x_sum, tiling)
    if weight_sums is not None:
        store_partial_sum(weight_sums, part, tile_columns(chunk, tiling), weight_sum, tiling)
    if bias_sums is not None:
        store_partial_sum(bias_sums, part, tile_columns(chunk, tiling), bias_sum, tiling)
