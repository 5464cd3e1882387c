"""Model folders of JSON and safetensors, written so that a crash never leaves half of one."""

import importlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

CONFIG, WEIGHTS = "config.json", "model.safetensors"
FORMAT_VERSION = 1
_LATER_VERSIONS = {"state.json": 2, "run.json": 2}  # which add checksums; by the file's name
STAGING = ".staging"  # files still being written
_COMMITTED = ".committed"  # a whole set of new files, on its way into a folder that has old ones


class FolderError(ValueError):
    """A stored file is damaged, or is not what the caller expects."""


class VersionError(FolderError):
    """A stored file is whole, and from a later release."""


class MissingExtraError(ImportError):
    """An optional library is not installed."""


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f"{error.name} is not installed: pip install 'fastformer[train]'"
        raise MissingExtraError(advice) from error


@contextmanager
def atomic_write(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files then enter `folder` all together or not at all.

    Other files in `folder` stay. One process at a time may write; readers go through `locate`.
    """
    folder = Path(folder)
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    _move_committed(folder)
    staging = folder.with_name(f".{folder.name}{STAGING}") if is_new else folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in (*staging.iterdir(), staging):
            _sync(path)
        staging.rename(folder if is_new else folder / _COMMITTED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _sync(staging.parent)
    _move_committed(folder)


def locate(folder: str | os.PathLike[str], name: str) -> Path:
    """The newest version of a file, even if its writer was killed while moving it in."""
    committed = Path(folder, _COMMITTED, name)
    return committed if committed.exists() else Path(folder, name)


def _move_committed(folder: Path) -> None:
    committed = folder / _COMMITTED
    if committed.is_dir():
        for path in list(committed.iterdir()):
            path.replace(folder / path.name)
        _sync(folder)
        committed.rmdir()


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    """Adds the format version."""
    version = _LATER_VERSIONS.get(path.name, FORMAT_VERSION)
    text = json.dumps({"format_version": version, **data}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Removes the format version, which files from other libraries do not have."""
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise FolderError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise FolderError(f"{path} must hold a JSON object, not a {type(data).__name__}")
    version = data.pop("format_version", FORMAT_VERSION)
    newest = _LATER_VERSIONS.get(path.name, FORMAT_VERSION)
    if version not in range(1, newest + 1):
        raise VersionError(
            f"{path} has format version {version!r}, and this fastformer reads up to version "
            f"{newest}; upgrade fastformer"
        )
    return data


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        require("safetensors.torch").save_file(stored, path, metadata={"format": "pt"})
    except require("safetensors").SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(usual_mode)  # safetensors makes its files private


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return dict(require("safetensors.torch").load_file(path))
    except require("safetensors").SafetensorError as error:
        raise FolderError(f"{path} is damaged: {error}") from None


def read_shapes(path: Path) -> dict[str, list[int]]:
    try:
        with require("safetensors").safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except require("safetensors").SafetensorError as error:
        raise FolderError(f"{path} is damaged: {error}") from None


def write_model(
    folder: str | os.PathLike[str], config: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> None:
    with atomic_write(folder) as staging:
        write_json(staging / CONFIG, config)
        write_tensors(staging / WEIGHTS, weights)
