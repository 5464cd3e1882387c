"""What goes wrong in a run, from the command line."""

# ruff: noqa: F811 (the fixture is imported)

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastformer.models import folders
from fastformer.recipes import checkpoints
from fastformer.recipes.text_files import LONGEST_LINE
from tests.cli.training import FINETUNE, assert_refused, command, edit, labels, stored  # noqa: F401

PLAIN = "text,label\ngood cat,yes\nbad dog,no\ngood dog,yes\nbad cat,no\n"
TRAIN = "finetune-bert --model start --train x.csv --valid x.csv --out out"


def as_format_1(checkpoint):
    """As the first release wrote it."""
    state = stored(path := f"{checkpoint}/state.json")
    del state["crc32"], state["identity"]["task"], state["identity"]["rows with a label"]
    Path(path).write_text(json.dumps(state | {"format_version": 1}))


def test_ctrl_c_through_a_pipe_that_it_also_ends(command):
    Path("x.csv").write_text(PLAIN)
    line = "finetune-bert --model start --train x.csv --out out --device cpu --max-steps 99999"
    arguments = [sys.executable, "-m", "fastformer", *line.split(), "--save-every", "99999"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        seen = b""
        while b"tokens/s" not in seen:
            seen += (more := process.stdout.read1())
            assert more, seen
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    last = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert list(checkpoints.by_step(Path("out"))) == [last["step"]]


@pytest.mark.parametrize("save_every", [1, 100])
def test_the_advice_after_a_divergence_can_be_followed(command, save_every):
    line = f"{TRAIN} --max-steps 9 --warmup-steps 0 --save-every {save_every}"
    assert_refused(command(f"{line} --learning-rate 1e20", x_csv=PLAIN), "lower --learning-rate")
    assert command(f"{line} --learning-rate 0.01 --resume")[0] == 0
    command(f"{line} --learning-rate 0.01 --out whole")
    assert stored("out/run.json")["crc32"] == stored("whole/run.json")["crc32"]


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} --dtype fp16 --learning-rate 1e4 --max-steps 14",
        "finetune-bert --model start --train x.csv --out out --learning-rate 1e20 --max-steps 1",
        "pretrain-bert --model start --train x.csv --valid x.csv --out out --dtype fp16 "
        "--learning-rate 1e4 --max-steps 14",
    ],
)
def test_a_run_that_ends_with_broken_weights_is_an_error(command, line):
    assert_refused(command(line, x_csv=PLAIN), "diverged")
    assert not list(Path("out").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 32}, "word_embeddings.weight is [25, 16] in start, but [25, 32]"),
        ({"intermediate_size": 8}, "intermediate.dense.weight is [24, 16]"),
        ({"max_position_embeddings": 32}, "position_embeddings.weight is [16, 16]"),
        ({"num_hidden_layers": 3}, "layer.2."),
    ],
)
def test_weights_that_do_not_fit_their_config(command, changes, message):
    edit("start/config.json", **changes)
    for line in (TRAIN, "pretrain-bert --model start --train x.csv --out out"):
        assert_refused(command(line, x_csv=PLAIN), "do not fit its config.json", message)


def test_damaged_weights_are_never_predicted_from(command):
    command(f"{TRAIN} --max-steps 4 --save-every 2", x_csv=PLAIN)
    whole = command("predict out x.csv --scores")[1]
    for path in map(Path, ("out", "out/checkpoints/step-0000004")):
        weights = path / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
        assert_refused(command(f"predict {path} x.csv"), f"{weights} is damaged")
    assert command(f"{TRAIN} --max-steps 4 --save-every 2 --resume")[0] == 0
    assert command("predict out x.csv --scores")[1] == whole

    os.remove("out/run.json")  # an unfinished run
    os.truncate("out/checkpoints/step-0000004/model.safetensors", 100)
    _, out, err = command("predict out x.csv --scores")
    assert "step-0000004/model.safetensors is damaged" in err
    assert out == command("predict out/checkpoints/step-0000002 x.csv --scores")[1]


def test_scores_that_are_not_finite_give_no_label(command):
    command(f"{TRAIN} --max-steps 1", x_csv=PLAIN)
    weights = folders.read_tensors(Path("out/model.safetensors"))
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("run.json", "checkpoints"))
    broken = weights | {"classifier.bias": torch.full([2], torch.nan)}
    folders.write_tensors(Path("copy/model.safetensors"), broken)
    assert_refused(command("predict copy x.csv"), "not finite")


def test_a_run_from_before_there_were_tasks_keeps_its_classes(command):
    """Scores, markers and totals were all classes."""
    line = f"{TRAIN} --max-steps 4 --save-every 2"
    text = "text,label\ncat,0.5\ndog,1.5\nanna,NA\nTotal,2\n"
    command(f"{line} --task classification --no-label none", x_csv=text.replace("Total", "paris"))
    assert labels() == ["0.5", "1.5", "2", "NA"]
    expected = stored("out/run.json")["crc32"]
    shutil.rmtree("out/checkpoints/step-0000004")
    as_format_1("out/checkpoints/step-0000002")
    assert_refused(command(f"{line} --resume --task regression"), "started as a classification")
    for _ in range(2):
        assert command(f"{line} --resume")[0] == 0
        assert stored("out/run.json")["crc32"] == expected


def test_a_resumed_run_keeps_its_task_and_its_rows(command):
    line, text = f"{TRAIN} --max-steps 1 --resume", "text,label\ncat,1\ndog,2\nanna,3\n"
    command(f"{line} --task regression", x_csv=text)
    assert "Regression" in command(line)[2]
    assert_refused(command(f"{line} --task classification"), "started with task regression")
    assert_refused(command(f"{line} --no-label 3"), "started with rows with a label 3, not 2")


def test_a_line_past_the_limit_is_refused(command):
    command(f"{TRAIN} --max-steps 1", x_csv=PLAIN)
    Path("x.txt").write_text("a cat\n" + "a cat sat " * 1_000_000)
    for line in ("predict out x.txt", "pretrain-bert --train x.txt --preset tiny --out new"):
        assert_refused(command(line), f"line 2: longer than the limit of {LONGEST_LINE:,}")


def test_weight_decay(command):
    line = f"{FINETUNE} --train x.csv --learning-rate 0.1"
    command(f"{line} --weight-decay 0", x_csv=PLAIN)
    command(f"{line} --weight-decay 2 --out decayed")
    start, plain, decayed = (
        folders.read_tensors(Path(name, "model.safetensors"))["bert.pooler.dense.weight"]
        for name in ("start", "out", "decayed")
    )
    torch.testing.assert_close(plain - decayed, 0.1 * 2 * start)


def test_the_best_checkpoint_is_the_result(command):
    """The validation labels are the opposite, so training makes the model worse."""
    line = "finetune-bert --model start --train x.csv --out out --epochs 30 --learning-rate 0.02"
    opposite = PLAIN.replace("yes", "?").replace("no", "yes").replace("?", "no")
    assert_refused(command(f"{line} --keep-best", x_csv=PLAIN), "needs validation data")
    line += " --valid y.csv --keep-best"
    assert_refused(command(f"{line} bleu", y_csv=opposite), "one of accuracy, f1, macro_f1")
    assert not Path("out").exists()
    best = json.loads(command(line)[1])["valid_accuracy"]
    rows = [json.loads(row) for row in Path("out/metrics.jsonl").read_text().splitlines()]
    logged = {row["step"]: row["valid_accuracy"] for row in rows if "valid_accuracy" in row}
    assert list(logged) == list(range(1, 31))
    assert best == max(logged.values()) == logged[stored("out/run.json")["best_step"]] > logged[30]
    given = command("predict out y.csv")[1].split()
    assert 25 * sum(a == b for a, b in zip(given, ["no", "yes"] * 2, strict=True)) == best
    other = command(f"{line} --resume", y_csv=PLAIN)
    assert_refused(other, "started with --keep-best on validation data")
