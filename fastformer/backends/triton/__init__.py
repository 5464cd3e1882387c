"""The back end for Ampere and later cards. Triton itself is imported on first use."""

import functools
import importlib
import re
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import first_use, torch_cuda
from fastformer.backends.interface import Backend, Request
from fastformer.backends.problems import (
    ActivationProblem,
    AttentionProblem,
    CrossEntropyProblem,
    LayerNormProblem,
)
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


def _card(tensor: Tensor) -> Any:
    return _module("launch").card_of(tensor.device)


class TritonBackend(Backend):
    def refusal(self, request: Request) -> str | None:
        device = request.device
        if device.type not in ("cuda", "cpu"):
            return f"its kernels do not run on {device.type} devices"
        if device.type == "cuda":
            refusal = _card_refusal(device) or _triton_refusal()
            return refusal or first_use.refusal("triton", self, request)
        if refusal := _triton_refusal():
            return refusal
        if not _module("launch").INTERPRETED:
            return (
                "it takes CPU tensors only if TRITON_INTERPRET=1 is set before Triton is imported"
            )
        return None

    def deferral(self, request: Request) -> str | None:
        if request.device.type != "cuda" or _card_refusal(request.device):
            return None
        if torch_cuda.has_flash_kernel(request, OLDEST_ARCHITECTURE):
            return "torch's flash and cuDNN kernels are made for plain half-precision attention"
        exact = request.dtype == torch.float32 and not torch_cuda.allows_tf32()
        fused = torch_cuda.has_tensor_core_kernel(request, OLDEST_ARCHITECTURE)
        if not (exact and fused and torch_cuda.is_plain(request)):
            return None
        return "without TF32, only torch's kernel runs fp32 attention on tensor cores"

    def attention_forward(self, problem: AttentionProblem, *results: Any, **named: Any) -> None:
        _module("attention").forward(_card(problem.query), problem, *results, **named)

    def attention_backward(self, problem: AttentionProblem, *tensors: Any, **named: Any) -> None:
        _module("attention").backward(_card(problem.query), problem, *tensors, **named)

    def layer_norm_forward(self, problem: LayerNormProblem, *results: Any, **named: Any) -> None:
        _module("rowwise").layer_norm_forward(_card(problem.x), problem, *results, **named)

    def layer_norm_backward(self, problem: LayerNormProblem, *tensors: Any, **named: Any) -> None:
        _module("rowwise").layer_norm_backward(_card(problem.x), problem, *tensors, **named)

    def activation_forward(self, problem: ActivationProblem, hidden: Tensor) -> None:
        _module("rowwise").activation_forward(_card(hidden), problem, hidden)

    def activation_backward(self, problem: ActivationProblem, *tensors: Any, **named: Any) -> None:
        _module("rowwise").activation_backward(_card(problem.projected), problem, *tensors, **named)

    def cross_entropy(
        self, problem: CrossEntropyProblem, losses: Tensor, row_scale: Tensor | None
    ) -> None:
        _module("rowwise").cross_entropy(_card(losses), problem, losses, row_scale)


BACKEND = TritonBackend()


def compile_usual_variants(architecture: int) -> list[dict[str, Any]]:
    """Compile into Triton's cache, with no GPU, and describe each kernel. 80 stands for sm_80.

    There are none for a card, or with a Triton, that this back end would refuse.
    """
    if _architecture_refusal(architecture) or _triton_refusal():
        return []
    return _module("ahead_of_time").compile_usual_variants(architecture)
