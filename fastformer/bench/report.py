"""Results as plain data for JSON and back, and the geometric means over sizes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from fastformer.bench import timing
from fastformer.bench.accuracy import Comparison
from fastformer.bench.ceilings import Ceiling
from fastformer.bench.runner import Measurement, Result
from fastformer.bench.workload import OURS, Label, Verdict

FASTEST = "fastest"
_MOST_UNCERTAINTY = 0.1


@dataclass(frozen=True)
class Summary:
    group: str
    sizes: int
    # Geometric means, over each baseline that ran at every size and over the FASTEST at each.
    speedups: dict[str, float]
    worst: float  # the least speed-up, over any baseline at any size


def speedups(result: Result) -> dict[str, float]:
    return {name: m.speedup for name, m in result.measurements.items() if name != OURS}


def doubts(result: Result) -> dict[str, str]:
    """The baselines whose speed-up is too noisy to trust, each with the reason."""
    found = {}
    for name in speedups(result):
        ours, theirs = (timing.uncertainty(result.measurements[n].samples) for n in (OURS, name))
        if ours is None or theirs is None:
            found[name] = "rests on a single round"
        elif (uncertainty := math.hypot(ours, theirs)) > _MOST_UNCERTAINTY:
            found[name] = f"may be off by {uncertainty:.0%}"
    return found


def summarise(results: Sequence[Result]) -> list[Summary]:
    groups: dict[str, list[dict[str, float]]] = {}
    for result in results:
        if row := speedups(result):
            groups.setdefault(result.label.group, []).append(row | {FASTEST: min(row.values())})
    summaries = []
    for group, rows in groups.items():
        everywhere = [name for name in rows[0] if all(name in row for row in rows)]
        means = {name: geometric_mean(row[name] for row in rows) for name in everywhere}
        summaries.append(Summary(group, len(rows), means, min(row[FASTEST] for row in rows)))
    return summaries


def as_data(facts: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    summaries = [asdict(summary) for summary in summarise(results)]
    return _finite({"machine": facts, "results": [*map(_row, results)], "summary": summaries})


def from_data(data: dict[str, Any]) -> tuple[dict[str, Any], list[Result]]:
    """The inverse of `as_data`."""
    return data["machine"], [*map(_result, data["results"])]


def _row(result: Result) -> dict[str, Any]:
    return {
        "name": result.label.name,
        **asdict(result.label),
        "status": result.status,
        "remark": result.remark,
        "backends": result.backends,
        "check": result.verdict and asdict(result.verdict),
        "ceiling": result.ceiling and asdict(result.ceiling),
        "contenders": {name: asdict(m) for name, m in result.measurements.items()},
        "unavailable": result.unavailable,
        "too_noisy": doubts(result),
    }


def _result(row: dict[str, Any]) -> Result:
    return Result(
        Label(row["op"], row["case"], row["dtype"], row["size"], row.get("unit")),
        row["status"],
        row["remark"],
        row["backends"],
        row["check"] and _verdict(row["check"]),
        row["ceiling"] and Ceiling(**row["ceiling"]),
        {name: Measurement(**figures) for name, figures in row["contenders"].items()},
        row["unavailable"],
    )


def _verdict(check: dict[str, Any]) -> Verdict:
    comparisons = [Comparison(**_with_nan(fields)) for fields in check["comparisons"]]
    return Verdict(comparisons, check["size"], _with_nan(check["values"]))


def _with_nan(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: math.nan if value is None else value for name, value in fields.items()}


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity, which a wrong result's error may be."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
