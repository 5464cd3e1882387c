"""The CUDA kernels behind the back-end interface."""

import functools
import importlib
import os
from collections.abc import Hashable

import torch
from torch import Tensor

from fastformer.backends import first_use, reference
from fastformer.backends.cuda import (
    attention,
    cards,
    driver,
    emulator,
    launch,
    matmul,
    matmul_choice,
    nvrtc,
)
from fastformer.backends.cuda.variant import Variant
from fastformer.backends.interface import Backend, Kind


class CudaBackend(Backend):
    name = "cuda"

    def refusal(self, kind: Kind) -> str | None:
        device = kind.device
        if device.type == "cpu" and launch.emulated_architecture():
            return _missing_tool(None)
        if reason := _unsupported(device):
            return reason
        if reason := _missing_tool(launch.architecture(device)):
            first_use.warn_of_fallback("cuda", reason)
            return reason
        return first_use.refusal("cuda", self, kind)

    def deferral(self, kind: Kind) -> str | None:
        if _unsupported(kind.device):
            return None
        return attention.deferral(kind, launch.architecture(kind.device))

    def settings(self, device: torch.device) -> Hashable:
        return os.environ.get(launch.EMULATE), torch._C._get_deterministic_algorithms()

    def has_own_product(self, device: torch.device, dtype: torch.dtype) -> bool:
        if dtype != torch.float16:
            return False
        if device.type == "cpu":
            return launch.emulated_architecture() == matmul.ARCHITECTURE
        is_the_card = (
            not _unsupported(device) and launch.architecture(device) == matmul.ARCHITECTURE
        )
        return is_the_card and not _missing_tool(matmul.ARCHITECTURE)

    def takes_product(self, a: Tensor, b: Tensor, out: Tensor, full_range: bool = False) -> bool:
        """Whether `matmul` gives this one to the `half2` kernel."""
        return self.has_own_product(a.device, a.dtype) and matmul_choice.is_taken(
            self, a, b, out, full_range
        )

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        accumulate: bool = False,
        full_range: bool = False,
    ) -> None:
        if self.takes_product(a, b, out, full_range):
            matmul.multiply(a, b, out, bias, accumulate)
        else:
            super().matmul(a, b, out, bias, accumulate, full_range)


def usual_variants(architecture: int) -> list[Variant]:
    """What common models need. Any other variant is compiled when a call first asks for it."""
    files = *map(reference.file_of, reference.ops()), matmul.OP
    modules = (importlib.import_module(f"{__package__}.{name}") for name in files)
    return [variant for module in modules for variant in module.usual_variants(architecture)]


def _unsupported(device: torch.device) -> str | None:
    if device.type != "cuda":
        advice = f"; {launch.EMULATE}=sm_60 runs them on the CPU" if device.type == "cpu" else ""
        return f"its kernels need tensors on an NVIDIA card, not on {device}{advice}"
    if torch.version.hip:
        return "its kernels need an NVIDIA card, and this torch is a ROCm build"
    architecture = launch.architecture(device)
    if architecture < cards.OLDEST_ARCHITECTURE:
        return f"its kernels need sm_{cards.OLDEST_ARCHITECTURE} or later, not sm_{architecture}"
    return None


@functools.cache
def _missing_tool(architecture: int | None) -> str | None:
    """For a card of this architecture, or for the emulator."""
    try:
        if architecture is None:
            emulator.host_compiler()
        else:
            nvrtc.compiler(architecture)
            driver.bindings()
    except RuntimeError as error:
        return str(error)
    return None
