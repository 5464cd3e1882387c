"""The ops that work row by row, as their files in `reference` describe them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

import fastformer as ff
from fastformer.backends import reference
from fastformer.backends.samples import Cost, Operands, Sample
from fastformer.bench.op_workload import PLAIN, OpWorkload
from fastformer.bench.steps import COMPILED

_ORACLE_ELEMENTS = 2**26


def described_ops() -> dict[str, ModuleType]:
    """All but attention, which has a workload of its own."""
    return {op: file for op, file in reference.ops().items() if op != "attention"}


def workloads(group: str, dtype: torch.dtype, on_gpu: bool = False) -> Iterator["RowWise"]:
    """`group` is a field of `Samples`."""
    for op, file in described_ops().items():
        yield from (RowWise.of(op, each, dtype) for each in getattr(file.samples(on_gpu), group))


@dataclass(frozen=True, kw_only=True)
class RowWise(OpWorkload):
    op: str  # type: ignore[misc]  # one class serves them all
    sizes: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]  # but for `dropout_p`
    has_target: bool

    @classmethod
    def of(cls, op: str, sample: Sample, dtype: torch.dtype) -> "RowWise":
        options = dict(sample.options)
        return cls(
            sample.case,
            dtype,
            op=op,
            dropout_p=options.pop("dropout_p", 0.0),
            sizes=sample.sizes,
            options=tuple(options.items()),
            has_target=sample.has_target,
        )

    @property
    def size(self) -> str:
        return "x".join(map(str, self.sizes))

    @property
    def flops(self) -> float:
        return self._cost().flops

    @property
    def bytes_moved(self) -> int:
        return self._cost().elements_moved * self.dtype.itemsize

    def affordable(self) -> OpWorkload:
        tokens, *widths = self.sizes
        if tokens * sum(widths) <= _ORACLE_ELEMENTS:
            return self
        return replace(self, sizes=(tokens // 2, *widths)).affordable()

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (PLAIN, COMPILED) if self.has_target else (PLAIN,)

    def operands(self, device: torch.device) -> Operands:
        op, normal = getattr(ff, self.op), partial(self.normal, device)
        return reference.ops()[self.op].operands(op, normal, *self.sizes, **self._options())

    def _cost(self) -> Cost:
        return reference.ops()[self.op].cost(*self.sizes, **self._options())

    def _options(self) -> dict[str, Any]:
        return dict(self.options) | ({"dropout_p": self.dropout_p} if self.dropout_p else {})
