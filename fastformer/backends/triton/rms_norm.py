"""Launches triton_kernels/layer_norm.py, without centring."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference.rms_norm import Request
from fastformer.backends.triton import layer_norm


class Plan(layer_norm.Plan):
    def __init__(self, backend: Any, request: Request) -> None:
        super().__init__(backend, request, centred=False, weight_offset=request.offset)


def usual_request(device: torch.device, dtype: torch.dtype) -> Request:
    return Request(device, dtype, 2048, 0.0, 1e-6, in_block=True)  # Llama 3.2 1B


def rehearse(plan: Plan, empty: Callable[..., Tensor]) -> None:
    dtype, width = plan.request.dtype, plan.request.width
    x, weight, stats = empty(dtype, 64, width), empty(dtype, width), empty(torch.float32, 64, 2)
    plan.forward(x, x, weight, None, None, x, x, stats, None)
    plan.backward(x, None, weight, None, stats, True, x, x, x, None, weight, None, None)
