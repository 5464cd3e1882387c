"""Runs the notebook's cells on the CPU, with stand-ins for the card, pip and the downloads."""

import json
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

from fastformer.cli import main
from tests import manual
from tests.models.berts import build, save_with_tokenizer

CELLS = json.loads((manual.ROOT / "notebooks/old_gpus.ipynb").read_text(encoding="utf-8"))["cells"]
CODE = ["".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code"]


def run_cells(cells, shell):
    """As IPython does, but each `!` or `%` line is handed to `shell`."""
    namespace = {"shell": shell}
    for cell in cells:
        joined = cell.replace("\\\n", " ")
        exec(re.sub(r"(?m)^( *)[!%](.*)", lambda m: f"{m[1]}shell(f{m[2]!r})", joined), namespace)
    return namespace


def cells_between(first, last):
    start, end = (next(i for i, cell in enumerate(CODE) if text in cell) for text in (first, last))
    return CODE[start : end + 1]


def test_it_stores_no_output():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in CELLS)


def test_the_parser_takes_every_command():
    found = list(manual.commands(re.sub(r"(?m)^!", "", "\n".join(CODE))))
    assert {command for command, *_ in found} >= {"info", "check", "bench", "finetune-bert"}
    for arguments in found:
        manual.assert_parses(arguments)


@pytest.mark.parametrize(
    ("capability", "first_op_fails", "replaces_torch"),
    [(b"6.0\n", True, True), (b"6.0\n", False, False), (b"7.5\n", True, False)],
)
def test_installing(capability, first_op_fails, replaces_torch, monkeypatch):
    monkeypatch.setattr(subprocess, "check_output", lambda _: capability)
    monkeypatch.setattr(subprocess, "run", lambda a: subprocess.CompletedProcess(a, first_op_fails))
    lines = []
    run_cells(cells_between("SOURCE =", "{SOURCE}"), lines.append)
    assert any("whl/cu126" in line for line in lines) == replaces_torch
    source, extras = re.fullmatch(r'pip install "(.*)\[(.*)\]"', lines[-1]).groups()
    project = (manual.ROOT / "notebooks" / source / "pyproject.toml").read_text(encoding="utf-8")
    assert all(f"\n{extra} = [" in project for extra in extras.split(","))


@pytest.mark.parametrize(
    ("version", "expected"), [("2.9.1", ['pip install "cuda-bindings==12.*"']), ("2.10.0", [])]
)
def test_an_older_torch_gets_the_bindings(version, expected, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    lines = []
    run_cells([cell for cell in CODE if "cuda-bindings" in cell], lines.append)
    assert lines == expected


def test_fine_tuning_and_predicting(tmp_path, monkeypatch, capsys):
    def download(url, name):
        with zipfile.ZipFile(name, "w") as archive:
            for split in ("train", "dev"):
                archive.writestr(f"SST-2/{split}.tsv", "sentence\tlabel\ngood \t1\nbad \t0\n")
        return name, None

    def shell(line):
        (arguments,) = manual.commands(line)
        model = ["--model", "tiny"] if arguments[0] == "finetune-bert" else []
        assert main([*arguments, *model, "--device", "cpu"]) == 0

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("urllib.request.urlretrieve", download)
    save_with_tokenizer(build("BertForPreTraining"), Path("tiny"))
    run_cells(cells_between("urlretrieve", "predict"), shell)
    assert len(re.findall(r"(?m)^[01]\t\d\.\d+$", capsys.readouterr().out)) == 2


def test_accelerating_a_model():
    namespace = run_cells(CODE[-1:], shell=None)
    assert {call.op for call in namespace["calls"]} >= {"packed_attention", "feed_forward"}
    assert all(p.grad.isfinite().all() for p in namespace["model"].parameters())
