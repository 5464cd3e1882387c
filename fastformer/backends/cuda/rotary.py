"""Launches csrc/cuda/rows/rotary.cuh."""

import ctypes
import functools
import math
from collections.abc import Iterator
from ctypes import c_float, c_int, c_int64, c_uint64, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda import rows
from fastformer.backends.cuda.launch import Kernel, ceil_div
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.interface import Backend
from fastformer.backends.reference import rotary as contract

_THREADS = 128


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * 3))


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, _Heads) for name in ("x", "cos", "sin", "out")),
        ("sizes", c_uint64 * 3),
        ("pairs", c_int),
        ("runs", c_int),
        ("sign", c_float),
    )


class Plan(contract.Plan):
    def __init__(self, backend: Backend, request: contract.Request) -> None:
        super().__init__(backend, request)
        rows.check_width(request.size)
        self._bound: dict[tuple[torch.dtype, torch.dtype, int], Kernel] = {}

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
        device, dtype, size, pairs, interleaved = self.request
        heads, bits, divisor = [], 0, math.gcd(size, pairs)
        for tensor in (x, cos, sin, out):
            address, strides = tensor.data_ptr(), contract.leading_strides(tensor)
            heads.append((address, tuple(strides)))
            bits, divisor = bits | address, math.gcd(divisor, *strides)
        run = rows.run_length(dtype, divisor, bits % 16 == 0)
        key = cos.dtype, sin.dtype, run
        if key not in self._bound:
            self._bound[key] = Kernel(_variant(dtype, *key, interleaved), device)
        a, b, c, _ = x.shape
        runs = (pairs if heads[0] == heads[3] else size - pairs) // run
        params = _Params(*heads, (a, b, c), pairs, runs, -1.0 if inverse else 1.0)
        self._bound[key].launch(params, ceil_div(a * b * c * runs, _THREADS))


def usual_variants(architecture: int) -> Iterator[Variant]:
    for dtype in rows.usual_dtypes(architecture):
        for angles in dict.fromkeys((dtype, torch.float32)):
            yield _variant(dtype, angles, angles, 16 // dtype.itemsize, False)


@functools.cache
def _variant(
    dtype: torch.dtype, cos: torch.dtype, sin: torch.dtype, run: int, interleaved: bool
) -> Variant:
    types = ", ".join(ELEMENT_TYPES[each] for each in (dtype, cos, sin))
    tags = "_".join(dict.fromkeys(rows.TAGS[each] for each in (dtype, cos, sin)))
    return Variant(
        name=f"rotary{'_interleaved' * interleaved}_{tags}_run{run}",
        source="rows/rotary.cuh",
        instantiation=f"rotary<{types}, {run}, {str(interleaved).lower()}>",
        params=_Params,
        op=contract.OP,
        dtype=dtype,
        head_size=None,
        threads=_THREADS,
        min_blocks=8,
    )
