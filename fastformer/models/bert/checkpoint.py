"""BERT checkpoints in Hugging Face's layout, in a folder or on the Hub."""

import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastformer.models import folders
from fastformer.models.bert.config import BertConfig
from fastformer.models.folders import FolderError

_WEIGHT_FILES = (folders.WEIGHTS, "pytorch_model.bin")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ENCODER_PARTS = ("embeddings.", "encoder.")
TIED = ("cls.predictions.decoder.weight", "cls.predictions.decoder.bias")


class Source:
    """A folder, or else the name of a model on the Hub."""

    def __init__(self, name_or_path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name_or_path), revision
        self.is_local = os.path.isdir(self.name)
        could_be_name = isinstance(name_or_path, str) and _HUB_NAME.fullmatch(self.name)
        if not self.is_local and (os.path.exists(self.name) or not could_be_name):
            raise FileNotFoundError(f"{self.name} is not a folder")

    def __str__(self) -> str:
        return self.name

    def find(self, file: str) -> Path | None:
        if self.is_local:
            path = folders.locate(self.name, file)
            return path if path.is_file() else None
        hub, errors = folders.require("huggingface_hub"), folders.require("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError) as error:
            # Offline, a file that the model never had looks like one that is not cached.
            if isinstance(error, errors.EntryNotFoundError) and file != folders.CONFIG:
                return None
            cause = " ".join(str(error).split())
            raise OSError(f"{self} is not a folder, and the Hub gave no {file}: {cause}") from error

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return folders.read_json(path) if (path := self.find(file)) else {}

    def config(self, **changes: Any) -> BertConfig:
        if not (saved := self.json(folders.CONFIG)):
            raise FileNotFoundError(f"{self} has no {folders.CONFIG}")
        try:
            return BertConfig.from_dict(saved, **changes)
        except ValueError as error:
            raise FolderError(f"cannot load {self} as a BERT: {error}") from None

    def tensors(self) -> dict[str, Tensor]:
        for file in _WEIGHT_FILES:
            if path := self.find(file):
                return _read_tensors(path)
            if index := self.json(f"{file}.index.json"):
                shards = sorted(set(index.get("weight_map", {}).values()))
                return {name: t for shard in shards for name, t in self._shard(shard).items()}
        raise FileNotFoundError(f"{self} has neither {' nor '.join(_WEIGHT_FILES)}")

    def _shard(self, file: str) -> dict[str, Tensor]:
        if Path(file).name != file or not (path := self.find(file)):
            raise FileNotFoundError(f"{self} lacks {file}, which its index names")
        return _read_tensors(path)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".bin":
        return folders.read_tensors(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise FolderError(f"{path} is damaged, or holds more than tensors") from error
    if not isinstance(tensors, dict):
        raise FolderError(f"{path} holds a {type(tensors).__name__}, not a state_dict")
    return tensors


def _bare(name: str) -> str:
    """The same for a model with or without a head, and for the oldest checkpoints."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias").removeprefix("bert.")


def in_encoder(name: str) -> bool:
    return _bare(name).startswith(_ENCODER_PARTS)


class Misfit(NamedTuple):
    resized: dict[str, str]  # weights that are stored in another shape, and a sentence on each
    missing: list[str]  # these too
    unused: list[str]

    def notes(self, source: Source) -> list[str]:
        new = f"{source} has no weights for {_some(self.missing)}; they are new, and need training"
        spare = f"the model has no place for {_some(self.unused)} of {source}"
        return [new] * bool(self.missing) + [spare] * bool(self.unused)


@torch.no_grad()
def copy_weights(model: nn.Module, source: Source) -> Misfit:
    """Copies those that fit, and reports the rest."""
    stored = {_bare(name): tensor for name, tensor in source.tensors().items()}
    loaded: set[Tensor] = set()  # a tied weight may be stored under either name
    resized = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tensor = stored.pop(_bare(name), None)
        if tensor is None:
            continue
        if tensor.shape == parameter.shape:
            loaded.add(parameter.copy_(tensor))
        else:
            theirs, ours = list(tensor.shape), list(parameter.shape)
            resized[name] = f"{name} is {theirs} in {source}, but {ours} in the model"
    if not loaded and not resized:
        raise FolderError(f"{source} holds none of a BERT's weights; it has {_some(list(stored))}")
    missing = [name for name, weight in model.named_parameters() if weight not in loaded]
    return Misfit(resized, missing, [n for n in stored if in_encoder(n) and not n.endswith("_ids")])


def load_weights(model: nn.Module, source: Source, ignore_mismatched_sizes: bool = False) -> None:
    misfit = copy_weights(model, source)
    if misfit.resized and not ignore_mismatched_sizes:
        first = next(iter(misfit.resized.values()))
        raise FolderError(f"{first}; ignore_mismatched_sizes=True starts it afresh")
    for note in misfit.notes(source):
        warnings.warn(note, stacklevel=3)


def _some(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def save(model: nn.Module, config: BertConfig, folder: str | os.PathLike[str]) -> None:
    weights = model.state_dict(keep_vars=True)
    for name in set(TIED) & set(weights):  # safetensors stores no tensor twice
        copy = weights.pop(name)
        if not config.tie_word_embeddings:
            weights[name] = copy.clone()
    folders.write_model(
        folder, {"architectures": [type(model).__name__]} | config.to_dict(), weights
    )
