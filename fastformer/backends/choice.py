"""Which back end runs a call."""

import functools
import importlib.util
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fastformer.backends import reference, switches, torch_cuda, tracing
from fastformer.backends.interface import KERNEL_DTYPES, MAX_HEAD_SIZE, Backend, Case, Kind

# The kernel back ends that `auto` tries on each type of device, best first. Each is a folder of
# this package with a `BACKEND`.
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
_NAMES = ("auto", "cpu", "cuda", "triton", "reference")


class Choice(NamedTuple):
    backend: str
    reason: str

    def is_kernel(self) -> bool:
        return self.backend not in ("reference", "sdpa")


class _Setting:
    """Process-wide: backward passes and DataParallel replicas run on other threads."""

    def __init__(self) -> None:
        self.name = "auto"
        self.hands_over = True  # whether `auto` may give torch a call that a kernel covers
        self.open_blocks: dict[object, str] = {}
        self.lock = threading.Lock()


setting = _Setting()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op in this block, on any thread, on the named back end, or raise.

    `name` is "auto", "cpu", "cuda", "triton" or "reference". A backward pass uses the back end of
    its forward pass; activation checkpointing repeats the forward pass, so it needs both inside.
    """
    if name not in _NAMES:
        raise ValueError(f"unknown back end name {name!r}; choose from {', '.join(_NAMES)}")
    block = object()
    with setting.lock:
        setting.open_blocks[block] = setting.name = name
    try:
        yield
    finally:
        # Threads may leave their blocks in any order: the latest one still open decides.
        with setting.lock:
            del setting.open_blocks[block]
            setting.name = next(reversed(setting.open_blocks.values()), "auto")


@contextmanager
def kernels_first() -> Iterator[None]:
    """`auto` takes a kernel wherever one covers the call, so that a check is of the kernels."""
    before, setting.hands_over = setting.hands_over, False
    try:
        yield
    finally:
        setting.hands_over = before


def named_backend() -> str:
    return setting.name


def hands_over() -> bool:
    return setting.name == "auto" and setting.hands_over


@functools.cache
def kernels(name: str) -> Backend:
    return importlib.import_module(f"fastformer.backends.{name}").BACKEND


def settings(device: torch.device) -> Hashable:
    """All that a choice and its plan depend on, besides the call itself."""
    named, flash = setting.name, torch._C._get_flash_sdp_enabled()
    if not flash and stands_aside(named):
        return None
    if device.type == "cuda":
        # A choice made during a capture has had no first-use check, and must not outlive it.
        capturing = torch._C._cuda_isCurrentStreamCapturing()
        own: Hashable = torch._C._get_deterministic_algorithms(), torch_cuda.switches(), capturing
    else:
        own = kernels(named if named in ("cuda", "triton") else "cpu").settings(device)
    return named, setting.hands_over, flash, own


def select(
    kind: Kind, uncovered: str | None = None, torch_can_run: bool = False, defers: bool = True
) -> Choice:
    """`uncovered` says why no kernel at all fits the call.

    A caller that knows the sizes and will ask `rivals` turns off `defers`, the rule for any size.
    """
    defers = defers and setting.hands_over
    return Choice(*choose(setting.name, uncovered, torch_can_run, *kind, defers))


def trace_kernel(caller: str, name: str, reason: str | None = None) -> None:
    """Kernels trace themselves when they run, which also works in a compiled graph."""
    if tracing.open_traces:
        usual = "named by use_backend" if setting.name == name else "its kernels cover the call"
        tracing.record(caller, name, reason or tracing.given_reason.get() or usual)


def trace_fallback(caller: str, chosen: Choice) -> None:
    if not torch.compiler.is_compiling():
        tracing.record(caller, *chosen)


def choose(
    named: str,
    uncovered: str | None,
    torch_can_run: bool,
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    features: tuple[str, ...],
    case: Case | None = None,
    defers: bool = True,
) -> tuple[str, str]:
    """The back end and the reason. Arguments are plain values, so that dynamo can fold the call."""
    if named == "reference":
        return named, "named by use_backend"
    if dtype not in KERNEL_DTYPES:
        uncovered = f"no kernel takes {dtype}"
    elif head_size > MAX_HEAD_SIZE:
        uncovered = f"head size {head_size} is above the kernels' limit of {MAX_HEAD_SIZE}"
    kind = Kind(op, device, dtype, head_size, features, case)

    if named != "auto":
        refusal = uncovered or _refusal(named, kind)
        if refusal:
            raise RuntimeError(f"the {named} back end cannot run this {op} call: {refusal}")
        return named, "named by use_backend"
    if uncovered:
        return "reference", uncovered
    if reason := switches.why_torch_alone():
        return "sdpa" if torch_can_run else "reference", reason

    refusals = []
    for name in _PREFERENCE.get(device.type, ()):
        backend = kernels(name)
        # Asked first, because a refusal may cost a compilation and a first-use check.
        if torch_can_run and defers and (deferral := backend.deferral(kind)):
            return "sdpa", deferral
        refusal = _refusal(name, kind)
        if not refusal:
            return name, "its kernels cover the call"
        refusals.append(f"{name}: {refusal}")
    reason = "; ".join(refusals) or f"no kernels for {device.type} devices"
    return "sdpa" if torch_can_run else "reference", reason


def _refusal(name: str, kind: Kind) -> str | None:
    if not importlib.util.find_spec(f"fastformer.backends.{name}.{reference.file_of(kind.op)}"):
        return f"it has no {kind.op} kernels"
    return kernels(name).refusal(kind)


def stands_aside(named: str) -> bool:
    """Whether `auto` leaves every op to torch just now."""
    return named == "auto" and switches.why_torch_alone() is not None


def cpu_rounds_weights(named: str) -> bool:
    return named in ("auto", "cpu") and kernels("cpu").rounds_weights


# What torch.compiler.assume_constant_result does, without the second that importing dynamo takes.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]
stands_aside._dynamo_marked_constant = True  # type: ignore[attr-defined]
cpu_rounds_weights._dynamo_marked_constant = True  # type: ignore[attr-defined]
