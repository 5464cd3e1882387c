"""The loop, on a task that takes no time."""

import json
import math
import os
import signal
from dataclasses import replace

import pytest
import torch
from torch import nn

from fastformer.models import folders
from fastformer.recipes import checkpoints
from fastformer.recipes.run import Run
from fastformer.recipes.settings import Settings
from fastformer.recipes.task import Task
from fastformer.recipes.text_files import InputError
from fastformer.recipes.training import train

SETTINGS = Settings(learning_rate=0.01, warmup_steps=3, max_steps=16, save_every=2, average=3)
ROWS = torch.linspace(-1, 1, 44).view(11, 4).sin()


class Regression(Task):
    def __init__(self, run, dropout=0.5, during=None):
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        if run.checkpoint:
            self.model.load_state_dict(weights(run.checkpoint))
        self.during, self.calls = during or {}, 0

    def batches(self, epoch):
        order = torch.randperm(11, generator=torch.Generator().manual_seed(epoch)).tolist()
        return [order[:5], order[5:10], order[10:]]

    def tokens(self, example):
        return 1 + example

    def inputs(self, part, batch):
        return {"rows": ROWS[part], "share": torch.tensor(1 / len(batch))}

    def loss(self, model, share, rows):
        self.calls += 1
        extra = self.during.get(self.calls, lambda: 0)() or 0
        return (model(rows).float() - 1).square().sum() * share + extra

    def validate(self):
        return {"loss": (self.model(ROWS).float() - 1).square().mean().item()}

    def save(self, folder):
        folders.write_model(folder, {}, self.model.state_dict())


def fit(folder, dropout=0.5, during=None, **changes):
    with Run(folder, replace(SETTINGS, **changes)) as run:
        return train(Regression(run, dropout, during), run)


def weights(folder):
    return folders.read_tensors(folder / folders.WEIGHTS)


def assert_same(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def log(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def crash():
    raise SystemError


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_and_resuming_gives_the_same_weights(tmp_path, number, dtype):
    fit(tmp_path / "whole", dtype=dtype)
    usual = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", during={13: lambda: os.kill(os.getpid(), number)}, dtype=dtype)
    assert signal.getsignal(number) is usual
    assert checkpoints.newest_model(tmp_path / "broken").name == "step-0000013"
    fit(tmp_path / "broken", resume=True, dtype=dtype)
    assert_same(tmp_path / "whole", tmp_path / "broken")
    assert checkpoints.newest_model(tmp_path / "broken") == tmp_path / "broken"


def test_a_repeated_sigterm_still_saves(tmp_path):
    """A scheduler signals every process, and torchrun then passes its own signal on."""

    def terminate():
        for _ in range(2):
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, during={3: terminate})
    assert max(checkpoints.by_step(tmp_path)) == 3


def test_running_out_of_time_before_the_rate_decays_is_reported(tmp_path, capsys):
    fit(tmp_path, max_minutes=1e-9)
    assert "Time ran out at step 1 of 16" in capsys.readouterr().err


def test_resuming_after_a_crash_logs_no_step_twice(tmp_path):
    fit(tmp_path / "whole", save_every=6)
    with pytest.raises(SystemError):
        fit(tmp_path / "broken", during={12: crash}, save_every=6)
    with open(tmp_path / "broken/metrics.jsonl", "a") as torn:
        torn.write('{"step": 1')
    fit(tmp_path / "broken", resume=True, save_every=6)
    assert_same(tmp_path / "whole", tmp_path / "broken")
    whole, broken = ([row["step"] for row in log(tmp_path / n)] for n in ("whole", "broken"))
    assert whole == broken == [10, 16, 16]


def test_a_finished_run_can_be_extended_or_repeated(tmp_path):
    fit(tmp_path / "whole", schedule="inverse_sqrt")
    for steps in (13, 16, 16):
        fit(tmp_path / "parts", schedule="inverse_sqrt", max_steps=steps, resume=True)
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    fit(tmp_path / "whole", save_every=4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():  # room for the weights, and none for the optimizer
        resource.setrlimit(resource.RLIMIT_FSIZE, (700, limits[1]))

    def fit_quietly():  # the captured output is a file too
        try:
            with open(os.devnull, "w") as null, pytest.MonkeyPatch.context() as patch:
                patch.setattr("sys.stderr", null)
                fit(tmp_path / "full", during={5: fill}, save_every=4)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(OSError, match=r"cannot write .*optimizer"):
        fit_quietly()
    assert os.listdir(tmp_path / "full/checkpoints") == ["step-0000004"]
    fit(tmp_path / "full", resume=True, save_every=4)
    assert_same(tmp_path / "whole", tmp_path / "full")


def test_the_result_is_the_mean_of_the_last_checkpoints(tmp_path):
    metrics = fit(tmp_path)
    kept = checkpoints.by_step(tmp_path)
    assert list(kept) == log(tmp_path)[-1]["averaged_steps"] == [12, 14, 16]
    assert [(path / checkpoints.OPTIMIZER).exists() for path in kept.values()] == [0, 1, 1]
    for name, tensor in weights(tmp_path).items():
        torch.testing.assert_close(tensor, sum(weights(p)[name] for p in kept.values()) / 3)
    assert metrics == {"valid_loss": log(tmp_path)[-1]["valid_loss"]}
    assert {path.suffix for path in kept[16].iterdir()} == {".json", ".safetensors"}


def test_early_checkpoints_are_not_averaged(tmp_path):
    fit(tmp_path, max_steps=5)
    assert log(tmp_path)[-1]["averaged_steps"] == [4, 5]


def test_accumulation_gives_the_whole_batch_s_update(tmp_path):
    fit(tmp_path / "whole", dropout=0, clip_norm=0.5)
    fit(tmp_path / "parts", dropout=0, clip_norm=0.5, micro_batch_tokens=7)
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "parts"))
    assert log(tmp_path / "parts")[0]["loss"] == pytest.approx(log(tmp_path / "whole")[0]["loss"])


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({"max_steps": None, "epochs": 2}, 6), ({"epochs": 9}, 16), ({"max_minutes": 1e-9}, 1)],
)
def test_the_first_limit_ends_the_run(tmp_path, limits, steps):
    fit(tmp_path, **limits)
    assert folders.read_json(tmp_path / "run.json")["step"] == steps


def test_schedules():
    paper = Settings(learning_rate=(512 * 4000) ** -0.5, warmup_steps=4000, schedule="inverse_sqrt")
    for step in (1, 4000, 90_000):
        expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert paper.rate_at(step, 100_000) == pytest.approx(expected)
    rates = [Settings(learning_rate=90).rate_at(step, 100) for step in (5, 10, 56, 100)]
    assert rates == pytest.approx([45, 90, 45, 1])


def test_divergence_stops_the_run_and_saves_nothing_bad(tmp_path):
    with pytest.raises(InputError, match="diverged at step 6"):
        fit(tmp_path, during={6: lambda: math.nan})
    assert max(checkpoints.by_step(tmp_path)) == 4


def test_nothing_is_overwritten_by_accident(tmp_path):
    fit(tmp_path / "run", max_steps=2)
    (tmp_path / "notes").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder, changes, message in (
        (tmp_path / "run", {}, "already holds a run, at step 2"),
        (tmp_path / "run", {"resume": True, "seed": 1}, "started with seed 0, not 1"),
        (tmp_path / "run/checkpoints/step-0000002", {"resume": True}, "no checkpoint to resume"),
        (tmp_path, {}, "holds notes"),
        (tmp_path / "notes", {}, "is a file"),
    ):
        with pytest.raises(InputError, match=message):
            fit(folder, **changes)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_two_runs_cannot_share_a_folder(tmp_path):
    def intrude():
        with pytest.raises(InputError, match="another process is training"):
            fit(tmp_path, resume=True)

    fit(tmp_path, during={1: intrude, 4: intrude})


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path):
    with pytest.raises(SystemError):
        fit(tmp_path, during={1: crash})
    assert fit(tmp_path)["valid_loss"] < 1
