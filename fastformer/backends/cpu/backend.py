"""The extension's builds, and the choice between its matrix product and torch's."""

import functools
import importlib
import math
import os
import time
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import interface, recording
from fastformer.backends.cpu import rules
from fastformer.backends.dropout import drop_threshold, keep_scale
from fastformer.backends.interface import Backend, Job, Kind

# With fewer rows than this, packing the weights costs more than our product gains.
_FEWEST_PACKED_ROWS = 16
_FEWEST_IN_HUGE_PAGES = 2**19  # elements
_MOST_TILE_ROWS = 512  # oneDNN has tiles too, and should win once its fixed cost is spread
_FEWEST_ROWS = 2  # for weights that it reads in place


class CpuBackend(Backend):
    name = "cpu"
    joins_weights = False  # a product costs no launch, and a copy of the weights a pass over memory
    alignment = 1
    pooled_bytes = 2**20

    def __init__(self) -> None:
        self._builds: dict[str, Any] = {}
        self.kernels: Any = None
        self._name, self._has_tiles = "none", False
        try:
            self.extension = importlib.import_module("fastformer._cpu")
        except ImportError as error:
            self._load_error = f"the CPU extension is not built or does not load ({error})"
            return
        self.extension.set_recorder(_record)
        self._builds = self.extension.runnable_kernels()
        self.instruction_set = os.environ.get("FASTFORMER_CPU_ISA") or self.instruction_sets[0]

    @property
    def instruction_sets(self) -> tuple[str, ...]:
        """Those that this CPU runs: the best first, and `amx`, which is untimed, last."""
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
        self._name, self.kernels = name, self._builds[name]
        # MKL is at its best only on Intel's processors, where torch may also have AMX.
        self._beats_mkl = name != "portable" and self.extension.is_amd()
        self._has_tiles = name.startswith("amx")
        self.rounds_weights = self._has_tiles or (name == "avx512_bf16" and self.extension.is_amd())

    def refusal(self, kind: Kind) -> str | None:
        if kind.device.type != "cpu":
            return f"the tensors are on {kind.device}"
        return None if self._builds else self._load_error

    def deferral(self, kind: Kind) -> str | None:
        return rules.for_tiles(kind, self._name)

    def rule(self, job: Job) -> str | None:
        return rules.for_job(job, self._name)

    def settings(self, device: torch.device) -> Hashable:
        return self._name, self.rounds_weights

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        accumulate: bool = False,
        full_range: bool = False,
    ) -> None:
        if not (self._builds and a.numel() and b.numel()):
            super().matmul(a, b.to(a.dtype), out, bias, accumulate)
        elif out.shape[0] >= self._fewest_own_rows(a, b, out, full_range):
            self.kernels.matmul(a, b, out, bias, accumulate)
        else:
            if out.numel() >= _FEWEST_IN_HUGE_PAGES:
                recording.recordable(self.extension.advise_huge_pages)(out)
            super().matmul(a, b, out, bias, accumulate)

    def _fewest_own_rows(self, a: Tensor, b: Tensor, out: Tensor, full_range: bool) -> float:
        dtype = a.dtype
        if dtype == torch.float32:
            fewest = _FEWEST_ROWS if b.stride(0) == 1 else _FEWEST_PACKED_ROWS
            return fewest if self._beats_mkl else math.inf
        # bf16 has the range of fp32, so torch's rounded product serves.
        if dtype != b.dtype or (full_range and dtype == torch.float16 != out.dtype):
            return 0
        if dtype == torch.bfloat16 and self.rounds_weights:
            is_onednns = self._has_tiles and out.dtype == dtype and out.shape[0] > _MOST_TILE_ROWS
            return math.inf if is_onednns else _FEWEST_PACKED_ROWS
        return math.inf if _has_half_products(dtype, self.instruction_sets[0]) else 0

    def column_sums(self, matrix: Tensor, sums: Tensor) -> None:
        self.kernels.column_sums(matrix, sums)

    def fma_peak(self, dtype: torch.dtype) -> float:
        """The operations a second that torch's threads reach on registers alone."""
        rates = []
        for _ in range(3):
            start = time.perf_counter()
            operations = self.kernels.spin_multiply_adds(dtype, 5_000_000)
            rates.append(operations / (time.perf_counter() - start))
        return max(rates)


class NativePlan(interface.Plan):
    """A plan whose passes are methods of the extension, with no Python in between."""

    def __init__(self, backend: CpuBackend, request: Any, name: str, *constants: Any) -> None:
        super().__init__(backend, request)
        native = getattr(backend.extension, name)(backend.kernels, *constants)
        self.forward, self.backward = native.forward, getattr(native, "backward", None)


def _record(launch: Any, addresses: list[int]) -> None:
    assert recording.current.record is not None
    recording.current.record.launch(launch.run, addresses)


def rate(dropout_p: float) -> tuple[int, float]:
    return drop_threshold(dropout_p), keep_scale(dropout_p)


@functools.cache
def _has_half_products(dtype: torch.dtype, best_instruction_set: str) -> bool:
    """Whether torch multiplies this dtype in hardware; otherwise it is slower than in fp32."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # oneDNN also claims bf16 on plain AVX-512, where it emulates it.
    return best_instruction_set != "avx512" and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
