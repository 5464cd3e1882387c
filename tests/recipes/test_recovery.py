"""The loop loses no work, and resumes from nothing that is broken."""

import errno
import io
import json
import math
import os
import shutil
import signal
from itertools import product

import pytest
import torch

from fastformer.models import folders
from fastformer.recipes import checkpoints
from fastformer.recipes.text_files import InputError
from tests.recipes.test_training import Regression, assert_same, crash, fit, log, weights


def as_format_1(run):
    for checkpoint in checkpoints.by_step(run).values():
        state = json.loads((path := checkpoint / "state.json").read_text())
        assert state["format_version"] == 2
        del state["crc32"]
        path.write_text(json.dumps(state | {"format_version": 1}))


def test_a_terminal_that_hangs_up(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        is_gone = False

        def write(self, text):
            if self.is_gone:
                raise OSError(errno.EIO, "Input/output error")

    def hang_up():
        Terminal.is_gone = True
        signal.raise_signal(signal.SIGHUP)

    monkeypatch.setattr("sys.stderr", Terminal())
    usual = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path / "run", during={5: hang_up})
        assert max(checkpoints.by_step(tmp_path / "run")) == 5
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
        assert fit(tmp_path / "nohup", during={5: hang_up}, validate_every=1)
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_a_lower_rate_goes_on_from_the_last_checkpoint_after_a_divergence(tmp_path, capsys):
    with pytest.raises(InputError, match="add --resume, with a lower --learning-rate"):
        fit(tmp_path, during={8: lambda: math.nan})
    fit(tmp_path, resume=True, learning_rate=0.001, warmup_steps=10)
    err = capsys.readouterr().err
    assert "learning_rate 0.001, in place of 0.01" in err
    assert "step-0000006" in err
    assert log(tmp_path)[0]["learning_rate"] == pytest.approx(0.001)
    with pytest.raises(InputError, match=r"started with learning_rate 0\.001"):
        fit(tmp_path, resume=True, learning_rate=0.0001, warmup_steps=10)


def test_format_1_takes_a_lower_rate_only(tmp_path):
    fit(tmp_path, max_steps=4)
    as_format_1(tmp_path)
    with pytest.raises(InputError, match="started with learning_rate"):
        fit(tmp_path, resume=True, learning_rate=0.1)
    assert fit(tmp_path, resume=True, learning_rate=0.001)


def test_a_run_whose_every_step_was_skipped_is_an_error(tmp_path):
    with pytest.raises(InputError, match="all 1 steps overflowed"):
        fit(tmp_path, dtype=torch.float16, max_steps=1)
    assert not (tmp_path / folders.WEIGHTS).exists()


def other_width(path):
    tensors = folders.read_tensors(path)
    wider = {name: torch.cat([t, t]) if t.dim() else t.clone() for name, t in tensors.items()}
    folders.write_tensors(path, wider)


def zero_tail(path):
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def of_an_earlier_step(path):
    shutil.copy(path.parent.with_name("step-0000012") / path.name, path)


DAMAGE = [
    (other_width, "optimizer.safetensors"),
    *product((zero_tail, truncate, os.remove), ("model.safetensors", "optimizer.safetensors")),
    (truncate, "state.json"),
    (truncate, "config.json"),
    (of_an_earlier_step, "state.json"),
]


@pytest.mark.parametrize(
    ("version", "harm", "file"),
    [(version, *damage) for version in (1, 2) for damage in DAMAGE]
    + [(2, of_an_earlier_step, "optimizer.safetensors")],
)
def test_damage_is_named_and_the_newest_whole_checkpoint_used(
    tmp_path, capsys, version, harm, file
):
    fit(tmp_path / "whole")
    with pytest.raises(SystemError):
        fit(run := tmp_path / "run", during={15: crash})
    if version == 1:
        as_format_1(run)
    harm(run / "checkpoints/step-0000014" / file)
    capsys.readouterr()
    fit(run, resume=True)
    named, resumed = capsys.readouterr().err.splitlines()[:2]
    assert "step-0000014" in named
    assert file in named
    assert resumed.endswith("step-0000012")
    assert_same(tmp_path / "whole", run)
    assert (run / "checkpoints/step-0000014.unused").is_dir()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (truncate, r"no whole checkpoint .*0004/state.json is not valid .*0002/state.json"),
        (lambda path: path.write_text('{"format_version": 3}'), "upgrade fastformer"),
    ],
)
def test_without_a_usable_checkpoint_nothing_is_touched(tmp_path, harm, message):
    fit(tmp_path, max_steps=4)
    for checkpoint in checkpoints.by_step(tmp_path).values():
        harm(checkpoint / "state.json")
    before = set(tmp_path.rglob("*"))
    with pytest.raises((InputError, folders.FolderError), match=message):
        fit(tmp_path, resume=True)
    assert set(tmp_path.rglob("*")) == before


def test_a_damaged_checkpoint_is_left_out_of_the_average(tmp_path, capsys):
    fit(tmp_path)
    zero_tail(tmp_path / "checkpoints/step-0000012/model.safetensors")
    fit(tmp_path, resume=True)
    assert log(tmp_path)[-1]["averaged_steps"] == [14, 16]
    assert "Left out of the average" in capsys.readouterr().err


@pytest.mark.parametrize("step", [4, 6])
def test_running_out_of_memory_saves_the_step_before(tmp_path, step):
    fit(tmp_path / "whole", save_every=8)
    with pytest.raises(RuntimeError, match="allocate"):
        fit(tmp_path / "run", during={step: lambda: torch.empty(2**58)}, save_every=8)
    assert list(checkpoints.by_step(tmp_path / "run")) == [step - 1]
    fit(tmp_path / "run", resume=True, save_every=8)
    assert_same(tmp_path / "whole", tmp_path / "run")


def test_the_best_model_outlives_an_interruption(tmp_path, monkeypatch):
    losses = iter([3, 1, 2, 1, 4, 5])  # at the ends of epochs, and of the run
    monkeypatch.setattr(Regression, "metrics", ["loss"])
    monkeypatch.setattr(Regression, "validate", lambda _: {"loss": next(losses)})
    with pytest.raises(SystemError):
        fit(tmp_path, during={9: crash}, keep_best="", schedule="inverse_sqrt")
    sixth = {name: t.clone() for name, t in weights(checkpoints.by_step(tmp_path)[6]).items()}
    assert fit(tmp_path, resume=True, keep_best="", schedule="inverse_sqrt") == {"valid_loss": 1}
    assert folders.read_json(tmp_path / "run.json")["best_step"] == 6
    torch.testing.assert_close(weights(checkpoints.newest_model(tmp_path)), sixth, rtol=0, atol=0)
