import json
import math
from dataclasses import replace

import pytest
import torch

from fastformer.bench import chart, report, runner, tables, timing
from fastformer.bench.accuracy import Comparison
from fastformer.bench.attention import Attention
from fastformer.bench.ceilings import Ceiling
from fastformer.bench.workload import OURS, Verdict

FACTS = {"cpu": "Some CPU", "threads": 2, "versions": {"torch": "2.13"}}
SMALL, LARGE = (Attention("unmasked", torch.float32, 1, 1, length, 8) for length in (4, 8))


@pytest.fixture
def results(monkeypatch):
    rounds = [
        {OURS: [1, 2, 3], "sdpa": [16], "plain": [4]},
        {OURS: [2], "sdpa": [1], "plain": [16]},
    ]
    monkeypatch.setattr(timing, "time_in_turn", lambda *_: rounds.pop(0))
    monkeypatch.setattr(runner, "ceiling", lambda *_: Ceiling("peak", LARGE.flops, "FLOP/s"))
    return [runner.benchmark(workload, torch.device("cpu"), 0) for workload in (SMALL, LARGE)]


def test_figures_follow_from_the_samples(results):
    ours = results[0].measurements[OURS]
    assert (ours.seconds, ours.spread, ours.share_of_ceiling) == (2, 0.5, 1 / 8)
    (summary,) = report.summarise(results)
    assert summary.speedups == pytest.approx({"sdpa": 2, "plain": 4, "fastest": 1})
    assert (summary.sizes, summary.worst) == (2, 0.5)


def test_rows_of_a_dtype_share_the_highest_peak_measured(results):
    copy = replace(results[0], ceiling=Ceiling("copy", 1e30, "B/s"))
    half = replace(results[0], label=replace(results[0].label, dtype="bf16"), measurements={})
    half.ceiling = Ceiling("peak", 1e30, "FLOP/s")
    results[1].ceiling = Ceiling("peak", 4 * LARGE.flops, "FLOP/s")
    runner.share_highest_peaks([*results, copy, half])
    assert results[0].ceiling == results[1].ceiling == Ceiling("peak", 4 * LARGE.flops, "FLOP/s")
    assert [r.measurements[OURS].share_of_ceiling for r in results] == [1 / 32, 1 / 2]


def test_a_loss_is_shown(results):
    text = tables.benchmark_text(FACTS, results)
    assert f"fastformer is SLOWER:\n- {LARGE.name}: 0.50× sdpa\n" in text
    assert "Some CPU" in text
    assert "SLOWER" not in tables.benchmark_text(FACTS, results[:1])


@pytest.mark.parametrize(
    ("ours", "theirs", "doubt"),
    [
        ([99, 100, 101, 500, 100], [400, 404, 396], None),
        ([90, 100, 110], [400, 400, 400], "may be off by 21%"),
        ([100, 100, 100], [360, 400, 440], "may be off by 21%"),
        ([90, 100, 110] * 9, [400] * 27, None),
        ([100], [400], "rests on a single round"),
    ],
)
def test_a_noisy_run_is_named(results, ours, theirs, doubt):
    row = results[0].measurements
    del row["sdpa"]
    row[OURS], row["plain"] = (
        replace(row[OURS], samples=ours),
        replace(row["plain"], samples=theirs),
    )
    text = tables.benchmark_text(FACTS, results[:1])
    assert ("TOO NOISY" in text) == (f"- {SMALL.name}: 2.00× plain {doubt}" in text) == bool(doubt)
    assert through_json(results)["results"][0]["too_noisy"].get("plain") == doubt


def test_a_baseline_that_missed_a_size_has_no_mean(results):
    del results[1].measurements["sdpa"]
    assert report.summarise(results)[0].speedups == pytest.approx({"plain": 4, "fastest": 4})


def through_json(results):
    return json.loads(json.dumps(report.as_data(FACTS, results), allow_nan=False))


def test_a_saved_report_loads_as_it_was(results):
    assert report.from_data(through_json(results)) == (FACTS, results)


def test_an_error_that_is_not_a_number_still_fails_when_loaded(results):
    results[0].verdict = Verdict([Comparison("loss", math.nan, 1)], "1", {"our loss": math.nan})
    _, (loaded, _) = report.from_data(through_json(results))
    assert not loaded.verdict.passed


def test_a_report_without_throughput_fields_loads(results):
    data = through_json(results)
    for row in data["results"]:
        del row["unit"]
        for figures in row["contenders"].values():
            del figures["per_second"]
    assert report.from_data(data) == (FACTS, results)


def test_the_chart_shows_the_strongest_baseline_at_each_length(results):
    pytest.importorskip("matplotlib")
    for result, peaks in zip(results, ([1, 3, 5], [2, None, 9]), strict=True):
        for (name, measured), peak in zip(result.measurements.items(), peaks, strict=True):
            result.measurements[name] = replace(measured, peak_bytes=peak and peak * 2**20)
    figure = chart.draw(FACTS, results[::-1])
    speed, memory = ([line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes)
    assert speed[0] == [[4, 2], [8, 0.5]]
    assert memory[:2] == [[[4, 1], [8, 2]], [[4, 3], [8, 9]]]
    assert "Some CPU" in figure.get_suptitle()
