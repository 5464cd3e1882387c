"""Compiles a variant for one architecture, with no GPU and no toolkit.

NVRTC is called through ctypes, because the choice of library matters: CUDA 13 knows nothing below
sm_75, and NVIDIA's bindings load whichever they find first.
"""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastformer.backends.cuda import cache, cards, source
from fastformer.backends.cuda.variant import Variant

LIBRARY = "FASTFORMER_NVRTC"
_MAJORS = (13, 12)
# Generic lambdas count as host code unless told otherwise. The log of ptxas gives the resources.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")
_WINDOWS = sys.platform == "win32"


class Binary(NamedTuple):
    cubin: bytes
    ptx: bytes  # from which the cubin was assembled
    registers: int
    spill_bytes: int  # stored and loaded
    stack_bytes: int  # spills, and arrays that could not be kept in registers
    shared_bytes: int  # static plus dynamic


class Compiler:
    def __init__(self, path: str) -> None:
        # NVRTC opens its builtins by name, which fails outside the loader's search path.
        if (folder := Path(path).parent).is_absolute():
            for builtins in folder.glob("*nvrtc-builtins*"):
                if ".alt" not in builtins.name:
                    with suppress(OSError):
                        ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.version = f"{major.value}.{minor.value}"
        self.architectures = tuple(architectures)
        # A hit in NVRTC's own cache would leave the log without the resources.
        self.options = _OPTIONS + ("--no-cache",) * ((major.value, minor.value) >= (12, 9))

    def compile(self, name: str, text: str, options: tuple[str, ...]) -> tuple[bytes, ...]:
        """The log and the PTX, which hold no zero byte, and the cubin."""
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram", byref(program), text.encode(), name.encode(), 0, None, None
        )
        try:
            arguments = (c_char_p * len(options))(*(option.encode() for option in options))
            status = self._library.nvrtcCompileProgram(program, len(options), arguments)
            log = self._output("ProgramLog", program).rstrip(b"\0")
            self._check(status, f"compiling {name}", log)
            return log, self._output("PTX", program).rstrip(b"\0"), self._output("CUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _output(self, kind: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: Any) -> None:
        self._check(getattr(self._library, function)(*arguments), function)

    def _check(self, status: int, action: str, log: bytes = b"") -> None:
        if status:
            message = self._library.nvrtcGetErrorString(status) + b"\n" + log
            raise RuntimeError(f"{action} failed: {message.decode(errors='replace').strip()}")


def _candidates() -> Iterator[str]:
    """torch's own major version first: the driver is known to load what that one compiles."""
    if chosen := os.environ.get(LIBRARY):
        yield chosen
        return
    own = [int(torch.version.cuda.split(".")[0])] if torch.version.cuda else []
    for major in dict.fromkeys([*own, *_MAJORS]):
        name = f"nvrtc64_{major}0_0.dll" if _WINDOWS else f"libnvrtc.so.{major}"
        packages = [Path(entry, "nvidia") for entry in sys.path]
        folders = [Path(torch.__file__).parent]
        folders += [package / part for package in packages for part in ("cuda_nvrtc", f"cu{major}")]
        folders += [Path(sys.prefix), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
        for folder in folders:
            paths = (folder / part / name for part in ("lib", "lib64", "bin"))
            yield from (str(path.absolute()) for path in paths if os.path.isfile(path))
        yield name


@functools.cache
def compiler(architecture: int) -> Compiler:
    """The first NVRTC that knows the architecture."""
    findings = []
    for path in _candidates():
        try:
            found = Compiler(path)
        except (OSError, AttributeError) as error:
            if os.path.dirname(path):
                findings.append(str(error))
            continue
        if architecture in found.architectures:
            return found
        findings.append(f"NVRTC {found.version} does not know it")
    package = "nvidia-cuda-nvrtc-cu12" if architecture < 100 else "nvidia-cuda-nvrtc"
    detail = "; ".join(dict.fromkeys(findings)) or "none is installed"
    raise RuntimeError(f"no NVRTC compiles for sm_{architecture} ({detail}): pip install {package}")


def build(variant: Variant, architecture: int) -> Binary:
    """From the cache, if it is there."""
    cards.check_block(variant, architecture)
    nvrtc, text = compiler(architecture), source.for_card(variant)
    options = (f"--gpu-architecture=sm_{architecture}", *nvrtc.options)

    def compile_entry() -> bytes:
        return b"\0".join(nvrtc.compile(variant.name, text, options))

    name = f"{variant.name}-sm_{architecture}.kernel"
    entry = cache.fetch(name, (nvrtc.version, *options, text), compile_entry)
    log, ptx, cubin = entry.content.split(b"\0", 2)

    def total(pattern: bytes) -> int:
        return sum(map(int, re.findall(pattern, log)))

    return Binary(
        cubin,
        ptx,
        registers=total(rb"Used (\d+) registers"),
        spill_bytes=total(rb"(\d+) bytes spill"),
        stack_bytes=total(rb"(\d+) bytes stack frame"),
        shared_bytes=total(rb"(\d+) bytes smem") + variant.shared_bytes,
    )


@functools.cache
def without_spills(variant: Any, architecture: int) -> Any:
    """The variant, or the first leaner one that keeps to its registers, or else the leanest."""
    while variant.leaner and build(variant, architecture).stack_bytes:
        variant = variant.leaner
    return variant
