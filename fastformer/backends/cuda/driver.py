"""Loads and launches kernels on a card, through NVIDIA's bindings of the driver API."""

import ctypes
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from fastformer.backends.cuda import cards, nvrtc
from fastformer.backends.cuda.variant import Variant

# Torch's default stream. Its handle of 0 would mean another one in the bindings' per-thread mode.
_LEGACY_STREAM = 1

_loading = threading.Lock()
_functions: dict[tuple[Variant, int], Any] = {}


@functools.cache
def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        major = (torch.version.cuda or "12").split(".")[0]
        advice = f"pip install 'cuda-bindings=={major}.*'"
        raise RuntimeError(f"NVIDIA's bindings cannot be imported ({error}): {advice}") from error


def launcher(
    variant: Variant, architecture: int, ordinal: int
) -> Callable[[int, int, int, int], None]:
    cuda = bindings()
    function = _functions.get((variant, ordinal)) or _load(variant, architecture, ordinal)
    context, block = int(_primary_context(ordinal)), (variant.threads, 1, 1, variant.shared_bytes)

    def launch(params: int, x: int, y: int, z: int) -> None:
        """Takes the address of the parameters, and a grid that has been checked."""
        status, current = cuda.cuCtxGetCurrent()
        if int(status) or int(current) != context:
            return _in_context(ordinal, lambda: launch(params, x, y, z))
        # What torch's own generated code calls: `torch.cuda.current_stream` takes far longer.
        stream = cuda.CUstream(torch._C._cuda_getCurrentRawStream(ordinal) or _LEGACY_STREAM)
        # The driver copies the parameters before the call returns, also into a captured graph.
        arguments = ctypes.c_void_p(params)
        table = ctypes.addressof(arguments)
        (status,) = cuda.cuLaunchKernel(function, x, y, z, *block, stream, table, 0)
        if int(status):
            raise _failure(cuda.cuLaunchKernel, status, variant.name)

    return launch


def _load(variant: Variant, architecture: int, ordinal: int) -> Any:
    """A module belongs to one context, so each card loads its own, and keeps it for good."""
    cuda, cubin = bindings(), nvrtc.build(variant, architecture).cubin

    def load_function() -> Any:
        module = _call(cuda.cuModuleLoadData, cubin, subject=variant.name)
        function = _call(cuda.cuModuleGetFunction, module, variant.name.encode())
        if variant.shared_bytes > cards.DEFAULT_SHARED_BYTES:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cuda.cuFuncSetAttribute, function, limit, variant.shared_bytes)
        return function

    with _loading:
        if (variant, ordinal) not in _functions:
            _functions[variant, ordinal] = _in_context(
                ordinal, lambda: _outside_capture(load_function)
            )
        return _functions[variant, ordinal]


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """The context that torch, like every user of the runtime API, works in."""
    cuda = bindings()
    _call(cuda.cuInit, 0)
    return _call(cuda.cuDevicePrimaryCtxRetain, _call(cuda.cuDeviceGet, ordinal))


def _in_context(ordinal: int, action: Callable[[], Any]) -> Any:
    """The thread may be on another card, or on none yet. It is left as it was found."""
    cuda, context = bindings(), _primary_context(ordinal)
    if int(_call(cuda.cuCtxGetCurrent)) == int(context):
        return action()
    _call(cuda.cuCtxPushCurrent, context)
    try:
        return action()
    finally:
        _call(cuda.cuCtxPopCurrent)


def _outside_capture(action: Callable[[], Any]) -> Any:
    """A graph capture forbids calls that a replay would miss. A module needs no replay."""
    cuda = bindings()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _call(cuda.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        return action()
    finally:
        _call(cuda.cuThreadExchangeStreamCaptureMode, previous)


def _call(function: Any, *arguments: Any, subject: str = "") -> Any:
    """Every binding returns its status, and then its result if it has one."""
    answer = function(*arguments)
    if int(answer[0]):
        raise _failure(function, answer[0], subject)
    return answer[-1]


def _failure(function: Any, status: Any, subject: str) -> Exception:
    kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    return kind(f"{function.__name__}({subject}) failed with {status.name}")
