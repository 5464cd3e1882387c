"""Launches the kernels of probes.cuh."""

import ctypes
import re
from pathlib import Path

import torch

from fastformer.backends.cuda.launch import Kernel, pointer
from fastformer.backends.cuda.variant import Variant

CPU = torch.device("cpu")


class ProbeParams(ctypes.Structure):
    _fields_ = (("in", ctypes.c_void_p), ("out", ctypes.c_void_p), ("argument", ctypes.c_int))


def probe(instantiation, threads=32, shared_bytes=512, params=ProbeParams):
    name = "probe_" + re.sub(r"\W+", "_", instantiation)
    source = str(Path(__file__).with_suffix(".cuh"))
    return Variant(
        name, source, instantiation, params, "probe", torch.float32, None, threads, shared_bytes
    )


def launch(variant, device, grid, params):
    Kernel(variant, device).launch(params, *grid)


def run(variant, input=None, out=None, argument=0, grid=(1,), device=CPU):
    """Returns `out` as the kernel left it. The tensors are moved to the device and back."""
    input, out = (None if t is None else t.to(device) for t in (input, out))
    launch(variant, device, grid, ProbeParams(pointer(input), pointer(out), argument))
    return None if out is None else out.cpu()
