"""Launches triton_kernels/cross_entropy.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import cross_entropy as contract
from fastformer.backends.triton.arguments import VECTOR_BYTES
from fastformer.backends.triton.launch import Launch
from fastformer.triton_kernels.cross_entropy import cross_entropy
from fastformer.triton_kernels.view import View

_BLOCK, _WARPS = 4096, 8


class Plan(contract.Plan):
    def __init__(self, backend: Any, request: contract.Request) -> None:
        super().__init__(backend, request)
        self._card = backend.card(request.device)
        self._options = request.classes, request.ignore_index, request.label_smoothing or None

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        class_weight: Tensor | None,
        row_scale: Tensor | None,
        losses: Tensor,
    ) -> None:
        aligned = logits.data_ptr() % VECTOR_BYTES == 0
        view = View(logits, (), VECTOR_BYTES // logits.itemsize if aligned else 1)
        arguments = (view, target, class_weight, row_scale, losses, *self._options)
        self._card.launch(Launch(cross_entropy, losses.numel(), arguments, (_BLOCK,), _WARPS))


def usual_request(device: torch.device, dtype: torch.dtype) -> contract.Request:
    return contract.Request(device, dtype, 30522, -100, 0.0)  # BERT


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    logits, per_row = empty(plan.request.dtype, 64, plan.request.classes), empty(torch.float32, 64)
    plan.forward(logits, empty(torch.int64, 64), None, per_row, per_row)
