import gzip
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastformer.cli import main
from fastformer.models import folders

ENGLISH = ["A dog runs.", "Two men are sitting here.", "The big street", "Hello!", "A child sings."]
GERMAN = ["Ein Hund läuft.", "Hier sitzen zwei Männer.", "Die große Straße", "Hallo!", "Kinder"]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "en").write_bytes("\r\n".join(ENGLISH * 2).encode("utf-16"))
    (folder / "de").write_bytes(gzip.compress("\n".join(GERMAN * 2).encode()))
    files = ["--source", str(folder / "en"), "--target", str(folder / "de")]
    rates = ["--learning-rate", "0.001", "--warmup-steps", "10"]
    return ["train-translation", *files, "--preset", "tiny", "--dtype", "fp32", *rates]


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    valid = ["--valid-source", command[2], "--valid-target", command[4]]
    assert main([*command, *valid, "--out", str(out), "--max-steps", "40", "--dropout", "0"]) == 0
    return out


def weights(folder):
    return folders.read_tensors(folder / folders.WEIGHTS)


def test_the_log_shows_learning(trained):
    rows = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    assert rows[0]["loss"] > rows[-2]["loss"]
    assert rows[0]["tokens_per_second"] > 0
    assert rows[-1]["valid_bleu"] == pytest.approx(100)


def test_one_line_comes_out_for_each_that_goes_in(run, trained, tmp_path, monkeypatch):
    lines = ["", ENGLISH[1].replace(" ", "\u2028"), " \t", ENGLISH[3], ENGLISH[0], ""]
    expected = "".join(f"{line}\n" for line in ["", GERMAN[1], "", GERMAN[3], GERMAN[0], ""])
    data = "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig")
    (tmp_path / "input").write_bytes(data)
    assert run("translate", str(trained), str(tmp_path / "input")) == (0, expected, "")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    checkpoint = trained / "checkpoints/step-0000040"
    assert run("translate", str(checkpoint), "--num-beams", "1") == (0, expected, "")


def test_the_n_best_come_with_scores(run, trained, tmp_path):
    (path := tmp_path / "input").write_text(f"{ENGLISH[0]}\n\n{ENGLISH[3]}\n")
    rows = [
        line.split("\t")
        for line in run("translate", str(trained), str(path), "--n-best=2")[1].splitlines()
    ]
    assert [text for text, _ in rows[::2]] == [GERMAN[0], "", GERMAN[3]]
    assert 0 >= float(rows[0][1]) > float(rows[1][1])
    assert "--num-beams" in run("translate", str(trained), "--n-best=3", "--num-beams=2")[2]


def test_sampling_repeats_with_a_seed(run, command, trained):
    line = "translate", str(trained), command[2], "--max-new-tokens=6"
    first, again, other = (run(*line, "--temperature=5", f"--seed={seed}")[1] for seed in (1, 1, 2))
    assert first == again != other
    assert run(*line, "--top-k=1")[1] == run(*line, "--num-beams=1")[1]
    assert "--seed needs --sample" in run(*line, "--seed=1")[2]


def test_other_positions_and_embeddings(run, command, tmp_path):
    out, train = (
        str(tmp_path / "out"),
        [*command, "--max-steps=1", "--resume", "--separate-embeddings"],
    )
    status, _, err = run(*train, "--out", out, "--positions=learned", "--max-positions=5")
    assert (status, "longer than 5 tokens" in err) == (0, True)
    assert {"source_embedding.weight", "target_positions.weight"} < weights(Path(out)).keys()
    assert "line 2: longer than the limit of 5 tokens" in run("translate", out, command[2])[2]
    assert (
        "with positions learned, not rotary" in run(*train, "--out", out, "--positions=rotary")[2]
    )
    assert "needs --positions learned" in run(*train, "--out", out, "--max-positions=5")[2]


def test_translations_that_are_cut_short_are_counted(run, command, trained):
    status, out, err = run("translate", str(trained), command[2], "--max-new-tokens", "2")
    assert (status, out.splitlines()[0]) == (0, "Ein Hund")
    assert "8 of the translations reached the length limit" in err


def test_resuming_gives_the_weights_of_an_unbroken_run(run, command, tmp_path):
    command = [*command, "--batch-tokens", "20", "--resume", "--out"]
    for name, steps in (("whole", "5"), ("parts", "2"), ("parts", "5")):
        assert run(*command, str(tmp_path / name), "--max-steps", steps)[0] == 0
    whole, parts = weights(tmp_path / "whole"), weights(tmp_path / "parts")
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    status, _, err = run(*command, str(tmp_path / "parts"), "--target", command[2])
    assert status == 1
    assert "started with target text" in err


def test_two_processes_match_one(run, command, tmp_path):
    """Parts differ in size, and one batch has a single pair, which leaves a process idle."""
    command = [*command, "--dropout", "0", "--batch-tokens", "42", "--max-steps", "4"]
    command += ["--learning-rate", "1e-6"]
    assert run(*command, "--out", str(tmp_path / "one"))[0] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1", "-m", "fastformer"]
    split = ["--micro-batch-tokens", "20", "--out", str(tmp_path / "two")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*torchrun, *command, *split], env=environment, check=True, timeout=300)
    # Adam's moments show the gradients' scale, which its update would hide.
    one, two = (tmp_path / name / "checkpoints/step-0000004" for name in ("one", "two"))
    for name in ("optimizer.safetensors", "model.safetensors"):
        expected = folders.read_tensors(one / name)
        torch.testing.assert_close(folders.read_tensors(two / name), expected, rtol=1e-3, atol=2e-6)
    losses = [json.loads((p.parents[1] / "metrics.jsonl").read_text())["loss"] for p in (one, two)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--source", __file__], 1, "lines and"),
        (["--source", "absent.en"], 1, "cannot read absent.en"),
        (["--valid-source", __file__], 2, "go together"),
        (["--vocab-size", "100"], 2, "at least 259"),
        (["--max-steps", "0"], 2, "must be a positive integer"),
        (["--max-length", "1"], 1, "no pair is usable"),
    ],
)
def test_bad_input_leaves_nothing_behind(run, command, tmp_path, options, status, message):
    result = run(*command, "--out", str(tmp_path / "out"), *options)
    assert result[0] == status
    assert message in result[2]
    assert not (tmp_path / "out").exists()


def test_running_out_of_memory_names_the_remedy(run, command, tmp_path, monkeypatch):
    def exhaust(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("fastformer.models.Transformer.forward", exhaust)
    status, _, err = run(*command, "--out", str(tmp_path))
    assert status == 1
    assert "lower --micro-batch-tokens" in err


def test_translate_needs_a_model(run, tmp_path):
    status, _, err = run("translate", str(tmp_path))
    assert status == 1
    assert "holds no model" in err


def test_the_heat_map_example(trained, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    example = str(Path(__file__).parents[2] / "examples/attention_heat_maps.py")
    picture = tmp_path / "attention.svg"
    monkeypatch.setattr(sys, "argv", [example, str(trained), ENGLISH[0], str(picture)])
    runpy.run_path(example, run_name="__main__")
    assert capsys.readouterr().out == f"{GERMAN[0]}\n"
    assert "läuft" in picture.read_text(encoding="utf-8")
