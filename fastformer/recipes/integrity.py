"""A folder's record, and whether its files are still those that the record was written with."""

import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastformer.models import folders
from fastformer.models.folders import FolderError

OPTIMIZER = "optimizer.safetensors"
_BLOCK_BYTES = 1 << 20
_TAIL_BYTES = 32


def write_record(path: Path, data: Mapping[str, Any]) -> None:
    """Adds a checksum for each file beside it."""
    checksums = {file.name: _checksum(file) for file in sorted(path.parent.iterdir())}
    folders.write_json(path, {**data, "crc32": checksums})


def read_record(folder: Path, name: str) -> dict[str, Any]:
    record = folders.read_json(_existing(folder, name))
    if not isinstance(record.get("step"), int):
        raise FolderError(f"{folder / name} is not the record of a run")
    return record


def verified(
    folder: Path, name: str, *, only: Collection[str] = (), resuming: bool = False
) -> dict[str, Any]:
    """The record. A FolderError names the first file that is damaged, or from elsewhere."""
    record = read_record(folder, name)
    if "crc32" not in record:
        _inspect(folder, only, resuming)
    for file, checksum in record.get("crc32", {}).items():
        matters = file in only if only else resuming or file != OPTIMIZER
        if matters and _checksum(_existing(folder, file)) != checksum:
            raise FolderError(
                f"{folder / file} is damaged or replaced: {name} has another checksum"
            )
    return record


def _inspect(folder: Path, only: Collection[str], resuming: bool) -> None:
    """What can be told in format 1, which has no checksums."""
    shapes = folders.read_shapes(weights := _existing(folder, folders.WEIGHTS))
    with weights.open("rb") as file:
        file.seek(-_TAIL_BYTES, 2)
        if not any(file.read()):  # the last tensor is a matrix or a norm's scale
            raise FolderError(f"{weights} is damaged: it ends in zeros")
    for path in () if only else (_existing(folder, folders.CONFIG), *folder.glob("token*.json")):
        folders.read_json(path)
    if resuming:
        moments = folders.read_tensors(path := _existing(folder, OPTIMIZER))
        expected = {
            f"{name}:{key}": shapes[name] for name in shapes for key in ("exp_avg", "exp_avg_sq")
        }
        expected |= {f"{name}:step": [] for name in shapes}
        if {label: list(tensor.shape) for label, tensor in moments.items()} != expected:
            raise FolderError(f"{path} belongs to another model than {weights}")
        if len({moments[f"{name}:step"].item() for name in shapes}) > 1:
            raise FolderError(f"{path} is damaged: its weights have had different numbers of steps")


def _existing(folder: Path, name: str) -> Path:
    if not (path := folders.locate(folder, name)).is_file():
        raise FolderError(f"{path} is missing")
    return path


def _checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return f"{total:08x}"
