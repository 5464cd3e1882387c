"""The model that has validated best so far."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastformer.models import folders
from fastformer.recipes import checkpoints, integrity
from fastformer.recipes.run import Run
from fastformer.recipes.task import Task
from fastformer.recipes.text_files import InputError


class Best:
    def __init__(self, task: Task[Any], run: Run, metric: str) -> None:
        """An empty `metric` means the task's usual one."""
        if not task.metrics:
            raise InputError("--keep-best needs validation data")
        name = metric.removeprefix("valid_") or task.metrics[0]
        if name not in task.metrics:
            raise InputError(f"--keep-best takes one of {', '.join(task.metrics)}, not {metric!r}")
        run.depends_on({"--keep-best on validation data": task.valid_digest})
        self.task, self.metric = task, f"valid_{name}"
        self.sign = -1 if name.endswith("loss") else 1
        self.folder = run.folder / checkpoints.FOLDER / checkpoints.BEST
        self.record: dict[str, Any] = {}
        if run.checkpoint and run.is_main and self.folder.exists():
            try:
                self.record = integrity.verified(self.folder, checkpoints.STATE)
            except folders.FolderError as error:
                run.say(f"{error}; the best model is sought anew")

    def offer(self, step: int, metrics: Mapping[str, float]) -> None:
        """Of equals, the first stays."""
        before = self.record.get("metrics", {}).get(self.metric)
        if before is None or self.sign * (metrics[self.metric] - before) > 0:
            with folders.atomic_write(self.folder) as staging:
                self.task.save(staging)
                record = {"step": step, "metrics": metrics}
                integrity.write_record(staging / checkpoints.STATE, record)
            self.record = integrity.read_record(self.folder, checkpoints.STATE)

    def copy_to(self, folder: Path) -> None:
        for name in self.record["crc32"]:
            shutil.copyfile(folders.locate(self.folder, name), folder / name)
