"""Launches csrc/cuda/rows/activation.cuh."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda import rows
from fastformer.backends.cuda.launch import ceil_div, launch, multiprocessors, pointer
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.problems import ACTIVATIONS, ActivationProblem

_OP = "feed_forward"
_WARPS = 4


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("projected", "bias", "hidden", "grad", "bias_sums")),
        ("rows", c_int64),
        ("dropout", rows.RowDropout),
        ("width", c_int),
        ("row_step", c_int),
    )


def run(
    problem: ActivationProblem,
    hidden: Tensor | None,
    grad: Tensor | None = None,
    grad_bias: Tensor | None = None,
) -> None:
    """The backward pass if there is a `grad`, and else the forward pass."""
    p, dtype, device = problem, problem.projected.dtype, problem.projected.device
    count, width = rows.checked_shape(p.projected)
    tensors = (p.projected, p.bias, hidden, grad)
    run_length = rows.run_length(dtype, width, *tensors)
    variant = _variant(dtype, p.activation, run_length, grad is not None)

    # One wave of warps, so that all finish together.
    spans = ceil_div(width, rows.SPAN_WIDTH)
    resident = _WARPS * variant.min_blocks * multiprocessors(device)
    row_step = max(1, min(ceil_div(count, rows.FEWEST_ROWS_IN_TURN), resident // spans))
    partial = None
    if grad_bias is not None:
        partial = grad_bias.new_empty((1, row_step, width), dtype=torch.float32)
    dropout = rows.row_dropout(p.seed, p.dropout_p)
    params = _Params(*map(pointer, tensors), pointer(partial), count, dropout, width, row_step)
    launch(variant, device, (ceil_div(spans * row_step, _WARPS),), params)
    if partial is not None and grad_bias is not None:
        rows.sum_columns(_OP, partial, [grad_bias])


def usual_variants(dtype: torch.dtype) -> list[Variant]:
    return [rows.column_sums_variant(_OP, dtype, dtype)] + [
        _variant(dtype, activation, 16 // dtype.itemsize, is_backward)
        for activation in ACTIVATIONS
        for is_backward in (False, True)
    ]


@functools.cache
def _variant(dtype: torch.dtype, activation: str, run: int, is_backward: bool) -> Variant:
    function = activation.title().replace("_", "")
    arguments = f"{ELEMENT_TYPES[dtype]}, {function}, {run}, {str(is_backward).lower()}"
    direction = "backward" if is_backward else "forward"
    return Variant(
        name=f"{activation}_{direction}_{rows.TAGS[dtype]}_run{run}",
        source="rows/activation.cuh",
        instantiation=f"activation<{arguments}>",
        params=_Params,
        op=_OP,
        dtype=dtype,
        head_size=None,
        threads=_WARPS * rows.WARP_SIZE,
        min_blocks=4 if run == 1 else 6 if is_backward else 8,
    )
