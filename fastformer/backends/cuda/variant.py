"""One instantiation of a kernel template, and the facts that a launch of it needs."""

import ctypes
from dataclasses import dataclass

import torch

ELEMENT_TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}


@dataclass(frozen=True)
class Variant:
    """A kernel is a function `FF_DEVICE void f(const Params&)` in namespace `ff`.

    The `__global__` entry point around it is generated, and with it a static assertion for each
    field of `params`: the ctypes and C++ structs must agree in names, offsets and sizes.
    """

    name: str  # the entry point's C identifier, as profilers and `fastformer compile` show it
    source: str  # relative to csrc/cuda, as "rows/activation.cuh"
    instantiation: str  # as "activation_forward<Half, Gelu, true>"
    params: type[ctypes.Structure]
    op: str  # as in a Kind
    dtype: torch.dtype
    head_size: int | None  # None outside attention
    threads: int  # blocks are one-dimensional and made of whole warps
    shared_bytes: int = 0  # all shared memory is dynamic: see `shared_memory` in block.cuh
    min_blocks: int = 1  # resident on an SM, which bounds the registers of a thread
    definitions: str = ""  # C++ put between the source and the entry point, such as a config struct
    leaner: "Variant | None" = None  # takes its place if the user's compiler makes this one spill
