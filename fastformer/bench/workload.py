"""What the benchmark needs to know about a piece of work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from fastformer.bench.accuracy import Comparison

OURS = "fastformer"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Contender:
    """One way to do a workload, with its inputs at hand. Runs return the results they made."""

    run: Callable[[], Sequence[Tensor]]
    warm_up: Callable[[], object]  # pays the one-off costs, such as compilation
    heaviest: Callable[[], Sequence[Tensor]]  # the part of `run` that needs the most memory
    steps: int = 1  # in one run; times are reported per step
    resident_bytes: int = 0  # held between runs, and counted in the peak
    items: float = 0  # of the workload's `unit`, in one step


@dataclass(frozen=True)
class Verdict:
    comparisons: list[Comparison]
    size: str  # smaller than the workload's where the oracle would be too dear
    values: dict[str, float] = field(default_factory=dict)  # worth showing, such as losses

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    @property
    def worst(self) -> Comparison:
        return max(self.comparisons, key=lambda c: (not c.passed, c.error / c.bound))


@dataclass(frozen=True)
class Label:
    """All that a report needs to know of a workload."""

    op: str
    case: str
    dtype: str
    size: str
    unit: str | None = None

    @property
    def group(self) -> str:
        """Workloads that differ only in size share a geometric mean."""
        return f"{self.op}/{self.case}/{self.dtype}"

    @property
    def name(self) -> str:
        return f"{self.group}/{self.size}"


@dataclass(frozen=True)
class Workload(ABC):
    """A description only: nothing is allocated until it is checked or given a contender."""

    op: ClassVar[str]
    unit: ClassVar[str | None] = None  # what its throughput counts
    least_rounds: ClassVar[int] = 3

    case: str
    dtype: torch.dtype

    @property
    def label(self) -> Label:
        return Label(self.op, self.case, DTYPE_NAMES[self.dtype], self.size, self.unit)

    @property
    def name(self) -> str:
        return self.label.name

    @property
    @abstractmethod
    def size(self) -> str: ...

    @property
    def flops(self) -> float:
        """The operations in the matrix products that the result needs; 0 if memory-bound."""
        return 0

    @property
    def bytes_moved(self) -> int:
        """The least traffic to and from memory; 0 if compute-bound."""
        return 0

    def obstacle(self) -> str | None:
        """Why this installation cannot run the workload, or None if it can."""
        return None

    def remark(self, device: torch.device) -> str | None:
        """What a reader of the figures should know."""
        return None

    def in_its_setting(self, measure: Callable[[], Outcome], device: torch.device) -> Outcome:
        """Calls `measure` where the contenders are meant to run, which may be another process."""
        return measure()

    def counts(self, contender: Contender, device: torch.device) -> dict[str, int]:
        """What one run does, by name, for a workload that is about more than time."""
        return {}

    @abstractmethod
    def baselines(self, device: torch.device) -> tuple[str, ...]:
        """The names of the stock contenders."""

    @abstractmethod
    def contender(self, name: str, device: torch.device) -> Contender:
        """OURS or one of the baselines."""

    @abstractmethod
    def check(self, device: torch.device) -> Verdict: ...
