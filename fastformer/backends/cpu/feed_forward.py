"""Runs csrc/cpu/rows/activation.cpp."""

from fastformer.backends.cpu.backend import CpuBackend, NativePlan, rate
from fastformer.backends.reference import feed_forward as contract


class Plan(NativePlan, contract.Plan):  # type: ignore[misc]  # its passes are the extension's
    def __init__(self, backend: CpuBackend, request: contract.Request) -> None:
        constants = request.width, request.activation, rate(request.dropout_p)
        super().__init__(backend, request, "ActivationPlan", *constants)
