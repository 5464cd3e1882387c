"""Results as Markdown that also reads well in a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastformer.bench import report
from fastformer.bench.runner import Measurement, Result
from fastformer.bench.workload import OURS

_LEGEND = """\
Times are medians of forward + backward (forward, decoding and search rows: forward alone; steps:
with the optimizer), ± their median deviation. Peak is the memory above the inputs (models: with
weights and optimizer state), and extra is the part beyond outputs and gradients. Speed-up is that
row's time over fastformer's."""
_HOST_LEGEND = """\
Host rows time forward + backward at a width where arithmetic vanishes (sentence: a forward pass at
MiniLM's size). Share is fastformer's time over that row's. Launches include torch's.
The +cuda and +triton rows are timed with kernels that do nothing, and checked on the CPU's."""

_NOISY = "TOO NOISY to trust; run these again on an idle machine, or with more --seconds"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first `text_columns` are aligned left, and the rest right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (w - 1) + ("-" if i < text_columns else ":") for i, w in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        pairs = enumerate(zip(cells, widths, strict=True))
        padded = (cell.ljust(w) if i < text_columns else cell.rjust(w) for i, (cell, w) in pairs)
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, (header, rule, *rows)))


def facts_text(facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    lines = facts | {"versions": versions}
    return "\n".join(f"- {name.replace('_', ' ')}: {value}" for name, value in lines.items())


def benchmark_text(facts: dict[str, Any], results: Sequence[Result]) -> str:
    timed = [result for result in results if result.measurements]
    sections = [facts_text(facts)]
    if timed:
        sections += [_timing_table(timed), _host_table(timed)]
        sections.append(_bullets("Ceilings", _ceilings(timed)))
        sections.append(_bullets("Throughput", _throughputs(timed)))
        sections += [_summary_table(timed), _bullets("Notes", _notes(timed))]
        losses = _bullets("fastformer is SLOWER", _losses(timed))
        compared = any(map(report.speedups, timed))
        sections.append(losses or ("No baseline was faster at any size." if compared else ""))
        sections.append(_bullets(_NOISY, _doubts(timed)))
    return "\n\n".join(filter(None, [*sections, *_outcome(results)]))


def check_text(facts: dict[str, Any], results: Sequence[Result]) -> str:
    header = ("workload", "back end", "result", "nearest its bound", "error", "bound")
    rows = []
    for result in results:
        worst = result.verdict and result.verdict.worst
        figures = (
            (worst.quantity, f"{worst.error:.1e}", f"{worst.bound:.1e}") if worst else [""] * 3
        )
        status = "FAILED" if result.status == "failed" else result.status
        rows.append((result.label.name, ", ".join(result.backends), status, *figures))
    return "\n\n".join(
        filter(None, [facts_text(facts), table(header, rows, 4), *_outcome(results)])
    )


def _timing_table(results: Sequence[Result]) -> str:
    header = ("workload", "contender", "ms", "±", "peak MiB", "extra", "of ceiling", "speed-up")
    rows = [row for r in results if not r.measurements[OURS].counts for row in _timing_rows(r)]
    return f"{table(header, rows, 2)}\n\n{_LEGEND}" if rows else ""


def _host_table(results: Sequence[Result]) -> str:
    header = ("workload", "contender", "ms", "±", "Python calls", "launches", "share")
    rows = []
    for result in results:
        for name, measured in result.measurements.items():
            if counts := measured.counts:
                label, share = ("", f"{1 / measured.speedup:.2f}")
                if name == OURS:
                    label, share = result.label.name, ""
                counted = (f"{counts[kind]:,}" for kind in ("python_calls", "launches"))
                rows.append((label, name, *_figures(measured)[:2], *counted, share))
    return f"{table(header, rows, 2)}\n\n{_HOST_LEGEND}" if rows else ""


def _timing_rows(result: Result) -> Iterator[tuple[str, ...]]:
    for name, measured in result.measurements.items():
        if name == OURS:
            label = f"{name} ({', '.join(result.backends)})"
            yield result.label.name, label, *_figures(measured), ""
        else:
            yield "", name, *_figures(measured), f"{measured.speedup:.2f}×"
    for name in result.unavailable:
        yield "", name, "n/a", "", "", "", "", ""


def _figures(measured: Measurement) -> tuple[str, ...]:
    sizes = (measured.peak_bytes, measured.bytes_beyond_results)
    return (
        _rounded(measured.seconds * 1000),
        "" if measured.spread is None else f"{measured.spread:.0%}",
        *("" if size is None else f"{size / 2**20:.0f}" for size in sizes),
        f"{measured.share_of_ceiling:.0%}" if measured.share_of_ceiling else "",
    )


def _rounded(figure: float) -> str:
    decimals = sum(figure < limit for limit in (100, 10, 1))
    return f"{figure:.{decimals}f}"


def _summary_table(results: Sequence[Result]) -> str:
    rows = []
    for summary in report.summarise(results):
        means = summary.speedups.copy()
        fastest = means.pop(report.FASTEST)
        each = ", ".join(f"{mean:.2f}× {name}" for name, mean in means.items())
        figures = (f"{fastest:.2f}×", f"{summary.worst:.2f}×", str(summary.sizes))
        rows.append((summary.group, each, *figures))
    header = ("workloads", "geometric mean of speed-ups", "over the fastest", "worst", "sizes")
    return table(header, rows, 2) if rows else ""


def _ceilings(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if ceiling := result.ceiling:
            scope = result.label.name if ceiling.unit == "B/s" else result.label.dtype
            yield f"{scope}: {ceiling.name}, {ceiling.rate / 1e9:.1f} G{ceiling.unit}"


def _throughputs(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if unit := result.label.unit:
            rates = {name: m.per_second for name, m in result.measurements.items() if m.per_second}
            each = ", ".join(f"{name} {_rounded(rate)}" for name, rate in rates.items())
            yield f"{result.label.name}, {unit} a second: {each}"


def _notes(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        values = result.verdict.values if result.verdict else {}
        checked = ", ".join(f"{name} {value:.5f}" for name, value in values.items())
        if note := "; ".join(filter(None, (result.remark, checked))):
            yield f"{result.label.name}: {note}"
        for name, reason in result.unavailable.items():
            yield f"{result.label.group}: {name} is n/a: {reason}"
        if result.measurements[OURS].peak_bytes is None:
            yield "peak memory on a CPU needs Linux, glibc and a writable /proc/self/clear_refs"


def _losses(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        for name, speedup in report.speedups(result).items():
            if speedup < 1:
                yield f"{result.label.name}: {speedup:.2f}× {name}"


def _doubts(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        for name, reason in report.doubts(result).items():
            yield f"{result.label.name}: {result.measurements[name].speedup:.2f}× {name} {reason}"


def _outcome(results: Sequence[Result]) -> list[str]:
    skipped: dict[str | None, dict[str, int]] = {}
    for result in results:
        if result.status == "skipped":
            counts = skipped.setdefault(result.remark, {})
            counts[result.label.group] = counts.get(result.label.group, 0) + 1
    left_out = (
        f"{', '.join(f'{count} of {group}' for group, count in counts.items())}: {reason}"
        for reason, counts in skipped.items()
    )
    failures = [f"{r.label.name}: {r.remark}" for r in results if r.status == "failed"]
    passed = sum(result.status == "passed" for result in results)
    return [
        _bullets("Left out", left_out),
        _bullets("FAILED", iter(failures)),
        f"Accuracy checks: {passed} passed, {len(failures)} failed.",
    ]


def _bullets(title: str, lines: Iterator[str]) -> str:
    bullets = [f"- {line}" for line in dict.fromkeys(lines)]
    return "\n".join([f"{title}:", *bullets]) if bullets else ""
