"""Launches csrc/cuda/rows/layer_norm.cuh, without centring."""

from collections.abc import Iterator

import torch

from fastformer.backends.cuda import layer_norm, rows
from fastformer.backends.cuda.variant import Variant
from fastformer.backends.interface import Backend
from fastformer.backends.reference.rms_norm import Request


class Plan(layer_norm.Plan):
    def __init__(self, backend: Backend, request: Request) -> None:
        super().__init__(backend, request, request.offset)


def usual_variants(architecture: int) -> Iterator[Variant]:
    """Each width has its own, and models with this norm agree on none: one stands for all."""
    for dtype in rows.usual_dtypes(architecture):
        request = Request(torch.device("meta"), dtype, 2048, 0.0, 1e-6, True)
        yield layer_norm.select(False, request, dtype, dtype, dtype, None, dtype, dtype, None, True)
        yield layer_norm.select(True, request, dtype, None, dtype, dtype, dtype, dtype, dtype, True)
