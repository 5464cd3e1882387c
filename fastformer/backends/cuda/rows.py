"""What the kernels that work row by row have in common: see csrc/cuda/rows/span.cuh."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_float, c_int, c_uint, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda.launch import ceil_div, launch, pointer
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.problems import drop_threshold, keep_scale

WARP_SIZE = 32
SPAN_WIDTH = 256
REDUCTION_BYTES = 2 * WARP_SIZE * 8
MAX_WIDTH = 2**31 - 2**16  # columns are 32-bit, and a loop's counter steps past the last
# Fewer rows would not repay a block's setup and the partial column sums that it leaves.
FEWEST_ROWS_IN_TURN = 4
TAGS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_SUM_WARPS = 16


class RowDropout(ctypes.Structure):
    _fields_ = (("seed", c_void_p), ("last_dropped", c_uint), ("keep_scale", c_float))


class _ColumnSumsParams(ctypes.Structure):
    _fields_ = (("partial", c_void_p), ("out", c_void_p * 2), ("rows", c_int), ("width", c_int))


def row_dropout(seed: Tensor | None, dropout_p: float) -> RowDropout:
    threshold = drop_threshold(dropout_p)
    drawn = pointer(seed) if threshold else None
    return RowDropout(drawn, (threshold << 16) - 1, keep_scale(dropout_p))


def checked_shape(matrix: Tensor) -> tuple[int, int]:
    rows, width = matrix.shape
    if width > MAX_WIDTH:
        raise ValueError(f"rows of {width} elements are above the CUDA kernels' {MAX_WIDTH}")
    return rows, width


def run_length(dtype: torch.dtype, width: int, *tensors: Tensor | None) -> int:
    """The neighbouring elements that a lane moves at once: 16 bytes of `dtype` if all allow it."""
    run, addresses = 16 // dtype.itemsize, 0
    for tensor in tensors:
        if tensor is not None:
            addresses |= tensor.data_ptr()
    return 1 if width % run or addresses % 16 else run


def sum_columns(op: str, partial: Tensor, outs: Sequence[Tensor]) -> None:
    """Fill one or two results from fp32 `partial` [results, rows, width]."""
    _, rows, width = partial.shape
    first, last = outs[0], outs[-1]
    params = _ColumnSumsParams(pointer(partial), (pointer(first), pointer(last)), rows, width)
    variant = column_sums_variant(op, first.dtype, last.dtype)
    launch(variant, partial.device, (ceil_div(width, WARP_SIZE), len(outs)), params)


@functools.cache
def column_sums_variant(op: str, first: torch.dtype, second: torch.dtype) -> Variant:
    return Variant(
        name="_".join((op, "column_sums", *dict.fromkeys((TAGS[first], TAGS[second])))),
        source="rows/column_sums.cuh",
        instantiation=f"column_sums<{ELEMENT_TYPES[first]}, {ELEMENT_TYPES[second]}, {_SUM_WARPS}>",
        params=_ColumnSumsParams,
        op=op,
        dtype=first,
        head_size=None,
        threads=_SUM_WARPS * WARP_SIZE,
        shared_bytes=_SUM_WARPS * WARP_SIZE * 4,
    )
