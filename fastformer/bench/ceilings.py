"""How fast a device can go at best: its arithmetic peak and its copy bandwidth."""

from dataclasses import dataclass
from functools import cache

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
        peak = machine.cpu_kernels().fma_peak(workload.dtype)
        return Ceiling("measured FMA peak", peak, "FLOP/s")
    return _arithmetic_peak(workload.dtype, device)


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
