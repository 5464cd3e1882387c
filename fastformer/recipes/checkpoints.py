"""A run's checkpoints: model folders that also hold the optimizer and the place in the data."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastformer.models import folders
from fastformer.recipes import integrity
from fastformer.recipes.integrity import OPTIMIZER
from fastformer.recipes.text_files import InputError

FOLDER, STATE, RESULT = "checkpoints", "state.json", "run.json"
BEST, DIVERGED = "best", "diverged.json"  # beside the checkpoints
_RESUMABLE = 2  # older checkpoints lose their optimizer, which is two thirds of their size


def by_step(run_folder: Path) -> dict[int, Path]:
    """Oldest first. A checkpoint has its name only while it is whole."""
    paths = (run_folder / FOLDER).glob("step-*")
    return dict(sorted((int(p.name[5:]), p) for p in paths if re.fullmatch(r"step-\d+", p.name)))


def newest_whole(
    candidates: Mapping[int, Path], faults: list[str], resuming: bool = False
) -> tuple[Path | None, dict[str, Any]]:
    """Also its state. `faults` gains a sentence on each newer checkpoint."""
    for step, path in reversed([*candidates.items()]):
        try:
            state = integrity.verified(path, STATE, resuming=resuming)
            if state["step"] == step:
                return path, state
            faults.append(f"{path / STATE} is that of step {state['step']}")
        except folders.VersionError:
            raise
        except folders.FolderError as error:
            faults.append(str(error))
    return None, {}


def newest_model(folder: Path, say: Callable[[str], None] = lambda note: None) -> Path:
    """The folder itself, or a run's last whole checkpoint that is newer than its result."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    has_result = folders.locate(folder, RESULT).exists()
    done = integrity.read_record(folder, RESULT)["step"] if has_result else -1
    faults: list[str] = []
    found, _ = newest_whole({n: path for n, path in by_step(folder).items() if n > done}, faults)
    if not found and not folders.locate(folder, folders.CONFIG).exists():
        cause = "; ".join(faults) or f"it has no {folders.CONFIG} and no checkpoint"
        raise InputError(f"{folder} holds no model: {cause}")
    if not found and has_result:
        try:  # the other files are the user's to edit
            integrity.verified(folder, RESULT, only=[folders.WEIGHTS])
        except folders.FolderError as error:
            raise InputError(
                f"{error}. Repeat the training command with --resume to write it again; "
                f"weights of your own belong in a folder without {RESULT}"
            ) from None
    elif not found and folder.parent.name == FOLDER and (folder / STATE).exists():
        integrity.verified(folder, STATE, only=[folders.WEIGHTS])
    for fault in faults:
        say(f"{fault}; using {found or folder}")
    return found or folder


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
        integrity.write_record(staging / STATE, state)
    (run_folder / FOLDER / DIVERGED).unlink(missing_ok=True)


def set_aside(run_folder: Path, after: int) -> None:
    """Renames the checkpoints that a run has resumed behind, so that it can write them again."""
    for step, path in by_step(run_folder).items():
        if step > after:
            shutil.rmtree(aside := path.with_name(f"{path.name}.unused"), ignore_errors=True)
            path.rename(aside)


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


def worth_averaging(
    run_folder: Path, save_every: int, average: int, faults: list[str]
) -> dict[int, Path]:
    """Only the last quarter of a run: earlier weights are too far from the last to help."""
    checkpoints = by_step(run_folder)
    steps = _regular_and_newest(checkpoints, save_every)[-average:]
    late = {step: checkpoints[step] for step in steps if 4 * step >= 3 * steps[-1]}
    return {step: path for step, path in late.items() if newest_whole({step: path}, faults)[0]}


def _regular_and_newest(checkpoints: Mapping[int, Path], save_every: int) -> list[int]:
    """Leaves out where a run was interrupted, so that interruptions do not change its result."""
    return [step for step in checkpoints if step % save_every == 0 or step == max(checkpoints)]


def mean_weights(checkpoints: Sequence[Path]) -> dict[str, Tensor]:
    total: dict[str, Tensor] = {}
    for checkpoint in checkpoints:
        for name, tensor in folders.read_tensors(checkpoint / folders.WEIGHTS).items():
            total[name] = tensor.double() + total.get(name, 0)
    return {name: (tensor / len(checkpoints)).float() for name, tensor in total.items()}
