"""Runs csrc/cpu/rows/activation.cpp."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan, rate
from fastformer.backends.reference.gated_feed_forward import Request


class Plan(NativePlan):
    def __init__(self, backend: CpuBackend, request: Request) -> None:
        constants = request.width, request.activation, rate(request.dropout_p)
        super().__init__(backend, request, "GatePlan", *constants)
