"""Launches triton_kernels/activation.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import feed_forward as contract
from fastformer.backends.triton import rows
from fastformer.backends.triton.arguments import count_tiles, row_views, threshold_and_scale
from fastformer.backends.triton.launch import Launch
from fastformer.triton_kernels.activation import Inputs, activation_backward, activation_forward
from fastformer.triton_kernels.dropout import Dropout

_WIDEST_TILE = 256


class Plan(contract.Plan):
    def __init__(self, backend: Any, request: contract.Request) -> None:
        super().__init__(backend, request)
        self._card, self._width = backend.card(request.device), request.width
        self._tiling, warps = rows.tiling(request.width, _WIDEST_TILE)
        self._choices = (self._tiling, request.activation), warps
        self._most_parts = rows.most_parts(self._card, self._tiling, warps)
        self._sums = rows.ColumnSums(self._card, request.width)
        self._threshold, self._keep_scale = threshold_and_scale(request.dropout_p)

    def forward(self, projected: Tensor, seed: Tensor | None, hidden: Tensor) -> None:
        bands, arguments = self._describe(projected, seed, hidden)
        programs = bands * self._tiling.chunks
        self._card.launch(Launch(activation_forward, programs, arguments, *self._choices))

    def backward(
        self,
        projected: Tensor,
        seed: Tensor | None,
        grad: Tensor,
        hidden: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        bands, arguments = self._describe(projected, seed, grad, hidden)
        parts = min(bands, self._most_parts)
        partial = self._sums.partial(parts, grad_bias)
        programs, arguments = parts * self._tiling.chunks, (*arguments, *partial, parts)
        self._card.launch(Launch(activation_backward, programs, arguments, *self._choices))
        self._sums.finish(parts, partial, grad_bias)

    def _describe(
        self, projected: Tensor, seed: Tensor | None, *results: Tensor | None
    ) -> tuple[int, tuple[Any, ...]]:
        """The number of bands of rows, and the kernel's first arguments."""
        count = projected.numel() // self._width
        source, *targets = row_views(self._width, 8, projected, *results)
        dropout = None if seed is None else Dropout(seed, self._threshold)
        inputs = Inputs(source, dropout, self._keep_scale, count)
        return count_tiles(count, self._tiling.rows), (inputs, *targets)


def usual_request(device: torch.device, dtype: torch.dtype) -> contract.Request:
    return contract.Request(device, dtype, 3072, "gelu", 0.0)  # BERT-base


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    dtype, width = plan.request.dtype, plan.request.width
    wide = empty(dtype, 64, width)
    plan.forward(wide, None, wide)
    plan.backward(wide, None, wide, wide, empty(torch.float32, width))
