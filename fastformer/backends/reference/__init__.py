"""What each op computes. Every public file here is an op, and this is the one table of them.

A file has the op's name `OP`, its `Request`, the `Plan` that a back end provides, its plain
formula, and the `trial` that holds a plan to the formula. It also describes the calls that `check`
and `bench` make: see `backends/samples.py`.

The formulas are the `reference` back end: torch ops on any device, in any floating dtype and
differentiable to any order. They compute half precision in fp32, and use torch's dropout.
"""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def ops() -> dict[str, ModuleType]:
    files = (file.name for file in pkgutil.iter_modules(__path__) if file.name[0] != "_")
    modules = (importlib.import_module(f"{__name__}.{name}") for name in files)
    return {module.OP: module for module in modules}


def file_of(op: str) -> str:
    """The name of the op's file, here and in each back end."""
    return ops()[op].__name__.rpartition(".")[2]
