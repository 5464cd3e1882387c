"""The back end for Ampere and later cards. Triton itself is imported on first use."""

import functools
import importlib
import re
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import torch

from fastformer.backends import first_use, torch_cuda
from fastformer.backends.interface import Backend, Kind
from fastformer.backends.triton.tiles import OLDEST_ARCHITECTURE

_OLDEST_TRITON = (3, 6)


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


@functools.cache
def _triton_refusal() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install it with `pip install triton`"
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old; it takes 3.6 or later"
    return None


def _architecture_refusal(architecture: int) -> str | None:
    if architecture < OLDEST_ARCHITECTURE:
        return f"its kernels need sm_{OLDEST_ARCHITECTURE} or later, not sm_{architecture}"
    return None


@functools.cache
def _card_refusal(device: torch.device) -> str | None:
    if torch.version.hip:
        return "its kernels are for NVIDIA cards, and this is a ROCm build of torch"
    major, minor = torch.cuda.get_device_capability(device)
    return _architecture_refusal(10 * major + minor)


class TritonBackend(Backend):
    name = "triton"

    def refusal(self, kind: Kind) -> str | None:
        device = kind.device
        if device.type not in ("cuda", "cpu"):
            return f"its kernels do not run on {device.type} devices"
        if device.type == "cuda":
            refusal = _card_refusal(device) or _triton_refusal()
            return refusal or first_use.refusal("triton", self, kind)
        if refusal := _triton_refusal():
            return refusal
        if not _module("launch").INTERPRETED:
            return (
                "it takes CPU tensors only if TRITON_INTERPRET=1 is set before Triton is imported"
            )
        return None

    def deferral(self, kind: Kind) -> str | None:
        if kind.device.type != "cuda" or _card_refusal(kind.device):
            return None
        if torch_cuda.has_flash_kernel(kind, OLDEST_ARCHITECTURE):
            return "torch's flash and cuDNN kernels are made for plain half-precision attention"
        exact = kind.dtype == torch.float32 and not torch_cuda.allows_tf32()
        fused = torch_cuda.has_tensor_core_kernel(kind, OLDEST_ARCHITECTURE)
        if not (exact and fused and torch_cuda.is_plain(kind)):
            return None
        return "without TF32, only torch's kernel runs fp32 attention on tensor cores"

    def settings(self, device: torch.device) -> Hashable:
        return torch_cuda.allows_tf32()

    def card(self, device: torch.device) -> Any:
        return _module("launch").card_of(device)


BACKEND = TritonBackend()


def compile_usual_variants(architecture: int) -> list[dict[str, Any]]:
    """Compile into Triton's cache, with no GPU, and describe each kernel. 80 stands for sm_80.

    There are none for a card, or with a Triton, that this back end would refuse.
    """
    if _architecture_refusal(architecture) or _triton_refusal():
        return []
    return _module("ahead_of_time").compile_usual_variants(architecture)
