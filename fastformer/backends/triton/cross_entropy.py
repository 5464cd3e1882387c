"""Launches triton_kernels/cross_entropy.py."""

from typing import Any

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
