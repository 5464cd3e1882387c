"""Launches triton_kernels/adam.py."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastformer.backends.reference import adam as contract
from fastformer.backends.triton.launch import Launch
from fastformer.triton_kernels.adam import adam_judge, adam_mend, adam_squares, adam_update

_COPY_TYPES = {torch.float32: None, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Plan(contract.Plan):
    def __init__(self, backend: Any, request: contract.Request) -> None:
        super().__init__(backend, request)
        self._card = backend.card(request.device)

    def forward(
        self,
        table: contract.Table,
        scale: Tensor | None,
        overflowed: Tensor | None,
        max_norm: float,
        sums: Tensor | None,
        outcome: Tensor,
    ) -> None:
        (places, options, chunks), launch = table, self._card.launch
        tensors, count = len(places), 0 if sums is None else len(sums)
        if sums is not None:
            launch(Launch(adam_squares, chunks, (places, tensors, scale, sums), (contract.CHUNK,)))
        judged = places, tensors, scale, overflowed, float(max_norm), sums, count, outcome
        launch(Launch(adam_judge, 1, judged, ()))
        constants = contract.CHUNK, _COPY_TYPES[self.request.dtype]
        launch(Launch(adam_update, chunks, (places, options, tensors, outcome), constants))

    def mend(self, table: contract.Table) -> None:
        arguments = table.places, len(table.places)
        constants = contract.CHUNK, _COPY_TYPES[self.request.dtype]
        self._card.launch(Launch(adam_mend, table.chunks, arguments, constants))


def usual_request(device: torch.device, dtype: torch.dtype) -> contract.Request:
    return contract.Request(device, dtype)


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    table = contract.Table(empty(torch.int64, 1, 8), empty(torch.float32, 1, 8), 1)
    floats = empty(torch.float32, 3)
    scale = floats if plan.request.dtype == torch.float16 else None
    plan.forward(table, scale, None, 1.0, floats, floats)
