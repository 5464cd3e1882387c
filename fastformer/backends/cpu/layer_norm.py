"""Runs csrc/cpu/rows/layer_norm.cpp."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan, rate
from fastformer.backends.reference.layer_norm import Request


class Plan(NativePlan):
    def __init__(self, backend: CpuBackend, request: Request) -> None:
        constants = request.width, rate(request.dropout_p), True, request.eps, 0.0
        super().__init__(backend, request, "LayerNormPlan", *constants)
