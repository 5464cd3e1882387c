"""Timing of contenders in turn, so that drift in the machine's speed falls on all alike."""

import math
import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

_SHORTEST_SAMPLE = 0.005  # seconds; quicker runs are repeated within a sample
_DISPOSABLE_ROUND = 0.3  # seconds; a first round this short serves only as a warm-up
_PATIENCE = 60  # seconds, after which no round begins even if fewer than asked have run
_MOST_ROUNDS = 50
_ERROR_PER_SPREAD = 1.86  # 1.25 / 0.67: a median's standard error, and a spread, in sigmas

Run = Callable[[], object]


def seconds_per_run(run: Run, device: torch.device, repeats: int = 1) -> float:
    """By the wall clock on a CPU, and by events on the current stream on a GPU."""
    if device.type == "cuda":
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize(device)
        begin.record(torch.cuda.current_stream(device))
        for _ in range(repeats):
            run()
        end.record(torch.cuda.current_stream(device))
        end.synchronize()
        return begin.elapsed_time(end) / 1000 / repeats
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def time_in_turn(
    runs: Mapping[str, Run], device: torch.device, seconds: float, least_rounds: int
) -> dict[str, list[float]]:
    """Seconds per run, one sample a round, for about `seconds` in all. The order rotates."""
    start = time.perf_counter()
    first = {name: seconds_per_run(run, device) for name, run in runs.items()}
    repeats = {name: math.ceil(_SHORTEST_SAMPLE / max(t, 1e-6)) for name, t in first.items()}
    rounds = int(sum(first.values()) > _DISPOSABLE_ROUND)
    samples = {name: [t] * rounds for name, t in first.items()}

    order = list(runs)
    while rounds < _MOST_ROUNDS:
        if rounds and time.perf_counter() - start > (
            max(seconds, _PATIENCE) if rounds < least_rounds else seconds
        ):
            break
        order.append(order.pop(0))
        for name in order:
            samples[name].append(seconds_per_run(runs[name], device, repeats[name]))
        rounds += 1
    return samples


def spread(samples: list[float]) -> float | None:
    """The median absolute deviation as a share of the median; None for a single sample."""
    middle = median(samples)
    return median(abs(t - middle) for t in samples) / middle if len(samples) > 1 else None


def uncertainty(samples: list[float]) -> float | None:
    """Two standard errors of the median, as a share of it, if the noise is normal."""
    deviation = spread(samples)
    return None if deviation is None else 2 * _ERROR_PER_SPREAD * deviation / len(samples) ** 0.5
