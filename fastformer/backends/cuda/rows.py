"""What the kernels that work row by row have in common: see csrc/cuda/rows/span.cuh."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_uint, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import recording
from fastformer.backends.cuda.launch import Kernel, ceil_div
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.dropout import drop_threshold, keep_scale
from fastformer.backends.interface import KERNEL_DTYPES

WARP_SIZE = 32
SPAN_WIDTH = 256
REDUCTION_BYTES = 2 * WARP_SIZE * 8
MAX_WIDTH = 2**31 - 2**16  # columns are 32-bit, and a loop's counter steps past the last
# Fewer rows would not repay a block's setup and the partial column sums that it leaves.
FEWEST_ROWS_IN_TURN = 4
TAGS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_SUM_WARPS, _MOST_SUMS = 16, 12


class RowDropout(ctypes.Structure):
    _fields_ = (("seed", c_void_p), ("last_dropped", c_uint), ("keep_scale", c_float))


class _ColumnSumsParams(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p * _MOST_SUMS) for name in ("partial", "out")),
        *((name, c_int * _MOST_SUMS) for name in ("rows", "width")),
    )


def usual_dtypes(architecture: int) -> list[torch.dtype]:
    """cuBLAS has no fast bf16 before sm_80."""
    return [dtype for dtype in KERNEL_DTYPES if dtype != torch.bfloat16 or architecture >= 80]


def row_dropout(dropout_p: float) -> RowDropout:
    """All but the seed, which a call writes only if the threshold is above 0."""
    return RowDropout(None, (drop_threshold(dropout_p) << 16) - 1, keep_scale(dropout_p))


def check_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"rows of {width} elements are above the CUDA kernels' {MAX_WIDTH}")


def run_length(dtype: torch.dtype, width: int, aligned: bool) -> int:
    """The neighbouring elements that a lane moves at once: 16 bytes of `dtype` if all allow it."""
    run = 16 // dtype.itemsize
    return run if aligned and width % run == 0 else 1


class Kernels:
    """The variants of one pass, which differ by their tensors' dtypes and alignment."""

    def __init__(self, device: torch.device, variant: Callable[..., Variant]) -> None:
        """`variant` takes each tensor's dtype or None, and whether all are aligned."""
        self._device, self._variant = device, variant
        self._bound: dict[tuple[Any, ...], Kernel] = {}

    def find(self, *tensors: Tensor | None) -> tuple[Kernel, list[int | None]]:
        """The kernel for these tensors, and their addresses."""
        addresses: list[int | None] = []
        dtypes: list[torch.dtype | None] = []
        bits = 0
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                dtypes.append(None)
            else:
                address = tensor.data_ptr()
                bits |= address
                addresses.append(address)
                dtypes.append(tensor.dtype)
        key = (*dtypes, bits % 16 == 0)
        if key not in self._bound:
            self._bound[key] = Kernel(self._variant(*key), self._device)
        return self._bound[key], addresses


class ColumnSums:
    """Adds up what a backward kernel's blocks left. A recorded pass does so once, at its end."""

    def __init__(self, op: str, device: torch.device, width: int) -> None:
        self._op, self._device, self._width = op, device, width
        self._bound: dict[torch.dtype, Kernel] = {}

    def run(self, partial: Tensor, rows: int, results: Sequence[Tensor]) -> None:
        """Fills the results from fp32 `partial` [results, rows, width]."""
        record, plane = recording.current.record, 4 * rows * self._width
        postponed = {} if record is None else record.postponed
        for index, result in enumerate(results):
            _, jobs = postponed.setdefault((ColumnSums, result.dtype), (self._launch, []))
            jobs.append((partial.data_ptr() + index * plane, result, rows, self._width))
        for launch, jobs in postponed.values() if record is None else ():
            launch(jobs)

    def _launch(self, jobs: list[Any]) -> None:
        dtype = jobs[0][1].dtype
        if dtype not in self._bound:
            self._bound[dtype] = Kernel(column_sums_variant(self._op, dtype), self._device)
        for first in range(0, len(jobs), _MOST_SUMS):
            partials, results, rows, widths = zip(*jobs[first : first + _MOST_SUMS], strict=True)
            addresses = tuple([result.data_ptr() for result in results])
            params = _ColumnSumsParams(partials, addresses, rows, widths)
            self._bound[dtype].launch(params, ceil_div(max(widths), WARP_SIZE), len(results))


@functools.cache
def column_sums_variant(op: str, dtype: torch.dtype) -> Variant:
    return Variant(
        name=f"{op}_column_sums_{TAGS[dtype]}",
        source="rows/column_sums.cuh",
        instantiation=f"column_sums<{ELEMENT_TYPES[dtype]}, {_SUM_WARPS}>",
        params=_ColumnSumsParams,
        op=op,
        dtype=dtype,
        head_size=None,
        threads=_SUM_WARPS * WARP_SIZE,
        shared_bytes=_SUM_WARPS * WARP_SIZE * 4,
    )
