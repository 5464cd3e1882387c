"""One training run: its folder, and the processes that share it under torchrun."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from fastformer.models import folders
from fastformer.recipes import checkpoints
from fastformer.recipes.interruptions import optional_stderr
from fastformer.recipes.settings import Settings
from fastformer.recipes.text_files import InputError

METRICS, _LOCK = "metrics.jsonl", ".lock"
_PATIENCE = timedelta(hours=6)  # the others wait while the first learns a vocabulary or validates
_RATES = ("learning_rate", "warmup_steps")
Shared = TypeVar("Shared")


class Run(ExitStack):
    """A context manager. Nothing is written before `claim`, so bad input leaves no trace.

    `checkpoint` is the folder to take the model and its tokenizer from, or None for a new run.
    Entering seeds torch, so a model built inside is the same in every process.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        super().__init__()
        self.folder, self.settings, self.started = folder, settings, time.monotonic()
        self.rank = int(os.environ.get("RANK", 0))
        self.processes = int(os.environ.get("WORLD_SIZE", 1))
        self.checkpoint: Path | None = None
        self.state: dict[str, Any] = {}
        self.identity: dict[str, Any] = {}
        self._may_change: set[str] = set()
        self._found = self._checkpoints()
        if self._found:
            self._choose_checkpoint()
        self.depends_on(settings.fixed())

    def __enter__(self) -> "Run":
        self.enter_context(optional_stderr())
        device = self.settings.device
        if device.type == "cuda":
            self.enter_context(torch.cuda.device(device))
        if self.processes > 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
            self.callback(dist.destroy_process_group)
            # Each has timed its own card, and a loss scale has to be in all gradients or in none.
            self.settings = replace(self.settings, dtype=self.once(lambda: self.settings.dtype))
        torch.manual_seed(self.settings.seed)
        return self

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def depends_on(self, facts: Mapping[str, Any]) -> None:
        """Records options and digests of the data, and refuses to resume with other ones."""
        for name, value in json.loads(json.dumps(dict(facts))).items():
            before = self.state.get("identity", {}).get(name, value)
            if before != value and name in self._may_change:
                self.say(f"The run goes on with {name} {value}, in place of {before}")
            elif before != value:
                raise InputError(
                    f"cannot resume {self.folder}: it was started with {name} {before}, not {value}"
                )
            self.identity[name] = value

    def once(self, make: Callable[[], Shared]) -> Shared:
        """The main process's result in every process, as training a vocabulary may not repeat."""
        result: list[Any] = [make() if self.is_main else None]
        if self.processes > 1:
            dist.broadcast_object_list(result)
        return result[0]

    def say(self, *messages: str) -> None:
        for message in messages if self.is_main else ():
            tqdm.write(message, file=sys.stderr)

    def claim(self) -> None:
        """Takes the folder, and drops what was written after the checkpoint to be resumed."""
        if not self.is_main:
            return
        filelock = folders.require("filelock")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self.folder / _LOCK, timeout=0))
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.folder}") from None
        if self._checkpoints() != self._found:
            raise InputError(f"another process has just trained in {self.folder}")
        checkpoints.set_aside(self.folder, self.state.get("step", 0))
        if not self.checkpoint:
            shutil.rmtree(self.folder / checkpoints.FOLDER / checkpoints.BEST, ignore_errors=True)
        with open(self.folder / METRICS, "a+b") as log:
            log.seek(0)
            log.truncate(sum(map(len, filter(self._precedes_checkpoint, log))))

    def log(self, record: Mapping[str, Any]) -> None:
        if self.is_main:
            with open(self.folder / METRICS, "a", encoding="utf-8") as log:
                print(json.dumps(record), file=log)

    def note_divergence(self, last_finite_step: int) -> None:
        """Lets `--resume` take another rate."""
        if self.is_main and checkpoints.by_step(self.folder):
            with folders.atomic_write(self.folder / checkpoints.FOLDER) as staging:
                note = {"last_finite_step": last_finite_step}
                folders.write_json(staging / checkpoints.DIVERGED, note)

    def _choose_checkpoint(self) -> None:
        faults: list[str] = []
        self.checkpoint, self.state = checkpoints.newest_whole(self._found, faults, resuming=True)
        if not self.checkpoint:
            raise InputError(
                f"{self.folder} has no whole checkpoint to resume: {'; '.join(faults)}"
            )
        before, now = self.state["identity"], self.settings.fixed()
        note = folders.locate(self.folder / checkpoints.FOLDER, checkpoints.DIVERGED)
        if note.exists() and any(before[name] != now[name] for name in _RATES):
            self._may_change.update(_RATES)
            # No rate mends weights whose loss is already not finite. A result has proved its own.
            last = folders.read_json(note)["last_finite_step"]
            if self.state["step"] >= last and not (self.folder / checkpoints.RESULT).exists():
                faults.append(f"{self.checkpoint} has already diverged")
                earlier = {step: path for step, path in self._found.items() if step < last}
                self.checkpoint, self.state = checkpoints.newest_whole(earlier, [], resuming=True)
        elif "crc32" not in self.state and now["learning_rate"] < before["learning_rate"]:
            self._may_change.update(_RATES)  # format 1 left no note of a divergence
        self.say(*(f"Passing over a checkpoint: {fault}" for fault in faults))

    def _precedes_checkpoint(self, line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and json.loads(line)["step"] <= self.state.get("step", 0)
        except (ValueError, KeyError, TypeError):
            return False

    def _checkpoints(self) -> dict[int, Path]:
        folder = self.folder
        if not folder.exists():
            return {}
        if not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder")
        if found := checkpoints.by_step(folder):
            if self.settings.resume:
                return found
            raise InputError(
                f"{folder} already holds a run, at step {max(found)}: "
                "add --resume to continue it, or choose another --out"
            )
        # A run that died before its first checkpoint has left nothing of value.
        names = {path.name for path in folder.iterdir()}
        if _LOCK in names:
            names -= {_LOCK, METRICS, checkpoints.FOLDER}
        if names:
            raise InputError(
                f"{folder} holds {min(names)} and no checkpoint to resume: choose another --out"
            )
        return {}
