"""The C++ kernels of csrc/cpu, on the best instruction set that this CPU has."""

import functools
import importlib
import os
import time
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.interface import MAX_HEAD_SIZE, Backend, Request
from fastformer.backends.problems import (
    ActivationProblem,
    AttentionProblem,
    LayerNormProblem,
    drop_threshold,
    keep_scale,
)

# With fewer rows than this, packing the weights costs more than our product gains.
_FEWEST_OWN_ROWS = 16


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._builds: dict[str, Any] = {}
        self._kernels: Any = None
        self._name = "none"
        try:
            self._extension = importlib.import_module("fastformer._cpu")
        except ImportError as error:
            self._load_error = f"the CPU extension is not built or does not load ({error})"
            return
        self._builds = self._extension.runnable_kernels()
        self.instruction_set = os.environ.get("FASTFORMER_CPU_ISA") or self.instruction_sets[0]

    @property
    def instruction_sets(self) -> tuple[str, ...]:
        """Those that this CPU runs, best first."""
        return tuple(self._builds)

    @property
    def instruction_set(self) -> str:
        return self._name

    @instruction_set.setter
    def instruction_set(self, name: str) -> None:
        if name not in self._builds:
            raise ValueError(
                f"instruction set {name!r} (FASTFORMER_CPU_ISA) is not one that this CPU runs: "
                + ", ".join(self._builds)
            )
        self._name, self._kernels = name, self._builds[name]
        # Not on Intel's processors, where torch may have AMX.
        self.rounds_weights = name == "avx512_bf16" and self._extension.is_amd()

    def refusal(self, request: Request) -> str | None:
        if request.device.type != "cpu":
            return f"the tensors are on {request.device}"
        return None if self._builds else self._load_error

    def attention_forward(self, problem: AttentionProblem, *args: Any) -> None:
        self._kernels.attention_forward(problem, _rate(problem.dropout_p), *args)

    def attention_backward(self, problem: AttentionProblem, *args: Any) -> None:
        self._kernels.attention_backward(problem, _rate(problem.dropout_p), *args)

    def try_decoding_step(
        self, query: Any, key: Any, value: Any, mask: Any, scale: Any, grouped: bool
    ) -> Tensor | None:
        """Attention for one query, from unchecked arguments; None unless they are plainly valid."""
        if not self._builds:
            return None
        return self._kernels.try_decoding_step(
            query, key, value, mask, scale, grouped, MAX_HEAD_SIZE
        )

    def layer_norm_forward(self, problem: LayerNormProblem, *args: Any) -> None:
        self._kernels.layer_norm_forward(problem, _rate(problem.dropout_p), *args)

    def layer_norm_backward(self, problem: LayerNormProblem, *args: Any) -> None:
        self._kernels.layer_norm_backward(problem, _rate(problem.dropout_p), *args)

    def activation_forward(self, problem: ActivationProblem, *args: Any) -> None:
        self._kernels.activation_forward(problem, _rate(problem.dropout_p), *args)

    def activation_backward(self, problem: ActivationProblem, *args: Any) -> None:
        self._kernels.activation_backward(problem, _rate(problem.dropout_p), *args)

    def cross_entropy(self, *args: Any) -> None:
        self._kernels.cross_entropy(*args)

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        if not (self._builds and a.numel() and b.numel()):
            super().matmul(a, b.to(a.dtype), out, bias, accumulate)
        elif self._own_product_is_faster(a, b, out):
            self._kernels.matmul(a, b, out, bias, accumulate)
        else:
            self._extension.advise_huge_pages(out)
            if a.dtype == torch.bfloat16 != out.dtype:  # bf16 has the range for a partial sum
                out.add_(a @ b) if accumulate else out.copy_(a @ b)
            else:
                super().matmul(a, b, out, bias, accumulate)

    def _own_product_is_faster(self, a: Tensor, b: Tensor, out: Tensor) -> bool:
        if a.dtype == torch.float32:  # MKL is at its best only on Intel's processors
            wide = self._name != "portable"
            return wide and out.shape[0] >= _FEWEST_OWN_ROWS and self._extension.is_amd()
        if a.dtype != b.dtype or (a.dtype == torch.float16 and out.dtype == torch.float32):
            return True
        if a.dtype == torch.bfloat16 and self.rounds_weights:
            return out.shape[0] >= _FEWEST_OWN_ROWS
        return not _has_half_products(a.dtype)

    def fma_peak(self, dtype: torch.dtype) -> float:
        """The operations a second that torch's threads reach on registers alone."""
        rates = []
        for _ in range(3):
            start = time.perf_counter()
            operations = self._kernels.spin_multiply_adds(dtype, 5_000_000)
            rates.append(operations / (time.perf_counter() - start))
        return max(rates)


@functools.lru_cache
def _rate(dropout_p: float) -> tuple[int, float]:
    return drop_threshold(dropout_p), keep_scale(dropout_p)


@functools.cache
def _has_half_products(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype in hardware; otherwise it is slower than in fp32."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # oneDNN also claims bf16 on plain AVX-512, where it emulates it.
    emulated = BACKEND.instruction_sets[0] == "avx512"
    return not emulated and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


BACKEND = CpuBackend()
