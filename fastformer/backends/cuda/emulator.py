"""Runs the kernel source on the CPU: the host compiler builds it, and threads become fibers."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch

from fastformer.backends.cuda import cache, cards, source
from fastformer.backends.cuda.variant import Variant

THREAD_ORDER = "FASTFORMER_CUDA_THREAD_ORDER"
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-fno-exceptions")
_KERNEL_FLAGS = ("-fvisibility=hidden", "-Wno-unknown-pragmas", "-fsanitize=alignment")
_SANITIZER_FLAGS = (
    "-fsanitize=address",
    "-DFF_SANITIZED",
    "-g1",
    "--param=asan-instrumentation-with-call-threshold=0",  # inline checks compile slowly
)
# Not the sanitizers' libraries, which some systems package apart from the compiler.
_LINK_FLAGS = (
    ("-undefined", "dynamic_lookup")
    if sys.platform == "darwin"
    else ("-nodefaultlibs", "-lm", "-lc", "-lgcc")
)

# There is one emulated card, and it runs one grid at a time.
_busy = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release
    )


def launcher(variant: Variant, architecture: int) -> Callable[[int, int, int, int], None]:
    cards.check_block(variant, architecture)
    with _busy:
        run_grid, entry = _run_grid(), _kernel(variant)
    threads, shared_bytes = variant.threads, variant.shared_bytes

    def launch(params: int, x: int, y: int, z: int) -> None:
        """Takes the address of the parameters, and a grid that has been checked."""
        with _busy:
            fault = run_grid(entry, params, architecture, x, y, z, threads, shared_bytes)
        if fault and THREAD_ORDER in fault.decode():  # which the scheduler reads at each launch
            raise ValueError(f"{fault.decode()}, not {os.environ[THREAD_ORDER]!r}")
        if fault:
            raise RuntimeError(
                f"{variant.name} on the emulated sm_{architecture}: {fault.decode()}"
            )

    return launch


@functools.cache
def host_compiler() -> tuple[str, ...]:
    command = shlex.split(os.environ.get("CXX", ""))
    for candidate in [command] if command else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(candidate[0]):
            return tuple(candidate)
    missing = f"CXX names {command[0]}, which is missing" if command else "install g++ or set CXX"
    raise RuntimeError(f"the CUDA emulator needs a C++ compiler: {missing}")


def is_sanitized() -> bool:
    """Whether AddressSanitizer was preloaded. Only then does torch's memory have guard zones."""
    return hasattr(ctypes.CDLL(None), "__asan_init")


@functools.cache
def _run_grid() -> Any:
    text = source.amalgamate(
        '#include "../emulator/scheduler.cpp"\n#include "../emulator/warp.cpp"'
    )
    # Global, because every kernel calls back into it.
    function = _load("emulator", text, ("-O3",), ctypes.RTLD_GLOBAL).ff_run_grid
    function.argtypes = [c_void_p, c_void_p, *[c_uint] * 6]
    function.restype = c_char_p
    return function


@functools.cache
def _kernel(variant: Variant) -> c_void_p:
    # Only tile products repay the time that optimising takes.
    flags = half2_flags() if variant.op == "matmul" else ("-O1" if variant.head_size else "-Og",)
    flags += _KERNEL_FLAGS
    # Not by the variant's name: those that differ only in their launch share a build.
    name = Path(variant.source).stem
    library = _load(name, source.for_emulator(variant), flags, ctypes.RTLD_LOCAL)
    return ctypes.cast(library.ff_entry, c_void_p)


def half2_flags() -> tuple[str, ...]:
    return ("-O2", "-mf16c") if _has_avx2() else ("-O2",)


def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@functools.cache
def _toolchain() -> tuple[str, tuple[str, ...]]:
    """What identifies the compiler, and the command that it is run with."""
    command = (*host_compiler(), *_FLAGS)
    if _has_avx2():
        command += ("-mavx2", "-mfma")
    if is_sanitized():
        command += _SANITIZER_FLAGS
    version = subprocess.run([*host_compiler(), "--version"], capture_output=True, check=False)
    return f"{version.stdout!r} {platform.machine()} {platform.libc_ver()}", command


def _load(name: str, text: str, flags: tuple[str, ...], mode: int) -> ctypes.CDLL:
    identity, command = _toolchain()
    command += flags
    entry = cache.fetch(
        f"{name}.so", (identity, *command, text), lambda: _compile(name, text, command)
    )
    if entry.path:
        return ctypes.CDLL(str(entry.path), mode)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.so")
        path.write_bytes(entry.content)
        return ctypes.CDLL(str(path), mode)


def _compile(name: str, text: str, command: tuple[str, ...]) -> bytes:
    # A preloaded sanitizer would slow the compiler down and report its leaks.
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        result = subprocess.run(
            [*command, "-x", "c++", "-", *_LINK_FLAGS, "-o", str(output)],
            input=text.encode(),
            capture_output=True,
            cwd=source.CSRC,  # where the compiler finds the lines that it quotes
            env=environment,
            check=False,
        )
        if result.returncode:
            log = result.stderr.decode(errors="replace")
            raise RuntimeError(f"compiling {name} for the emulator failed:\n{log}")
        return output.read_bytes()
