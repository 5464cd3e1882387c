"""Launches the gated kernels of triton_kernels/activation.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import gated_feed_forward as contract
from fastformer.backends.triton import rows
from fastformer.backends.triton.arguments import count_tiles, row_views, threshold_and_scale
from fastformer.backends.triton.launch import Launch
from fastformer.triton_kernels import activation as kernels
from fastformer.triton_kernels.dropout import Dropout

_WIDEST_TILE = 256


class Plan(contract.Plan):
    def __init__(self, backend: Any, request: contract.Request) -> None:
        super().__init__(backend, request)
        self._card = backend.card(request.device)
        self._tiling, warps = rows.tiling(request.width, _WIDEST_TILE)
        self._choices = (self._tiling, request.activation), warps
        self._threshold, self._keep_scale = threshold_and_scale(request.dropout_p)

    def forward(self, projected: Tensor, seed: Tensor | None, hidden: Tensor) -> None:
        self._launch(kernels.gated_activation_forward, projected, seed, hidden)

    def backward(
        self,
        projected: Tensor,
        seed: Tensor | None,
        grad_hidden: Tensor,
        grad_projected: Tensor,
        hidden: Tensor | None,
    ) -> None:
        kernel = kernels.gated_activation_backward
        self._launch(kernel, projected, seed, hidden, grad_hidden, grad_projected)

    def _launch(
        self, kernel: Any, projected: Tensor, seed: Tensor | None, *matrices: Tensor | None
    ) -> None:
        tiling = self._tiling
        count = projected.numel() // (2 * tiling.width)
        source, *others = row_views(tiling.width, 8, projected, *matrices)
        dropout = None if seed is None else Dropout(seed, self._threshold)
        arguments = kernels.Inputs(source, dropout, self._keep_scale, count), *others
        programs = count_tiles(count, tiling.rows) * tiling.chunks
        self._card.launch(Launch(kernel, programs, arguments, *self._choices))


def usual_request(device: torch.device, dtype: torch.dtype) -> contract.Request:
    return contract.Request(device, dtype, 8192, "silu", 0.0)  # Llama 3.2 1B


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    dtype, width = plan.request.dtype, plan.request.width
    projected, hidden = empty(dtype, 64, 2 * width), empty(dtype, 64, width)
    plan.forward(projected, None, hidden)
    plan.backward(projected, None, hidden, projected, hidden)
