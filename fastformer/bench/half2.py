"""The P100's fp16 matrix product, alone and in a whole step, beside stock in both precisions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from fastformer.backends import tracing
from fastformer.backends.cuda import BACKEND, matmul
from fastformer.bench import accuracy
from fastformer.bench.bert import BertStep
from fastformer.bench.steps import STOCK
from fastformer.bench.workload import OURS, Contender, Verdict, Workload

_CUBLAS = {"cublas-fp32": torch.float32, "cublas-fp16": torch.float16}
_STOCK_FP32 = "stock-fp32"
_LAYOUTS = {"forward": "nt", "input-gradient": "nn", "weight-gradient": "tn"}


def workloads(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Workload]:
    """None but on a P100 in fp16. The sizes are BERT-base's, for 16 x 512 tokens and for 400."""
    if not _has_kernel(device, dtype):
        return
    for tokens in (8192,) if quick else (8192, 400):
        for inputs, outputs in ((768, 3072),) if quick else ((768, 768), (768, 3072), (3072, 768)):
            yield Product("forward", dtype, tokens, outputs, inputs)
            yield Product("input-gradient", dtype, tokens, inputs, outputs)
            yield Product("weight-gradient", dtype, outputs, inputs, tokens)
    if not quick:
        yield BestPrecisionStep("best-precision", dtype, 16, 512)


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Workload]:
    """Each layout and each length of chain, at sizes that end inside a tile."""
    for case, chain in product(_LAYOUTS, matmul.CHAINS) if _has_kernel(device, dtype) else ():
        yield Product(case, dtype, 520, 392, chain * chain + 24)


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_card = device.type == "cuda" and torch.cuda.is_available()
    return is_card and BACKEND.has_own_product(device, dtype)


@dataclass(frozen=True)
class Product(Workload):
    """One of a projection's three, on the kernel whether or not `auto` would take it."""

    op = matmul.OP

    rows: int
    columns: int
    depth: int

    @property
    def size(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.columns * self.depth

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return tuple(_CUBLAS)

    def contender(self, name: str, device: torch.device) -> Contender:
        a, b = self._operands(device, _CUBLAS.get(name, self.dtype))
        is_wide = name == OURS and self.case == "weight-gradient"

        def run() -> list[Tensor]:
            out = a.new_empty(self.rows, self.columns, dtype=torch.float32 if is_wide else None)
            matmul.multiply(a, b, out) if name == OURS else torch.mm(a, b, out=out)
            return [out]

        return Contender(run, warm_up=run, heaviest=run)

    def check(self, device: torch.device) -> Verdict:
        def formula(dtype: torch.dtype) -> dict[str, Tensor]:
            return {accuracy.OUTPUT: torch.mm(*self._operands(device, dtype))}

        tracing.record(self.op, "cuda", "named by the benchmark")
        (ours,) = self.contender(OURS, device).run()
        return Verdict(accuracy.apply_rule({accuracy.OUTPUT: ours}, formula, self.dtype), self.size)

    def _operands(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        a, b = matmul.noise(_LAYOUTS[self.case], self.rows, self.columns, self.depth, device)
        return a.to(dtype), b.to(dtype)


@dataclass(frozen=True)
class BestPrecisionStep(BertStep):
    """Stock gains nothing from fp16 on this card, so it also runs in fp32."""

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return STOCK, _STOCK_FP32

    def contender(self, name: str, device: torch.device) -> Contender:
        if name == _STOCK_FP32:
            return replace(self, dtype=torch.float32).contender(STOCK, device)
        return super().contender(name, device)
