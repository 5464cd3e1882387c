"""Runs csrc/cpu/rows/layer_norm.cpp, without centring."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan, rate
from fastformer.backends.reference.rms_norm import Request


class Plan(NativePlan):
    def __init__(self, backend: CpuBackend, request: Request) -> None:
        constants = request.width, rate(request.dropout_p), False, request.eps, request.offset
        super().__init__(backend, request, "LayerNormPlan", *constants)
