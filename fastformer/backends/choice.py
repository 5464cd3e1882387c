"""Which back end runs a call."""

import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastformer.backends import tracing
from fastformer.backends.interface import KERNEL_DTYPES, MAX_HEAD_SIZE, Backend, Request

# The kernel back ends that `auto` tries on each type of device, best first. Each is a module of
# this package with a `BACKEND`.
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
_NAMES = ("auto", "cpu", "cuda", "triton", "reference")


class _Setting:
    """Process-wide: backward passes and DataParallel replicas run on other threads."""

    def __init__(self) -> None:
        self.name = "auto"
        self.open_blocks: dict[object, str] = {}
        self.lock = threading.Lock()


_setting = _Setting()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op in this block, on any thread, on the named back end, or raise.

    `name` is "auto", "cpu", "cuda", "triton" or "reference". A backward pass uses the back end of
    its forward pass; activation checkpointing repeats the forward pass, so it needs both inside.
    """
    if name not in _NAMES:
        raise ValueError(f"unknown back end name {name!r}; choose from {', '.join(_NAMES)}")
    block = object()
    with _setting.lock:
        _setting.open_blocks[block] = _setting.name = name
    try:
        yield
    finally:
        # Threads may leave their blocks in any order: the latest one still open decides.
        with _setting.lock:
            del _setting.open_blocks[block]
            _setting.name = next(reversed(_setting.open_blocks.values()), "auto")


def named_backend() -> str:
    return _setting.name


@functools.cache
def kernels(name: str) -> Backend:
    return importlib.import_module(f"fastformer.backends.{name}").BACKEND


def select(
    caller: str, request: Request, uncovered: str | None = None, torch_can_run: bool = False
) -> str:
    """Name the back end for a call to the public function `caller`.

    `uncovered` says why no kernel at all fits the call. Kernels trace themselves when they run
    (`trace_kernel`), which also works in a compiled graph.
    """
    name, reason = choose(_setting.name, uncovered, torch_can_run, *request)
    if name in ("reference", "sdpa") and not torch.compiler.is_compiling():
        tracing.record(caller, name, reason)
    return name


def trace_kernel(caller: str, name: str) -> None:
    named = _setting.name == name
    tracing.record(caller, name, "named by use_backend" if named else "its kernels cover the call")


def choose(
    named: str,
    uncovered: str | None,
    torch_can_run: bool,
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    features: tuple[str, ...],
) -> tuple[str, str]:
    """The back end and the reason. Arguments are plain values, so that dynamo can fold the call."""
    if named == "reference":
        return named, "named by use_backend"
    if dtype not in KERNEL_DTYPES:
        uncovered = f"no kernel takes {dtype}"
    elif head_size > MAX_HEAD_SIZE:
        uncovered = f"head size {head_size} is above the kernels' limit of {MAX_HEAD_SIZE}"
    request = Request(op, device, dtype, head_size, features)

    if named != "auto":
        refusal = uncovered or kernels(named).refusal(request)
        if refusal:
            raise RuntimeError(f"the {named} back end cannot run this {op} call: {refusal}")
        return named, "named by use_backend"
    if uncovered:
        return "reference", uncovered

    refusals = []
    for name in _PREFERENCE.get(device.type, ()):
        backend = kernels(name)
        # Asked first, because a refusal may cost a compilation and a first-use check.
        if torch_can_run and (deferral := backend.deferral(request)):
            return "sdpa", deferral
        refusal = backend.refusal(request)
        if not refusal:
            return name, "its kernels cover the call"
        refusals.append(f"{name}: {refusal}")
    reason = "; ".join(refusals) or f"no kernels for {device.type} devices"
    return "sdpa" if torch_can_run else "reference", reason


def cpu_rounds_weights(named: str) -> bool:
    return named in ("auto", "cpu") and kernels("cpu").rounds_weights


# What torch.compiler.assume_constant_result does, without the second that importing dynamo takes.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]
cpu_rounds_weights._dynamo_marked_constant = True  # type: ignore[attr-defined]
