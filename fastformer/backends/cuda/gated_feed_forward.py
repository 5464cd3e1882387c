"""Launches the gated kernel of csrc/cuda/rows/activation.cuh."""

import ctypes
import dataclasses
import functools
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.cuda import feed_forward, rows
from fastformer.backends.cuda.variant import Variant
from fastformer.backends.dropout import drop_threshold
from fastformer.backends.interface import Backend
from fastformer.backends.reference import gated_feed_forward as contract


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("projected", "hidden", "grad_hidden", "grad_projected")),
        ("rows", c_int64),
        ("dropout", rows.RowDropout),
        ("width", c_int),
        ("row_step", c_int),
    )


class Plan(contract.Plan):
    def __init__(self, backend: Backend, request: contract.Request) -> None:
        super().__init__(backend, request)
        device, dtype, width, activation, dropout_p = request
        rows.check_width(width)

        def variant(*facts: Any) -> Variant:
            *_, grad, aligned = facts
            run = rows.run_length(dtype, width, aligned)
            return _variant(dtype, activation, run, grad is not None)

        self._kernels = rows.Kernels(device, variant)
        self._params = _Params(dropout=rows.row_dropout(dropout_p), width=width)
        self._width, self._draws = width, drop_threshold(dropout_p) > 0

    def forward(self, projected: Tensor, seed: Tensor | None, hidden: Tensor) -> None:
        self.backward(projected, seed, None, None, hidden)

    def backward(
        self,
        projected: Tensor,
        seed: Tensor | None,
        grad_hidden: Tensor | None,
        grad_projected: Tensor | None,
        hidden: Tensor | None,
    ) -> None:
        """Without gradients, this is the forward pass."""
        p = _Params.from_buffer_copy(self._params)
        kernel, addresses = self._kernels.find(projected, hidden, grad_hidden, grad_projected)
        p.projected, p.hidden, p.grad_hidden, p.grad_projected = addresses
        if seed is not None and self._draws:
            p.dropout.seed = seed.data_ptr()
        p.rows = count = projected.numel() // (2 * self._width)
        p.row_step, blocks = feed_forward.share_rows(kernel, count, self._width)
        kernel.launch(p, blocks)


def usual_variants(architecture: int) -> Iterator[Variant]:
    for dtype in rows.usual_dtypes(architecture):
        for is_backward in (False, True):
            yield _variant(dtype, "silu", 16 // dtype.itemsize, is_backward)


@functools.cache
def _variant(dtype: torch.dtype, activation: str, run: int, is_backward: bool) -> Variant:
    ungated = feed_forward.variant_of(dtype, activation, run, is_backward)
    return dataclasses.replace(
        ungated,
        name=f"gated_{ungated.name}",
        instantiation=f"gated_{ungated.instantiation}",
        params=_Params,
        op=contract.OP,
        min_blocks=4 if run == 1 or is_backward else 6,  # more rows are in flight
    )
