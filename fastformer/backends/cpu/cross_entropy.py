"""Runs csrc/cpu/rows/cross_entropy.cpp."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan
from fastformer.backends.reference.cross_entropy import Request


class Plan(NativePlan):
    def __init__(self, backend: CpuBackend, request: Request) -> None:
        constants = request.classes, request.ignore_index, request.label_smoothing
        super().__init__(backend, request, "CrossEntropyPlan", *constants)
