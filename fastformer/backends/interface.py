"""What a back end provides. The caller allocates every result, and the back end fills all of it."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from fastformer.backends import isolation
from fastformer.backends.recording import add_up, into

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_HEAD_SIZE = 256


class Case(NamedTuple):
    """Which of an attention plan's kernels a call meets. Only those are compiled and checked."""

    short: bool
    trains: bool
    by_pair: tuple[str, ...]  # the terms, of "mask" and "bias", that differ from query to query


class Kind(NamedTuple):
    """The facts about a call that decide its back end, and that share a first-use check."""

    op: str  # the name of its public function
    device: torch.device
    dtype: torch.dtype
    head_size: int = 0  # the larger of D and Dv; 0 outside attention
    features: tuple[str, ...] = ()
    case: Case | None = None  # None where the sizes are not known, as in a compiled graph


class Job(NamedTuple):
    """An eager call that both our kernels and torch can run."""

    kind: Kind
    # Attention: all the sequences' heads, and the typical lengths of queries and keys. Otherwise
    # the rows, and the widths.
    sizes: tuple[int, ...]
    trains: bool
    in_block: bool = False  # where our kernel has next to no fixed cost
    rival: str = ""  # what else torch's time depends on


class Bound(int):
    """A `max_seqlen_*` that no sequence exceeds. A user's is only a hint, and may be too small."""


def bound(length: int) -> int:
    """Compilers and tracers get their own kind of size back."""
    return Bound(length) if not torch.compiler.is_compiling() and type(length) is int else length


class Request(Protocol):
    """All that stays the same from call to call: widths and options, but no tensor and no length.

    Each op defines a named tuple of this kind in its file in `reference`.
    """

    @property
    def device(self) -> torch.device: ...

    def kind(self) -> Kind: ...


class Plan:
    """One back end's kernels for one request, with everything but pointers and sizes filled in.

    Arithmetic is fp32 or better, but for the P100's fp16 product. Inputs are never written to, and
    threads may share a plan.
    """

    def __init__(self, backend: "Backend", request: Any) -> None:
        self.backend, self.request = backend, request


class Backend(ABC):
    """A package with one file for each op, named as in `reference`, that defines its `Plan`."""

    name: ClassVar[str]
    # Whether `matmul` takes an fp32 `b` beside a bf16 `a`, and rounds it on the way at no cost.
    rounds_weights = False
    # Whether joining a layer's weights for one product costs less than a product for each.
    joins_weights = True
    alignment = 16  # bytes; what a recorded launch may assume of an allocation's address
    pooled_bytes = 2**23  # up to here, a buffer's allocation costs the host more than its use

    @abstractmethod
    def refusal(self, kind: Kind) -> str | None:
        """Why these kernels cannot run the call, or None if they can."""

    def deferral(self, kind: Kind) -> str | None:
        """Why `auto` should leave this attention call to torch, given that torch can express it."""
        return None

    def rule(self, job: Job) -> str | None:
        """Why torch should get this job, where nothing is timed."""
        kind = job.kind
        if kind.case is None or (kind.case.short and "packed" in kind.features):
            return None
        return self.deferral(kind)

    @abstractmethod
    def settings(self, device: torch.device) -> Hashable:
        """Whatever a plan depends on besides its request, and a user may change."""

    def plan(self, request: Request) -> Any:
        op = type(request).__module__.rpartition(".")[2]
        return importlib.import_module(f"fastformer.backends.{self.name}.{op}").Plan(self, request)

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        accumulate: bool = False,
        full_range: bool = False,
    ) -> None:
        """out = a @ b, plus `bias` or, to accumulate, plus `out`.

        `a`, `b` and `bias` share a dtype, but see `rounds_weights`. `out` has contiguous rows, and
        that dtype or, without a bias, fp32. Such a product may pass through the dtype of `a`, as
        it does under autocast, unless it needs the `full_range` of fp32.
        """
        if out.dtype == a.dtype:
            addend = out if accumulate else bias
            into(torch.mm, a, b, out) if addend is None else into(torch.addmm, addend, a, b, out)
        elif a.is_cuda and accumulate and _cublas_can_widen(a) and _can_add_widened(a):
            into(functools.partial(torch.addmm, out_dtype=out.dtype), out, a, b, out)
        elif a.is_cuda and (full_range or not accumulate) and _cublas_can_widen(a):
            product = out.new_empty(out.shape) if accumulate else out
            into(functools.partial(torch.mm, out_dtype=out.dtype), a, b, product)
            if accumulate:
                out.add_(product)
        elif full_range:
            Backend.matmul(self, a.float(), b.float(), out, None, accumulate)
        else:
            product = a.new_empty(out.shape)
            into(torch.mm, a, b, product)
            out.add_(product) if accumulate else out.copy_(product)

    def column_sums(self, matrix: Tensor, sums: Tensor) -> None:
        """Both are contiguous, and not empty."""
        add_up(matrix, 0, sums)


def _cublas_can_widen(half: Tensor) -> bool:
    """Whether torch gives an fp32 product of such tensors."""
    if half.dtype == torch.float16:
        return not torch._C._get_cublas_allow_fp16_accumulation()
    return _has_bf16_products(half.device)


@functools.cache
def _has_bf16_products(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


_adds_widened: dict[tuple[torch.device, torch.dtype], bool] = {}


def _can_add_widened(half: Tensor) -> bool:
    """Whether torch adds such a product to fp32 in place. Older releases want a half addend."""
    key = device, dtype = half.device, half.dtype

    def probe() -> bool:
        ones = torch.ones(8, 8, device=device, dtype=dtype)
        total = torch.full_like(ones, 2**-12, dtype=torch.float32)
        try:
            torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
        except (RuntimeError, TypeError):
            return False
        return bool((total == 8 + 2**-12).all())

    if key not in _adds_widened and not isolation.is_capturing(device):
        _adds_widened[key] = isolation.run(device, probe, "trying a product of cuBLAS")
    return _adds_widened.get(key, False)
