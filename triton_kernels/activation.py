"""What lies between a feed-forward net's products: the activation, any gate, and dropout."""

from typing import NamedTuple

import triton
import triton.language as tl
from fastformer.triton_kernels.dropout import Dropout, kept_in_rows
from fastformer.triton_kernels.numerics import LOG2_E, device_function
from fastformer.triton_kernels.rows import (
    Tile,
    load_tile,
    store_partial_sum,
    store_tile,
    tile_at,
    tile_columns,
)
from fastformer.triton_kernels.view import View

_ROOT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1/√(2π)
_GELU_CUBIC = tl.constexpr(0.044715)


class Inputs(NamedTuple):
    projected: View
    dropout: Dropout | None
    keep_scale: tl.tensor
    rows: tl.tensor


@device_function
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@device_function
def _normal_distribution(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Φ(x) and its density from one exponential: Abramowitz and Stegun's 7.1.26, good to 1e-7.

    With `tl.erf` the kernels would be bound by arithmetic rather than by memory.
    """
    bell = tl.exp2(x * x * (LOG2_E * -0.5))
    t = 1 / (1 + tl.abs(x) * (_ROOT_HALF * 0.3275911))
    series = 1.421413741 + t * (-1.453152027 + t * 1.061405429)
    tail = 0.5 * t * (0.254829592 + t * (-0.284496736 + t * series)) * bell
    return tl.where(x < 0, tail, 1 - tail), bell * _NORMAL_PEAK


@device_function
def _value_and_slope(x: tl.tensor, activation: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if activation == "relu":
        value, slope = tl.where(x < 0, 0, x), tl.where(x <= 0, 0.0, 1.0)
    elif activation == "relu_squared":
        positive = tl.where(x < 0, 0, x)
        value, slope = positive * positive, 2 * positive
    else:  # x times a gate
        if activation == "gelu":
            gate, gate_slope = _normal_distribution(x)
        elif activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
            gate = _sigmoid(x * (1 + x * x * _GELU_CUBIC) * (_NORMAL_PEAK * 4))
            gate_slope = gate * (1 - gate) * (1 + x * x * (_GELU_CUBIC * 3)) * (_NORMAL_PEAK * 4)
        else:
            tl.static_assert(activation == "silu")
            gate = _sigmoid(x)
            gate_slope = gate * (1 - gate)
        value, slope = x * gate, gate + x * gate_slope
    return value, slope


@device_function
def _activate(
    inputs: Inputs, tile: Tile, chunk: tl.tensor, tiling: tl.constexpr, activation: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The hidden layer and its derivative, both after dropout."""
    value, slope = _value_and_slope(load_tile(inputs.projected, tile), activation)
    value, slope = value * inputs.keep_scale, slope * inputs.keep_scale
    if inputs.dropout is not None:
        kept = kept_in_rows(inputs.dropout, tile.rows, chunk * tiling.columns, tiling.columns)
        value, slope = tl.where(kept, value, 0), tl.where(kept, slope, 0)
    return value, slope


@triton.jit
def activation_forward(
    inputs: Inputs, hidden: View, tiling: tl.constexpr, activation: tl.constexpr
) -> None:
    band, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    tile = tile_at(band, chunk, inputs.rows, tiling)
    value, _ = _activate(inputs, tile, chunk, tiling, activation)
    store_tile(hidden, tile, value)


@triton.jit
def activation_backward(
    inputs: Inputs,
    grad: View,  # of the hidden layer on entry, of `projected` on exit
    hidden: View,
    bias_sums: View,  # fp32 [parts, width]
    parts: tl.tensor,
    tiling: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    part, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    bias_sum = tl.full((tiling.rows, tiling.columns), 0, tl.float32)
    for band in range(part, (inputs.rows + (tiling.rows - 1)) // tiling.rows, parts):
        tile = tile_at(band, chunk, inputs.rows, tiling)
        value, slope = _activate(inputs, tile, chunk, tiling, activation)
        grad_projected = load_tile(grad, tile) * slope
        store_tile(grad, tile, grad_projected)
        if hidden is not None:
            store_tile(hidden, tile, value)
        bias_sum += grad_projected
    if bias_sums is not None:
        store_partial_sum(bias_sums, part, tile_columns(chunk, tiling), bias_sum, tiling)


@device_function
def _gate_and_up(tile: Tile) -> tuple[Tile, Tile]:
    """Of `projected` taken as [2·rows, width]: the gate's row, and then up's."""
    rows = tile.rows * 2
    return Tile(rows, tile.columns, tile.inside), Tile(rows + 1, tile.columns, tile.inside)


@triton.jit
def gated_activation_forward(
    inputs: Inputs, hidden: View, tiling: tl.constexpr, activation: tl.constexpr
) -> None:
    band, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    tile = tile_at(band, chunk, inputs.rows, tiling)
    gate_tile, up_tile = _gate_and_up(tile)
    value, _ = _activate(inputs, gate_tile, chunk, tiling, activation)
    store_tile(hidden, tile, value * load_tile(inputs.projected, up_tile))


@triton.jit
def gated_activation_backward(
    inputs: Inputs,
    hidden: View,
    grad_hidden: View,
    grad_projected: View,
    tiling: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    band, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    tile = tile_at(band, chunk, inputs.rows, tiling)
    gate_tile, up_tile = _gate_and_up(tile)
    value, slope = _activate(inputs, gate_tile, chunk, tiling, activation)
    up = load_tile(inputs.projected, up_tile)
    grad = load_tile(grad_hidden, tile)
    store_tile(grad_projected, gate_tile, grad * up * slope)
    store_tile(grad_projected, up_tile, grad * value)
    if hidden is not None:
        store_tile(hidden, tile, value * up)
