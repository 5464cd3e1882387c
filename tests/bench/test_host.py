"""The host workloads count what runs, and their idle kernels stay in their own process."""

import json

import pytest
import torch
import torch.nn.functional as F

from fastformer.bench import counting, host, report, runner, stand_ins, tables
from fastformer.bench.steps import STOCK
from fastformer.bench.workload import OURS

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("run", "launches"),
    [
        (lambda x: x.T.unflatten(0, (2, 2))[0].new_empty(3), 0),
        (lambda x: x.half(), 1),
        (lambda x: x.T.reshape(-1), 1),
        (lambda x: torch.zeros_like(x), 1),
        (lambda x: F.linear(x, x, x[0]), 1),
        (lambda x: (x + 1).relu().sum(0), 3),
        (lambda x: torch._foreach_add_([x, x, x], 1), 1),
        (lambda x: stand_ins.idle_kernel(), 1),
    ],
)
def test_launches_are_those_that_a_card_would_make(run, launches):
    x = torch.ones(4, 4)
    assert counting.count(lambda: run(x), CPU)["launches"] == launches


def test_python_calls_are_counted():
    def descend(depth):
        return depth and descend(depth - 1)

    assert counting.count(lambda: descend(9), CPU)["python_calls"] == 11


@pytest.mark.parametrize("path", ["cuda", "cpu"])
def test_a_launch_path_is_measured_and_reported(path):
    workload = host.HostStep(f"transformer+{path}", torch.float16)
    if reason := workload.obstacle():
        pytest.skip(reason)
    result = runner.benchmark(workload, CPU, seconds=0)
    assert result.status == "passed", result.remark
    ours, stock = (result.measurements[name].counts for name in (OURS, STOCK))
    assert ours["launches"] > ours["own_launches"] >= 2 * 18  # both passes of each attention
    assert stock["launches"] > stock["own_launches"] == 0
    assert torch.ones(()).is_cpu

    facts = {"versions": {}}
    text = tables.benchmark_text(facts, [result])
    assert f"{stock['python_calls']:,}" in text
    saved = json.loads(json.dumps(report.as_data(facts, [result])))
    assert tables.benchmark_text(*report.from_data(saved)) == text


@pytest.mark.parametrize("model", host.BERTS)
def test_a_sentence_is_checked_against_stock(model, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(host, "_MINILM", {"num_hidden_layers": 1, "hidden_size": 24})
    workload = host.Sentence(f"{model}+sentence", torch.float32)
    result = runner.check(workload, CPU)
    assert (result.status, result.backends) == ("passed", ["cpu"])
