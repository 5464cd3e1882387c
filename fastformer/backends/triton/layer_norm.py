"""Launches triton_kernels/layer_norm.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import layer_norm as contract
from fastformer.backends.triton import rows
from fastformer.backends.triton.arguments import (
    VECTOR_BYTES,
    count_tiles,
    row_views,
    threshold_and_scale,
)
from fastformer.backends.triton.launch import Launch
from fastformer.triton_kernels import layer_norm as kernels
from fastformer.triton_kernels.dropout import Dropout

_WIDEST_TILE = 8192  # what the registers of one block hold in the backward pass


class Plan(contract.Plan):
    """One vector length serves all the dtypes in a call, that of the widest. Otherwise threads
    would trade elements through shared memory.
    """

    def __init__(
        self, backend: Any, request: Any, centred: bool = True, weight_offset: float = 0.0
    ) -> None:
        super().__init__(backend, request)
        self._centred, self._offset = centred, float(weight_offset) or None
        self._card, self._width = backend.card(request.device), request.width
        self._tiling, self._warps = rows.tiling(request.width, _WIDEST_TILE)
        self._most_parts = rows.most_parts(self._card, self._tiling, self._warps)
        self._sums = rows.ColumnSums(self._card, request.width)
        self._threshold, self._keep_scale = threshold_and_scale(request.dropout_p)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        out: Tensor | None,
        total: Tensor | None,
        stats: Tensor | None,
        copy: Tensor | None,
    ) -> None:
        count, tiling = x.numel() // self._width, self._tiling
        widest = max(x.itemsize, 0 if residual is None else residual.itemsize)
        tensors = x, residual, weight, bias, out, total, copy
        views = row_views(self._width, VECTOR_BYTES // widest, *tensors)
        dropout = None if seed is None else Dropout(seed, self._threshold)
        inputs = kernels.Inputs(*views[:3], dropout, self._keep_scale, count, stats, self._offset)
        kernel, programs = kernels.layer_norm_forward, count_tiles(count, tiling.rows)
        arguments: tuple[Any, ...] = (inputs, views[3], self.request.eps, *views[4:])
        constants: tuple[Any, ...] = (tiling, self._centred)
        if stats is None:
            kernel, programs = kernels.dropout_and_add, programs * tiling.chunks
            arguments, constants = (inputs, views[5]), (tiling,)
        self._card.launch(Launch(kernel, programs, arguments, constants, self._warps))

    def backward(
        self,
        x: Tensor | None,
        residual: Tensor | None,
        weight: Tensor | None,
        seed: Tensor | None,
        stats: Tensor | None,
        summed: bool,
        grad_out: Tensor | None,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        grad_residual: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        grad_x_sums: Tensor | None,
    ) -> None:
        incoming = grad_out if grad_total is None else grad_total
        assert incoming is not None
        count, tiling = incoming.numel() // self._width, self._tiling
        tensors = x, residual, weight, grad_out, grad_total, grad_x, grad_residual
        views = row_views(self._width, VECTOR_BYTES // incoming.itemsize, *tensors)
        dropout = None if seed is None else Dropout(seed, self._threshold)
        inputs = kernels.Inputs(*views[:3], dropout, self._keep_scale, count, stats, self._offset)
        shared = inputs, views[3]
        bands, constants = count_tiles(count, tiling.rows), (tiling, summed)
        row_sums = None
        if stats is not None and tiling.chunks > 1:
            row_sums, kernel = stats.new_empty(stats.shape), kernels.layer_norm_backward_row_sums
            self._card.launch(Launch(kernel, bands, (*shared, row_sums), constants, self._warps))

        parts, vectors = min(bands, self._most_parts), (grad_weight, grad_bias, grad_x_sums)
        partial = self._sums.partial(parts, *vectors)
        arguments = (*shared, views[4], row_sums, *views[5:], *partial, parts)
        kernel, programs = kernels.layer_norm_backward, parts * tiling.chunks
        self._card.launch(
            Launch(kernel, programs, arguments, (*constants, self._centred), self._warps)
        )
        self._sums.finish(parts, partial, *vectors)


def usual_request(device: torch.device, dtype: torch.dtype) -> contract.Request:
    return contract.Request(device, dtype, 768, 0.1, 1e-5, in_block=True)  # BERT-base


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    """As under autocast, where the residual stream and the parameters stay in fp32."""
    dtype, width = plan.request.dtype, plan.request.width
    x, stream = empty(dtype, 64, width), empty(torch.float32, 64, width)
    weight, stats, seed = (
        empty(torch.float32, width),
        empty(torch.float32, 64, 2),
        empty(torch.int64, 1),
    )
    plan.forward(x, stream, weight, weight, seed, stream, None, stats, x)
    plan.backward(x, stream, weight, seed, stats, False, stream, None, x, stream, *[weight] * 3)
