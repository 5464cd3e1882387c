"""Answers `import flash_attn`, without other libraries' taking that for the real distribution."""

import importlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import fastformer as ff

_NAME, _DISTRIBUTION = "flash_attn", "fastformer-flash-attn"
_OLDEST_CARD = (8, 0)  # that flash-attn 2 takes


def stand_in(names: Mapping[str, Any]) -> bool:
    """`names` become the package's attributes, and the modules among them its submodules."""
    package = sys.modules.get(_NAME)
    if package and vars(package).get("flash_attn_func") is names["flash_attn_func"]:
        return True
    real = importlib.util.find_spec(_NAME)
    if real and _real_one_can_run():
        return False

    if package and hasattr(package, "flash_attn_func"):
        warnings.warn(
            "flash_attn was imported before install(), so functions already taken from it are "
            "still the real ones, which cannot run here; call install() first",
            stacklevel=3,
        )
    if not package:
        # The real package's own folder stays on the path: its rotary embedding, modules and losses
        # need no Ampere card.
        spec = ModuleSpec(_NAME, None, is_package=True)
        spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
        package = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    vars(package).update(names)
    submodules = {name: value for name, value in names.items() if isinstance(value, ModuleType)}
    sys.modules.update({f"{_NAME}.{name}": module for name, module in submodules.items()})
    _name_the_provider()
    return True


def _real_one_can_run() -> bool:
    cards = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    if not cards or min(cards) < _OLDEST_CARD:
        return False
    try:
        return hasattr(importlib.import_module(_NAME), "flash_attn_func")  # version 4 has none
    except (ImportError, OSError):  # built for another torch or CUDA
        return False


def _name_the_provider() -> None:
    """transformers asks which distribution provides `flash_attn`, and 5.5 fails if none does."""
    sys.meta_path.append(_Provider())
    asked_already = sys.modules.get("transformers.utils.import_utils")
    if answers := asked_already and vars(asked_already).get("PACKAGE_DISTRIBUTION_MAPPING"):
        answers.setdefault(_NAME, [_DISTRIBUTION])


class _Provider(importlib.metadata.Distribution):
    """A distribution that exists only in memory, and the finder that lists it."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_DISTRIBUTION}\nVersion: {ff.__version__}\n"
        return {"METADATA": metadata, "top_level.txt": _NAME}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path

    def find_distributions(self, context: Any) -> Iterator["_Provider"]:
        if context.name in (None, _DISTRIBUTION):
            yield self

    def find_spec(self, *arguments: Any, **options: Any) -> None:
        return None
