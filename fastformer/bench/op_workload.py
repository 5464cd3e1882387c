"""A workload that is one op, forward and backward, held to the accuracy rule."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastformer.backends import tracing
from fastformer.backends.samples import Function, Operands
from fastformer.bench import accuracy, machine
from fastformer.bench.steps import COMPILED
from fastformer.bench.workload import OURS, Contender, Verdict, Workload

PLAIN = "plain"


@dataclass(frozen=True, kw_only=True)
class OpWorkload(Workload):
    dropout_p: float = 0.0

    @abstractmethod
    def operands(self, device: torch.device) -> Operands:
        """Draws from torch's generator, which the caller has seeded."""

    def affordable(self) -> "OpWorkload":
        """This workload, or its nearest likeness that the float64 oracle can afford."""
        return self

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (PLAIN,)

    def contender(self, name: str, device: torch.device) -> Contender:
        _seed()
        operands = self.operands(device)
        plain = partial(operands.formula, dropout=partial(F.dropout, p=self.dropout_p))
        functions: dict[str, Function] = {OURS: operands.ours, PLAIN: plain, **operands.fused}
        if name == COMPILED:
            torch.compiler.reset()  # earlier workloads would count against the recompile limit
            functions[name] = torch.compile(plain, dynamic=False)
        run = _passes(functions[name], list(operands.inputs.values()), operands.grad_out)
        return Contender(run, warm_up=run, heaviest=run)

    def check(self, device: torch.device) -> Verdict:
        workload = self.affordable()
        _seed()
        operands = workload.operands(device)
        comparisons, kept = [], None
        if self.dropout_p:
            assert operands.find_kept is not None
            with tracing.trace() as calls:
                kept, eligible = operands.find_kept(_seed)
            # The threshold of torch's flash attention has 8 bits.
            bits = 8 if any(call.backend == "sdpa" for call in calls) else 16
            rate = accuracy.compare_drop_rate(int(kept.sum()), eligible, self.dropout_p, bits)
            comparisons = [rate]

        def our_dropout(x: Tensor) -> Tensor:
            return x if kept is None else x * kept / (1 - self.dropout_p)

        _seed()
        ours = _results(operands.ours, operands, self.dtype)
        formula = partial(_results, partial(operands.formula, dropout=our_dropout), operands)
        with nullcontext() if machine.has_bf16(device) else _Bf16ProductsInFp32():
            comparisons[:0] = accuracy.apply_rule(ours, formula, self.dtype)
        return Verdict(comparisons, workload.size)

    def normal(self, device: torch.device, *shape: int, deviation: float = 1) -> Tensor:
        return torch.randn(shape, device=device).mul_(deviation).to(self.dtype)


class _Bf16ProductsInFp32(TorchFunctionMode):
    """Rounds as the hardware would. Before Ampere, cuBLAS has no batched product for bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.matmul, Tensor.__matmul__) and args[0].dtype == torch.bfloat16:
            return func(args[0].float(), args[1].float()).bfloat16()
        return func(*args, **(kwargs or {}))


def _seed() -> None:
    torch.manual_seed(0)


def _passes(
    function: Function, inputs: list[Tensor], grad_out: Tensor | None
) -> Callable[[], tuple[Tensor, ...]]:
    leaves = [tensor.detach().requires_grad_(grad_out is not None) for tensor in inputs]

    def run() -> tuple[Tensor, ...]:
        out = function(*leaves)
        if grad_out is None:
            return (out,)
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    return run


def _results(function: Function, operands: Operands, dtype: torch.dtype) -> dict[str, Tensor]:
    inputs = [tensor.to(dtype) for tensor in operands.inputs.values()]
    grad_out = None if operands.grad_out is None else operands.grad_out.to(dtype)
    names = [accuracy.OUTPUT, *(f"grad {name}" for name in operands.inputs)]
    return dict(zip(names, _passes(function, inputs, grad_out)(), strict=False))
