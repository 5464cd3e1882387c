"""Swaps a module by changing its class, which keeps its parameters, hooks and attributes."""

import functools
import inspect
import logging
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

logger = logging.getLogger("fastformer")

# A module that overrides one of these computes something that its fused twin would not.
TORCH_BLOCKS = ("_sa_block", "_mha_block", "_ff_block")
_COMPUTING_METHODS = ("forward", *TORCH_BLOCKS, "feed_forward_chunk", "ff_chunk")

# What `restore` reads. Both are attributes of the module, so that copies and pickles keep them.
REPLACED = "_fastformer_replaced"  # for each assigned name, its earlier entry in `vars`, if any
BUILT = "_built_as_twin"  # on what the constructors of `fastformer.nn` made


def fuse(module: nn.Module, fused_classes: dict[type, type]) -> bool:
    """Swap one module, given each stock class's twin. Tells whether it is fused, now or already."""
    stock = next((base for base in type(module).__mro__ if base in fused_classes), None)
    if stock is None:
        return False
    fused = fused_classes[stock]
    original: type = type(module)
    if isinstance(module, fused):
        return True
    if not computes_as(module, stock):
        logger.info("left %s alone: it has its own forward", original.__name__)
        return False
    fuse_on_top(module, fused)
    return True


def adopt(root: nn.Module, fused_classes: dict[type, type]) -> None:
    """For constructors: swap modules for good, so that `restore` leaves them."""
    for module in root.modules():
        if fuse(module, fused_classes):
            vars(module)[BUILT] = True


def fuse_on_top(module: nn.Module, twin: type) -> None:
    """Put `twin` in front of the module's class, and of the other twins that it has been given."""
    outer: type = type(module)
    # torch expects the class that holds the parametrised properties to stay outermost.
    original = outer.__bases__[0] if parametrize.is_parametrized(module) else outer
    parts = [part for part in _parts(original) if part is not twin]
    if not parts or issubclass(parts[-1], twin):
        return
    combined = _combine_all(twin, *parts)
    if original is not outer:
        combined = type(outer.__name__, (combined,), dict(vars(outer)))
    module.__class__ = combined


def computes_as(module: nn.Module, stock: type) -> bool:
    """Whether neither the module nor its class replaces any of the arithmetic of `stock`."""
    return all(
        name not in vars(module)
        # transformers wraps the forward of every subclass of a layer.
        and inspect.unwrap(getattr(type(module), name)) is inspect.unwrap(getattr(stock, name))
        for name in _COMPUTING_METHODS
        if hasattr(stock, name)
    )


def assign(target: object, name: str, value: object, undo: ExitStack) -> None:
    """Set an attribute until `undo` unwinds or, on a module, until `restore` is called."""
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}
    if isinstance(target, nn.Module) and name != REPLACED:
        assign(target, REPLACED, {name: before} | attributes.get(REPLACED, {}), undo)
    undo.callback(attributes.update, before)
    undo.callback(attributes.pop, name)
    attributes[name] = value


@functools.cache
def _combine(fused: type, original: type) -> type:
    if issubclass(fused, original):
        return fused
    parts = fused, *_parts(original)

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_module, parts, module.__getstate__()

    # transformers and peft write the name of a model's class into checkpoints, and find layers by
    # theirs. With the original's name, pickle has to be told how to build this class again.
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "_combined_from": parts,
    }
    return type(original.__name__, (fused, original), namespace)


def _parts(cls: type) -> tuple[type, ...]:
    """Its twins from the outermost inwards, and last the class that they were put in front of."""
    return vars(cls).get("_combined_from", (cls,))


def _combine_all(first: type, *rest: type) -> type:
    return _combine(first, _combine_all(*rest)) if rest else first


def _blank_module(*parts: type) -> nn.Module:
    return object.__new__(_combine_all(*parts))
