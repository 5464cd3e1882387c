"""Runs csrc/cpu/attention."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan, rate
from fastformer.backends.reference import attention as contract


class Plan(NativePlan):
    empty_stats = contract.Plan.empty_stats

    def __init__(self, backend: CpuBackend, request: contract.Request) -> None:
        constants = *request.options[:-1], rate(request.options.dropout_p)
        super().__init__(backend, request, "AttentionPlan", *constants)
