"""Launches csrc/cuda/rows/adam.cuh."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda import rows
from fastformer.backends.cuda.launch import Kernel, pointer
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.interface import Backend
from fastformer.backends.reference import adam as contract

_POINTERS = ("places", "options", "scale", "overflowed", "sums", "outcome")


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in _POINTERS),
        ("tensors", c_int),
        ("sum_count", c_int),
        ("max_norm", c_float),
    )


class Plan(contract.Plan):
    def __init__(self, backend: Backend, request: contract.Request) -> None:
        super().__init__(backend, request)
        variants = _variant("squares"), _variant("judge"), _variant("update", request.dtype)
        self._squares, self._judge, self._update = (Kernel(v, request.device) for v in variants)

    def forward(
        self,
        table: contract.Table,
        scale: Tensor | None,
        overflowed: Tensor | None,
        max_norm: float,
        sums: Tensor | None,
        outcome: Tensor,
    ) -> None:
        addresses = map(pointer, (table.places, table.options, scale, overflowed, sums, outcome))
        params = _Params(*addresses, len(table.places), 0 if sums is None else len(sums), max_norm)
        if sums is not None:
            self._squares.launch(params, table.chunks)
        self._judge.launch(params, 1)
        self._update.launch(params, table.chunks)

    def mend(self, table: contract.Table) -> None:
        self._mend.launch(_Params(table.places.data_ptr(), tensors=len(table.places)), table.chunks)

    @functools.cached_property
    def _mend(self) -> Kernel:
        return Kernel(_variant("mend", self.request.dtype), self.request.device)


def usual_variants(architecture: int) -> Iterator[Variant]:
    yield from map(_variant, ("squares", "judge"))
    for dtype in rows.usual_dtypes(architecture):
        yield _variant("update", dtype)
        if dtype != torch.float32:
            yield _variant("mend", dtype)


@functools.cache
def _variant(stage: str, copies: torch.dtype | None = None) -> Variant:
    return Variant(
        name=f"adam_{stage}" + (f"_{rows.TAGS[copies]}" if copies else ""),
        source="rows/adam.cuh",
        instantiation=f"adam_{stage}" + (f"<{ELEMENT_TYPES[copies]}>" if copies else ""),
        params=_Params,
        op=contract.OP,
        dtype=copies or torch.float32,
        head_size=None,
        threads=256,
        shared_bytes=rows.REDUCTION_BYTES,
        min_blocks=4,
    )
