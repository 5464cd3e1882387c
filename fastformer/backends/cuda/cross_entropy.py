"""Launches csrc/cuda/rows/cross_entropy.cuh."""

import ctypes
import functools
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda import rows
from fastformer.backends.cuda.launch import Kernel, pointer
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.interface import Backend
from fastformer.backends.reference import cross_entropy as contract

_FEW_CLASSES = 4096
_FEW_THREADS, _MANY_THREADS = 64, 512


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("logits", "target", "class_weight", "row_scale", "losses")),
        ("ignore_index", c_int64),
        ("classes", c_int),
        ("confidence", c_float),
        ("share", c_float),
    )


class Plan(contract.Plan):
    def __init__(self, backend: Backend, request: contract.Request) -> None:
        super().__init__(backend, request)
        device, dtype, classes, ignore_index, smoothing = request
        rows.check_width(classes)
        threads = _FEW_THREADS if classes <= _FEW_CLASSES else _MANY_THREADS
        self._kernel = Kernel(_variant(dtype, threads), device)
        self._constants = ignore_index, classes, 1 - smoothing, smoothing / classes

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        class_weight: Tensor | None,
        row_scale: Tensor | None,
        losses: Tensor,
    ) -> None:
        addresses = map(pointer, (logits, target, class_weight, row_scale, losses))
        self._kernel.launch(_Params(*addresses, *self._constants), losses.numel())


def usual_variants(architecture: int) -> list[Variant]:
    return [_variant(dtype, _MANY_THREADS) for dtype in rows.usual_dtypes(architecture)]


@functools.cache
def _variant(dtype: torch.dtype, threads: int) -> Variant:
    return Variant(
        name=f"cross_entropy_{rows.TAGS[dtype]}_threads{threads}",
        source="rows/cross_entropy.cuh",
        instantiation=f"cross_entropy<{ELEMENT_TYPES[dtype]}>",
        params=_Params,
        op=contract.OP,
        dtype=dtype,
        head_size=None,
        threads=threads,
        shared_bytes=rows.REDUCTION_BYTES,
        min_blocks=1024 // threads,
    )
