"""Builds the interpreter, and runs a kernel's PTX on CPU tensors."""

import ctypes
import functools
import subprocess
import tempfile
import weakref
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch

from fastformer.backends.cuda import cache, emulator

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-O2"]
# Integers wrap and floats are rounded as written, and loops over lanes may be vectorised.
FLAGS += ["-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
    FLAGS += ["-march=x86-64-v3", "-mtune=skylake"]


class Fault(RuntimeError):
    """What a card would refuse or leave undefined, or PTX that the interpreter does not know."""


@functools.cache
def library():
    command = [*emulator.host_compiler(), *FLAGS]
    sources = [path.read_text() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])]

    def build():
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "ptx.so")
            subprocess.run([*command, HERE / "interpreter.cpp", "-o", output], check=True)
            return output.read_bytes()

    # PyDLL keeps the interpreter lock, so launches take turns.
    loaded = ctypes.PyDLL(str(cache.fetch("ptx.so", [*command, *sources], build).path))
    loaded.ptx_load.restype = loaded.ptx_launch.restype = c_char_p
    return loaded


class Kernel:
    def __init__(self, name, ptx):
        self.name, self._program = name, c_void_p()
        fault = library().ptx_load(ptx.encode(), byref(self._program))
        weakref.finalize(self, library().ptx_free, self._program)
        self._check(fault)

    def launch(self, parameters, grid, threads, shared_bytes, storages):
        """`parameters` are bytes. Of global memory, the kernel may touch only `storages`."""
        shape = (c_uint32 * 5)(*grid, threads, shared_bytes)
        ends = [each.data_ptr() + size for each in storages for size in (0, each.nbytes())]
        allocations = (c_uint64 * len(ends))(*ends), len(ends) // 2
        arguments = self._program, shape, parameters, len(parameters), *allocations
        self._check(library().ptx_launch(*arguments))

    def _check(self, fault):
        if fault:
            raise Fault(f"{self.name}: {fault.decode()}")
