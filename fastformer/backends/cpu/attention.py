"""Runs csrc/cpu/attention."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan, rate
from fastformer.backends.reference.attention import Request


class Plan(NativePlan):
    def __init__(self, backend: CpuBackend, request: Request) -> None:
        constants = *request.options[:-1], rate(request.options.dropout_p)
        super().__init__(backend, request, "AttentionPlan", *constants)
