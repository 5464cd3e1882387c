import json
import subprocess
import sys

import pytest
import torch

import fastformer as ff
from fastformer.backends.samples import sample
from fastformer.bench import catalog, chart, runner
from fastformer.bench.attention import Attention
from fastformer.bench.layers import RowWise

BENCH = ("bench", "--device", "cpu", "--seconds", "0")


@pytest.fixture
def tiny_catalog(monkeypatch):
    plan = {
        Attention("dropout", torch.float32, 1, 2, 24, 8, dropout_p=0.1): None,
        Attention("dropout", torch.bfloat16, 1, 2, 24, 8, dropout_p=0.1): "too slow here",
        Attention("dropout", torch.float32, 1, 2, 48, 8, dropout_p=0.1): None,
        RowWise.of("add_layer_norm", sample("no-dropout", 8, 16), torch.float32): None,
    }
    monkeypatch.setattr(catalog, "benchmarks", lambda *_: plan)


@pytest.mark.usefixtures("tiny_catalog")
def test_the_report_has_every_part(run):
    status, out, err = run(*BENCH)
    assert status == 0
    parts = ("fastformer (cpu)", "sdpa", "plain", "FMA peak", "copy bandwidth", "too slow here")
    for part in (*parts, torch.__version__, "3 passed, 0 failed"):
        assert part in out
    assert "0/3" in err


@pytest.mark.usefixtures("tiny_catalog")
def test_options_reach_the_run(run):
    status, out, _ = run(*BENCH, "att*fp32*24", "--json", "--backend=reference", "--without=plain")
    (row,) = json.loads(out)["results"]
    assert status == 0
    assert (row["name"], row["backends"]) == ("attention/dropout/fp32/1x2x24x8", ["reference"])
    assert list(row["contenders"]) == ["fastformer", "sdpa"]


@pytest.mark.usefixtures("tiny_catalog")
def test_a_wrong_result_is_not_timed(run, monkeypatch):
    right = ff.add_layer_norm

    def wrong(*args, **kwargs):
        print("chatter")
        return right(*args, **kwargs) * torch.nan

    monkeypatch.setattr(ff, "add_layer_norm", wrong)
    status, out, _ = run(*BENCH, "--json", "add_layer_norm")
    (row,) = json.loads(out, parse_constant=pytest.fail)["results"]
    assert (status, row["status"], row["contenders"]) == (1, "failed", {})


def test_list_follows_patterns_and_dtypes(run):
    status, out, _ = run(*BENCH, "--list", "--dtype", "fp16", "feed_*relu", "causal*x512x")
    assert status == 0
    assert out.split() == [
        "attention/causal/fp16/4x12x512x64",
        "feed_forward/relu+dropout/fp16/4096x512x2048",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nonesuch"], "no workload matches 'nonesuch'"),
        (["--dtype", "fp8"], "--dtype"),
        (["--device", "cuda:99"], "--device cuda:99 is not available"),
        (["--device", "toaster"], "--device toaster is not available"),
        (["--threads", "0"], "--threads must be"),
        (["--seconds", "nan"], "--seconds must be"),
        (["--without", "fastformer"], "the baselines here are"),
        (["--data", "nowhere"], "nowhere holds neither train.tsv"),
        (["--data", ".", "--quick"], "--quick leaves out"),
        (["--source", "a"], "go together"),
        (["--source", "a", "--target", "b", "--quick"], "--quick leaves out"),
        (["--source", "nowhere", "--target", "b"], "cannot read nowhere"),
        (["--plot", "chart.jpeg"], "must end in .png, .svg, .pdf"),
        (["--plot", "chart.png", "--list"], "takes no --plot"),
        (["--load", "report.json"], "takes no --device"),
    ],
)
def test_bad_arguments_name_their_cause(run, arguments, cause):
    status, out, err = run(*BENCH, *arguments)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.fixture
def drawing(tiny_catalog, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("drawing")
def test_a_saved_report_gives_the_tables_and_the_chart_without_timing(run, monkeypatch, tmp_path):
    status, saved, _ = run(*BENCH, "--json", "--plot", "timed.PNG")
    assert status == 0
    assert (tmp_path / "timed.PNG").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "report.json").write_text(saved, encoding="utf-16")  # as PowerShell's > does

    monkeypatch.setattr(runner, "benchmark", pytest.fail)
    assert run("bench", "--load", "report.json", "--json")[:2] == (0, saved)
    status, out, _ = run("bench", "--load", "report.json", "--plot", "loaded.svg", "attention")
    assert status == 0
    assert "attention/dropout/fp32/1x2x48x8 | fastformer (cpu)" in out
    assert "add_layer_norm" not in out
    assert "dropout" in (tmp_path / "loaded.svg").read_text(encoding="utf-8")
    for arguments, cause in ((["nonesuch"], "no workload"), (["x24x", "--plot=a.png"], "lengths")):
        status, out, err = run("bench", "--load", "report.json", *arguments)
        assert (status, out) == (2, "")
        assert cause in err


@pytest.mark.parametrize("text", [None, "", "| a table |", "[]", '{"machine": {}, "results": []}'])
def test_a_file_that_is_no_report_is_refused(run, tmp_path, text):
    path = tmp_path / "report.json"
    if text is not None:
        path.write_text(text)
    status, out, err = run("bench", "--load", str(path))
    assert (status, out) == (2, "")
    assert ("No such file" if text is None else f"{path} is no report") in err


@pytest.mark.usefixtures("drawing")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--plot", "nowhere/chart.png"], "No such file"),
        (["--plot", "folder.png"], "Is a directory"),
        (["--plot", "new.png", "add_layer_norm"], "two lengths"),
        (["--plot", "old.png", "x24x"], "two lengths"),
        (["--plot", "new.png", "--without=sdpa", "--without=plain"], "beside a baseline"),
    ],
)
def test_a_chart_that_cannot_be_made_stops_the_run_before_it_starts(
    run, monkeypatch, tmp_path, arguments, cause
):
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "old.png").write_text("kept")
    monkeypatch.setattr(runner, "benchmark", pytest.fail)
    status, out, err = run(*BENCH, *arguments)
    assert (status, out) == (2, "")
    assert cause in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.png", "old.png"]
    assert (tmp_path / "old.png").read_text() == "kept"


def test_a_missing_matplotlib_names_the_extra(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr(runner, "benchmark", pytest.fail)
    status, _, err = run(*BENCH, "--plot", str(tmp_path / "chart.png"))
    assert status == 2
    assert "fastformer[plot]" in err


@pytest.mark.usefixtures("drawing")
def test_a_failure_to_draw_does_not_cost_the_report(run, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(chart, "draw", fail)
    status, out, err = run(*BENCH, "attention", "--plot", "chart.png")
    assert status == 1
    assert "2 passed" in out
    assert "could not draw chart.png: the disk is full" in err


def test_quick_needs_only_the_core_dependencies():
    program = (
        "import runpy, sys; sys.modules.update(numpy=None, transformers=None, matplotlib=None); "
        "runpy.run_module('fastformer', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, *BENCH, "--quick", "--json", "padding*fp32/8x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["results"]
    assert (row["status"], row["backends"]) == ("passed", ["cpu"])
    assert len(row["contenders"]["fastformer"]["samples"]) >= 3
