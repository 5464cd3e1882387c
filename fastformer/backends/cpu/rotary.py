"""Runs csrc/cpu/rows/rotary.cpp."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan
from fastformer.backends.reference.rotary import Request


class Plan(NativePlan):
    def __init__(self, backend: CpuBackend, request: Request) -> None:
        super().__init__(backend, request, "RotaryPlan", request.interleaved)
