"""Attention's speed-up and memory against length, as a picture. Drawing needs matplotlib."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastformer.bench import report
from fastformer.bench.attention import Attention
from fastformer.bench.runner import Result
from fastformer.bench.workload import OURS, Label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
NOTHING_TO_DRAW = "the chart needs an attention case timed beside a baseline at two lengths or more"
_MARKERS = "os^Dv<>PX*"  # so that the lines can be told apart without their colours


def drawable(labels: Iterable[Label]) -> list[list[Label]]:
    """The groups of attention workloads that have several lengths, each shortest first."""
    groups: dict[str, list[Label]] = {}
    for label in labels:
        if label.op == Attention.op:
            groups.setdefault(label.group, []).append(label)
    return [sorted(group, key=_length) for group in groups.values() if len(group) > 1]


def save(facts: dict[str, Any], results: Sequence[Result], path: Path) -> None:
    draw(facts, results).savefig(path, dpi=130)


def draw(facts: dict[str, Any], results: Sequence[Result]) -> "Figure":
    """A row of two panels for each dtype, and a line for each case."""
    from matplotlib.figure import Figure

    compared = {result.label: result for result in results if report.speedups(result)}
    groups = drawable(compared)
    if not groups:
        raise ValueError(NOTHING_TO_DRAW)
    cases = list(dict.fromkeys(group[0].case for group in groups))
    dtypes = list(dict.fromkeys(group[0].dtype for group in groups))

    figure = Figure(figsize=(10.5, 0.6 + 3.6 * len(dtypes)), layout="constrained")
    figure.suptitle(f"Attention on {_hardware(facts)}, torch {facts['versions']['torch']}")
    rows = dict(zip(dtypes, figure.subplots(len(dtypes), 2, squeeze=False), strict=True))
    legend = {}
    for group in groups:
        case, (speed, memory) = group[0].case, rows[group[0].dtype]
        curve = {_length(label): compared[label] for label in group}
        index = cases.index(case)
        marker = _MARKERS[index % len(_MARKERS)]
        style: dict[str, Any] = {"color": f"C{index}", "marker": marker, "markersize": 4.5}
        speedups = [min(report.speedups(result).values()) for result in curve.values()]
        (legend[case],) = speed.plot(list(curve), speedups, **style)
        ours, stock = zip(*map(_mebibytes, curve.values()), strict=True)
        memory.plot(list(curve), ours, **style)
        memory.plot(list(curve), stock, linestyle="--", markerfacecolor="none", **style)
    for dtype, (speed, memory) in rows.items():
        _annotate(speed, memory, dtype)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    return figure


def _length(label: Label) -> int:
    _batch, _heads, length, _head_size = label.size.split("x")
    return int(length)


def _mebibytes(result: Result) -> tuple[float, float]:
    """Our peak and the leanest baseline's. NaN, which is not drawn, where it was not measured."""
    peaks = {n: m.peak_bytes for n, m in result.measurements.items() if m.peak_bytes is not None}
    ours = peaks.pop(OURS, math.nan)
    return ours / 2**20, min(peaks.values(), default=math.nan) / 2**20


def _hardware(facts: dict[str, Any]) -> str:
    name = facts.get("gpu") or f"{facts['cpu']}, {facts['threads']} threads"
    return f"{name}, simulated" if "simulation" in facts else name


def _annotate(speed: "Axes", memory: "Axes", dtype: str) -> None:
    speed.set_title(f"Speed-up over the fastest stock version, {dtype}", fontsize="medium")
    speed.axhline(1, color="black", linewidth=0.8)
    speed.yaxis.set_major_formatter("{x:g}×")
    memory.set_title(f"Peak memory in MiB, {dtype}", fontsize="medium")
    (solid,) = memory.plot([], [], "-", color="dimgray")
    (dashed,) = memory.plot([], [], "--", color="dimgray")
    memory.legend([dashed, solid], ["the leanest stock version", OURS], frameon=False)
    for axes in (speed, memory):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set_xlabel("sequence length")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
