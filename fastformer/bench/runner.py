"""Checks a workload and then, if it is right, measures each contender."""

import gc
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Literal

import torch

import fastformer as ff
from fastformer.bench import timing
from fastformer.bench.ceilings import Ceiling, ceiling
from fastformer.bench.memory import Peak, peak_memory
from fastformer.bench.workload import OURS, Contender, Label, Verdict, Workload


@dataclass(frozen=True)
class Measurement:
    seconds: float  # the median of the samples
    spread: float | None
    samples: list[float]
    peak_bytes: int | None
    bytes_beyond_results: int | None
    share_of_ceiling: float
    speedup: float  # this contender's time over ours
    per_second: float | None = None  # in the workload's unit
    counts: dict[str, int] = field(default_factory=dict)


@dataclass
class Result:
    label: Label
    status: Literal["passed", "failed", "skipped"]
    remark: str | None = None  # the reason, unless it passed
    backends: list[str] = field(default_factory=list)
    verdict: Verdict | None = None
    ceiling: Ceiling | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)  # baselines, with the reason


def check(workload: Workload, device: torch.device) -> Result:
    try:
        with ff.trace() as calls:
            verdict = workload.check(device)
    except RuntimeError as error:
        return _stopped(workload, error)
    backends = sorted({call.backend for call in calls})
    if verdict.passed:
        return Result(workload.label, "passed", None, backends, verdict)
    worst = verdict.worst
    reason = f"{worst.quantity} is off by {worst.error:.2e}, and may be by {worst.bound:.2e}"
    return Result(workload.label, "failed", reason, backends, verdict)


def benchmark(
    workload: Workload, device: torch.device, seconds: float, without: Collection[str] = ()
) -> Result:
    """Timing goes on for about `seconds`, or for the workload's least number of rounds."""
    result = check(workload, device)
    if result.status == "passed":
        baselines = [name for name in workload.baselines(device) if name not in without]
        measure = partial(_measured, workload, result, baselines, device, seconds)
        try:
            result = workload.in_its_setting(measure, device)
        except RuntimeError as error:
            result = _stopped(workload, error)
    return result


def _measured(
    workload: Workload, result: Result, baselines: list[str], device: torch.device, seconds: float
) -> Result:
    contenders: dict[str, Contender] = {}
    peaks: dict[str, Peak | None] = {}
    for name in (OURS, *baselines):
        try:
            contenders[name] = warmed_up(workload, name, device)
            peaks[name] = peak_memory(contenders[name].heaviest, device)
        except RuntimeError as error:
            if name == OURS:
                raise
            contenders.pop(name, None)
            result.unavailable[name] = first_line(error)

    runs = {name: contender.run for name, contender in contenders.items()}
    samples = {
        name: [t / contenders[name].steps for t in times]
        for name, times in timing.time_in_turn(runs, device, seconds, workload.least_rounds).items()
    }
    result.remark = workload.remark(device)
    shortest_possible = 0.0
    if work := workload.bytes_moved or workload.flops:
        result.ceiling = ceiling(workload, device)
        shortest_possible = work / result.ceiling.rate
    for name, times in samples.items():
        peak, resident = peaks[name], contenders[name].resident_bytes
        result.measurements[name] = Measurement(
            seconds=median(times),
            spread=timing.spread(times),
            samples=times,
            peak_bytes=peak.rise + resident if peak else None,
            bytes_beyond_results=peak.beyond_results if peak and not resident else None,
            share_of_ceiling=shortest_possible / median(times),
            speedup=median(times) / median(samples[OURS]),
            per_second=contenders[name].items / median(times) if workload.unit else None,
            counts=workload.counts(contenders[name], device),
        )
    return result


def share_highest_peaks(results: Sequence[Result]) -> None:
    """Holds each dtype's rows to the highest peak of the run: a busy moment measures a low one."""
    rows = [(r, r.ceiling) for r in results if r.ceiling and r.ceiling.unit == "FLOP/s"]
    for result, own in rows:
        peaks = (peak for other, peak in rows if other.label.dtype == result.label.dtype)
        result.ceiling = highest = max(peaks, key=lambda peak: peak.rate)
        for name, measured in result.measurements.items():
            share = measured.share_of_ceiling * own.rate / highest.rate
            result.measurements[name] = replace(measured, share_of_ceiling=share)


def warmed_up(workload: Workload, name: str, device: torch.device) -> Contender:
    """Raises RuntimeError if the contender cannot do this work on this device."""
    contender = workload.contender(name, device)
    with warnings.catch_warnings():
        if name != OURS:  # a kernel that refuses a call warns once for every kernel there is
            warnings.simplefilter("ignore")
        contender.warm_up()
    if contender.resident_bytes:
        gc.collect()  # or an earlier model might be freed in the middle of a measurement
    return contender


def first_line(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    return str(error).strip().split("\n")[0] or type(error).__name__


def _stopped(workload: Workload, error: RuntimeError) -> Result:
    out_of_memory = isinstance(error, torch.OutOfMemoryError)
    return Result(workload.label, "skipped" if out_of_memory else "failed", first_line(error))
