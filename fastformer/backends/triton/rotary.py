"""Launches triton_kernels/rotary.py."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import rotary as contract
from fastformer.backends.triton import rows
from fastformer.backends.triton.arguments import VECTOR_BYTES, count_tiles
from fastformer.backends.triton.launch import Launch
from fastformer.triton_kernels.rotary import rotary
from fastformer.triton_kernels.view import View

_WIDEST_TILE = 128


class Plan(contract.Plan):
    def __init__(self, backend: Any, request: contract.Request) -> None:
        super().__init__(backend, request)
        self._card = backend.card(request.device)
        self._tiling, self._warps = rows.tiling(request.pairs, _WIDEST_TILE)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
        _, _, size, pairs, interleaved = self.request
        described = [(t, tuple(contract.leading_strides(t))) for t in (x, cos, sin, out)]
        alignment = pairs  # one for all, so that threads need not trade elements
        for tensor, strides in described:
            start, most = tensor.data_ptr() // tensor.itemsize, VECTOR_BYTES // tensor.itemsize
            alignment = math.gcd(alignment, start, most, *strides)
        views = [View(tensor, strides, alignment) for tensor, strides in described]
        a, b, c, _ = x.shape
        count, tiling = a * b * c, self._tiling
        copied = 0 if x is out else size - 2 * pairs
        arguments = (*views, count, b, c, -1.0 if inverse else 1.0)
        programs = count_tiles(count, tiling.rows) * tiling.chunks
        constants = tiling, copied, interleaved
        self._card.launch(Launch(rotary, programs, arguments, constants, self._warps))


def usual_request(device: torch.device, dtype: torch.dtype) -> contract.Request:
    return contract.Request(device, dtype, 64, 32, False)  # Llama 3.2 1B


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    _, dtype, size, pairs, _ = plan.request
    x, angles = empty(dtype, 1, 64, 32, size), empty(dtype, 1, 64, 1, pairs)
    plan.forward(x, angles, angles, x, False)
