"""Runs csrc/cpu/rows/adam.cpp."""

from typing import Any

from torch import Tensor

from fastformer.backends.reference import adam as contract


class Plan(contract.Plan):
    backend: Any

    def forward(
        self,
        table: contract.Table,
        scale: Tensor | None,
        overflowed: Tensor | None,
        max_norm: float,
        sums: Tensor | None,
        outcome: Tensor,
    ) -> None:
        dtype = self.request.dtype
        self.backend.kernels.adam(*table, scale, overflowed, max_norm, dtype, sums, outcome)
