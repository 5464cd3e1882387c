"""Launches csrc/cuda/rows/activation.cuh."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.cuda import matmul, rows
from fastformer.backends.cuda.backend import CudaBackend
from fastformer.backends.cuda.launch import Kernel, ceil_div
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.dropout import drop_threshold
from fastformer.backends.reference import feed_forward as contract

_WARPS = 4


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("projected", "hidden", "grad", "bias_sums")),
        ("rows", c_int64),
        ("dropout", rows.RowDropout),
        ("width", c_int),
        ("row_step", c_int),
    )


class Plan(contract.Plan):
    backend: CudaBackend

    def __init__(self, backend: CudaBackend, request: contract.Request) -> None:
        super().__init__(backend, request)
        device, dtype, width, activation, dropout_p = request
        rows.check_width(width)

        def variant(_: Any, __: Any, grad: torch.dtype | None, aligned: bool) -> Variant:
            run = rows.run_length(dtype, width, aligned)
            return variant_of(dtype, activation, run, grad is not None)

        self._kernels = rows.Kernels(device, variant)
        self._sums = rows.ColumnSums(contract.OP, device, width)
        self._params = _Params(dropout=rows.row_dropout(dropout_p), width=width)
        self._draws = drop_threshold(dropout_p) > 0
        self._width = width

    def expand(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projected: Tensor,
        seed: Tensor | None,
        hidden: Tensor,
    ) -> None:
        if self.request.dropout_p or not self.backend.takes_product(x, weight, projected):
            return super().expand(x, weight, bias, projected, seed, hidden)
        activation = matmul.Activation(self.request.activation, hidden)
        matmul.multiply(x, weight, projected, bias, activation=activation)

    def forward(self, projected: Tensor, seed: Tensor | None, hidden: Tensor) -> None:
        self.backward(projected, seed, None, hidden, None)

    def backward(
        self,
        projected: Tensor,
        seed: Tensor | None,
        grad: Tensor | None,
        hidden: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Without a `grad`, this is the forward pass."""
        params = _Params.from_buffer_copy(self._params)
        kernel, addresses = self._kernels.find(projected, hidden, grad)
        params.projected, params.hidden, params.grad = addresses
        if seed is not None and self._draws:
            params.dropout.seed = seed.data_ptr()
        params.rows = count = projected.numel() // self._width
        step, blocks = share_rows(kernel, count, self._width)
        params.row_step = step
        if grad_bias is not None:
            partial = projected.new_empty(step * self._width, dtype=torch.float32)
            params.bias_sums = partial.data_ptr()
        kernel.launch(params, blocks)
        if grad_bias is not None:
            self._sums.run(partial, step, (grad_bias,))


def share_rows(kernel: Kernel, count: int, width: int) -> tuple[int, int]:
    """The row step and the blocks for one wave of warps, so that all finish together."""
    spans = ceil_div(width, rows.SPAN_WIDTH)
    most = _WARPS * kernel.resident_blocks // spans
    step = max(1, min(ceil_div(count, rows.FEWEST_ROWS_IN_TURN), most))
    return step, ceil_div(spans * step, _WARPS)


def usual_variants(architecture: int) -> Iterator[Variant]:
    for dtype in rows.usual_dtypes(architecture):
        yield rows.column_sums_variant(contract.OP, dtype)
        for activation in ("relu", "gelu", "gelu_tanh", "silu"):
            for is_backward in (False, True):
                yield variant_of(dtype, activation, 16 // dtype.itemsize, is_backward)


@functools.cache
def variant_of(dtype: torch.dtype, activation: str, run: int, is_backward: bool) -> Variant:
    function = activation.title().replace("_", "")
    arguments = f"{ELEMENT_TYPES[dtype]}, {function}, {run}, {str(is_backward).lower()}"
    direction = "backward" if is_backward else "forward"
    return Variant(
        name=f"{activation}_{direction}_{rows.TAGS[dtype]}_run{run}",
        source="rows/activation.cuh",
        instantiation=f"activation<{arguments}>",
        params=_Params,
        op=contract.OP,
        dtype=dtype,
        head_size=None,
        threads=_WARPS * rows.WARP_SIZE,
        min_blocks=4 if run == 1 else 6 if is_backward else 8,
    )
