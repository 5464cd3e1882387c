"""Launches triton_kernels/layer_norm.py, without centring."""

from typing import Any

from fastformer.backends.reference.rms_norm import Request
from fastformer.backends.triton import layer_norm


class Plan(layer_norm.Plan):
    def __init__(self, backend: Any, request: Request) -> None:
        super().__init__(backend, request, centred=False, weight_offset=request.offset)
