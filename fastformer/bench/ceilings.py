"""How fast a device can go at best: its arithmetic peak and its copy bandwidth."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fastformer.bench import machine, timing
from fastformer.bench.workload import Workload

_NARROW_SMS = {(6, 0), (7, 0), (7, 2), (7, 5), (8, 0)}  # 64 fp32 lanes, where others have 128


@dataclass(frozen=True)
class Ceiling:
    name: str
    rate: float
    unit: str  # "FLOP/s" or "B/s"


def ceiling(workload: Workload, device: torch.device) -> Ceiling:
    if workload.bytes_moved:
        return _copy_bandwidth(workload.bytes_moved, device)
    if device.type == "cpu" and machine.cpu_kernels().instruction_sets:  # the extension loaded
        return max(_cpu_peaks(workload.dtype, device), key=lambda peak: peak.rate)
    return _arithmetic_peak(workload.dtype, device)


def _cpu_peaks(dtype: torch.dtype, device: torch.device) -> Iterator[Ceiling]:
    """torch uses AMX's tiles whether we do or not, so they count under any instruction set."""
    kernels = machine.cpu_kernels()
    if dtype == torch.bfloat16 and (tiles := kernels.extension.runnable_kernels().get("amx")):
        with suppress(RuntimeError):  # Linux refused them
            yield Ceiling("measured AMX peak", max(_tile_rate(tiles) for _ in range(3)), "FLOP/s")
            return
    yield Ceiling("measured FMA peak", kernels.fma_peak(dtype), "FLOP/s")
    if dtype != torch.float32 and machine.has_amx():  # tiles for which we have no loop
        yield _arithmetic_peak(dtype, device)


def _tile_rate(tiles: Any) -> float:
    start = time.perf_counter()
    operations = tiles.spin_multiply_adds(torch.bfloat16, 500_000)
    return operations / (time.perf_counter() - start)


def _copy_bandwidth(bytes_moved: int, device: torch.device) -> Ceiling:
    """Bytes read plus bytes written, by a copy with the workload's traffic."""
    source = torch.ones(max(1, bytes_moved // 8), device=device)
    target = torch.zeros_like(source)
    seconds = _best_time(lambda: target.copy_(source), device)
    return Ceiling("copy bandwidth", 2 * source.nbytes / seconds, "B/s")


@cache
def _arithmetic_peak(dtype: torch.dtype, device: torch.device) -> Ceiling:
    if device.type == "cpu":
        return _product_rate(1024, dtype, device)
    card = torch.cuda.get_device_properties(device)
    kilohertz = getattr(card, "clock_rate", 0)  # older torch does not tell
    if dtype == torch.float32 and kilohertz and torch.version.cuda:
        lanes = card.multi_processor_count * (
            64 if (card.major, card.minor) in _NARROW_SMS else 128
        )
        return Ceiling("nominal FMA peak", 2e3 * lanes * kilohertz, "FLOP/s")
    return _product_rate(4096, dtype, device)


def _product_rate(size: int, dtype: torch.dtype, device: torch.device) -> Ceiling:
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = _best_time(lambda: matrix @ matrix.T, device)
    return Ceiling("large matrix product", 2 * size**3 / seconds, "FLOP/s")


def _best_time(run: timing.Run, device: torch.device) -> float:
    run()
    return min(timing.time_in_turn({"": run}, device, seconds=0, least_rounds=7)[""])
