"""A run's checkpoints: model folders that also hold the optimizer and the place in the data."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastformer.models import folders
from fastformer.recipes.text_files import InputError

FOLDER, STATE, OPTIMIZER, RESULT = "checkpoints", "state.json", "optimizer.safetensors", "run.json"
_RESUMABLE = 2  # older checkpoints lose their optimizer, which is two thirds of their size


def by_step(run_folder: Path) -> dict[int, Path]:
    """Oldest first. A checkpoint has its name only while it is whole."""
    paths = (run_folder / FOLDER).glob("step-*")
    return dict(sorted((int(p.name[5:]), p) for p in paths if re.fullmatch(r"step-\d+", p.name)))


def newest_model(folder: Path) -> Path:
    """A model's folder itself, or a run's last checkpoint if that is newer than its result."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    checkpoints, result = by_step(folder), folders.locate(folder, RESULT)
    if checkpoints and not (
        result.exists() and folders.read_json(result)["step"] >= max(checkpoints)
    ):
        return checkpoints[max(checkpoints)]
    if not folders.locate(folder, folders.CONFIG).exists():
        raise InputError(f"{folder} holds no model: it has no {folders.CONFIG} and no checkpoint")
    return folder


def save(
    run_folder: Path,
    state: Mapping[str, Any],
    save_model: Callable[[Path], None],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
) -> None:
    moments = {
        f"{name}:{key}": tensor
        for name, parameter in model.named_parameters()
        for key, tensor in optimizer.state.get(parameter, {}).items()
    }
    with folders.atomic_write(run_folder / FOLDER / f"step-{state['step']:07}") as staging:
        save_model(staging)
        folders.write_tensors(staging / OPTIMIZER, moments)
        folders.write_json(staging / STATE, state)


def load_optimizer(checkpoint: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    parameters = dict(model.named_parameters())
    for label, tensor in folders.read_tensors(checkpoint / OPTIMIZER).items():
        name, key = label.rsplit(":", 1)
        parameter = parameters[name]
        optimizer.state[parameter][key] = tensor.to(parameter.device, copy=True)


def prune(run_folder: Path, save_every: int, average: int) -> None:
    """Keeps the newest checkpoint, and the regular ones that an average may need."""
    checkpoints = by_step(run_folder)
    kept = _regular_and_newest(checkpoints, save_every)[-max(average, _RESUMABLE) :]
    for step, path in checkpoints.items():
        if step not in kept:
            path.rename(path.with_name(f".{path.name}{folders.STAGING}"))
        elif step not in kept[-_RESUMABLE:]:
            (path / OPTIMIZER).unlink(missing_ok=True)
    for leftover in (run_folder / FOLDER).glob(f".step-*{folders.STAGING}"):
        shutil.rmtree(leftover)


def worth_averaging(run_folder: Path, save_every: int, average: int) -> dict[int, Path]:
    """Only the last quarter of a run: earlier weights are too far from the last to help."""
    checkpoints = by_step(run_folder)
    steps = _regular_and_newest(checkpoints, save_every)[-average:]
    return {step: checkpoints[step] for step in steps if 4 * step >= 3 * steps[-1]}


def _regular_and_newest(checkpoints: Mapping[int, Path], save_every: int) -> list[int]:
    """Leaves out where a run was interrupted, so that interruptions do not change its result."""
    return [step for step in checkpoints if step % save_every == 0 or step == max(checkpoints)]


def mean_weights(checkpoints: Sequence[Path]) -> dict[str, Tensor]:
    total: dict[str, Tensor] = {}
    for checkpoint in checkpoints:
        for name, tensor in folders.read_tensors(checkpoint / folders.WEIGHTS).items():
            total[name] = tensor.double() + total.get(name, 0)
    return {name: (tensor / len(checkpoints)).float() for name, tensor in total.items()}
