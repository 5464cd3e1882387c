"""A GPU's launch path on a machine without one: all our Python runs, and kernels do nothing.

Results are meaningless, and the back ends' caches come to hold the idle kernels. So each path gets
a process of its own, where nothing is ever put back. The CPU's kernels get one too: they do run,
behind a wrapper that lets them be counted.
"""

import ctypes
import importlib
import inspect
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import fastformer as ff
from fastformer.backends import choice
from fastformer.backends.interface import Backend
from fastformer.bench.workload import Outcome
from fastformer.step import card, proof
from fastformer.step.batches import Batch

PATHS = ("cuda", "triton")
_forever = ExitStack()


def idle_kernel(*arguments: object) -> None:
    """Every launch ends here, where a profiler can count it."""


def _visibly(method: Callable[..., object]) -> Callable[..., object]:
    """A profiler does not see the extension's methods, but does see this wrapper."""
    return lambda *arguments, **options: method(*arguments, **options)


IDLE_KERNEL, CPU_KERNEL = idle_kernel.__code__, _visibly(print).__code__


def run(backend: str, function: Callable[[], Outcome]) -> Outcome:
    """Calls `function`, which must pickle, in the process of "cpu" or of one of PATHS."""
    threads = 1 if backend in PATHS else torch.get_num_threads()
    return _process(backend, threads).submit(function).result()


@lru_cache(maxsize=1)
def _process(backend: str, threads: int) -> ProcessPoolExecutor:
    """It ends when another is asked for."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _install, (backend, threads))


def _install(backend: str, threads: int) -> None:
    os.dup2(2, 1)  # stdout is for the report alone
    torch.set_num_threads(threads)
    if backend in PATHS:
        torch.set_flush_denormal(True)  # results that were never filled are full of them
        _make_torch_act_as_on_a_card()
        _idle_graphs()
    {"cuda": _idle_cuda, "triton": _idle_triton, "cpu": _counted_cpu}[backend]()
    _forever.enter_context(ff.use_backend(backend))


def _replace(owner: object, **attributes: object) -> None:
    """Raises if the owner has no such attribute, so that a stand-in cannot go unused."""
    for name, value in attributes.items():
        _forever.enter_context(mock.patch.object(owner, name, value))


def _make_torch_act_as_on_a_card() -> None:
    """There, attention and dropout are one op each, and nobody looks inside tensors for free."""
    fused_attention: Callable[..., Tensor] = F.scaled_dot_product_attention

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,  # left out: the CPU's fused kernel has none
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        return fused_attention(query, key, value, attn_mask, is_causal=is_causal, **options)

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, *_: bool) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    def matmul(
        backend: Backend, a: Tensor, b: Tensor, out: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        """cuBLAS writes, or adds to, an fp32 result of half operands in one launch."""
        if out.dtype == a.dtype:
            return any_matmul(backend, a, b, out, *args, **kwargs)
        return any_matmul(backend, a, b, out.view(a.dtype)[:, : out.shape[1]])

    any_matmul = Backend.matmul
    _replace(Backend, matmul=matmul)
    _replace(F, scaled_dot_product_attention=attention, dropout=dropout)
    _replace(Tensor, is_cpu=Tensor.is_cuda)  # always False
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


class _IdleCard:
    """Its graphs launch nothing, and their results, like all here, are not looked at."""

    runs_python = False
    aside, host_generators = nullcontext, tuple

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], object], Any]:
        return lambda: self.runs_python and function(), function()

    def borrow(self, tensor: Tensor) -> Tensor:
        return tensor


def _idle_graphs() -> None:
    _replace(card, card_for=lambda device: _IdleCard())
    _replace(proof, compare=lambda *_: None, check_finite=lambda result: None)


@contextmanager
def replaying_as_python(batch: Batch | None) -> Iterator[None]:
    """So that a replay's launches can be counted, and not the host's look at the next `batch`."""
    with (
        mock.patch.object(_IdleCard, "runs_python", True),
        mock.patch.object(Batch, "of", return_value=batch),
    ):
        yield


def _counted_cpu() -> None:
    for _, owner in inspect.getmembers(importlib.import_module("fastformer._cpu"), inspect.isclass):
        methods = inspect.getmembers(owner, inspect.isroutine)
        _replace(owner, **{name: _visibly(method) for name, method in methods if name[0] != "_"})


def _idle_cuda() -> None:
    """The emulator of a P100, unless another card is named, with libraries that are never built."""
    from fastformer.backends.cuda import emulator

    os.environ.setdefault("FASTFORMER_CUDA_EMULATE", "sm_60")
    entry = ctypes.CFUNCTYPE(ctypes.c_void_p)(idle_kernel)
    library = SimpleNamespace(ff_run_grid=entry, ff_entry=entry)
    _replace(emulator, _load=lambda *_: library, host_compiler=tuple)


def _idle_triton() -> None:
    """An A100, with kernels that are never compiled. Triton's own launcher is left out."""
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    from fastformer.backends.triton import launch

    class IdleKernel(triton.compiler.CompiledKernel):
        name, metadata = "idle", SimpleNamespace(shared=0)
        module = function = packed_metadata = src = None
        run = staticmethod(idle_kernel)

        def __init__(self, *compiler_arguments: object, **options: object) -> None: ...

        def _init_handles(self) -> None: ...

    _replace(triton, compile=IdleKernel)
    _replace(launch, registers_and_spills=lambda binary: (0, 0))
    _replace(choice.kernels("triton"), refusal=lambda kind: None)  # of CPU tensors

    # The card's index is that of a CPU tensor's device: None.
    a100 = SimpleNamespace(major=8, minor=0, multi_processor_count=108)
    _replace(
        torch.cuda,
        get_device_properties=lambda index: a100,
        set_device=lambda index: None,
    )
    # A CPU build has neither. Like the real ones, they are not Python functions.
    vars(torch._C).update(_cuda_getCurrentRawStream={None: 0}.get, _cuda_getDevice=type(None))
