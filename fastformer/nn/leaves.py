"""Finds the small modules that are worth swapping, in any model.

`nn.Linear` and `nn.LayerNorm` on their own measure no faster, and stay as they are.
"""

import abc
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from torch import nn

from fastformer.nn import chains, gates, norms, shortcuts
from fastformer.nn.restoring import restore_for_scripting
from fastformer.nn.swapping import assign, fuse

# A class that defines one of these could notice a subclass, or is copied in a way of its own.
_DELICATE = {"__init_subclass__", "__new__", "__reduce__", "__reduce_ex__", "__getattr__"}
_DELICATE |= {"__prepare_scriptable__"}
_ITERATING = ("forward", "__iter__")
_OWN_LAYERS = ("fastformer.nn.", "fastformer.models.")
_STACKS = (nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder)


def swap_leaves(root: nn.Module, undo: ExitStack) -> list[str]:
    """Returns the name of each module that is swapped, now or already."""
    swapped: dict[nn.Module, str] = {}
    fused_dropouts: set[nn.Module] = set()
    for module in _outside_own_layers(root):
        parts = _parts(module)
        if parts is not None and chains.has_gain(parts):
            twin = chains.Sequential if isinstance(module, nn.Sequential) else chains.Chain
            if isinstance(module, twin) or fuse(module, {type(module): twin}):
                swapped[module] = type(module).__name__
                fused_dropouts.update(part for part in parts if isinstance(part, nn.Dropout))
        elif (leaf := _leaf_twin(module)) and fuse(module, {type(module): leaf}):
            swapped[module] = type(module).__name__
            fused_dropouts.update(module.modules())
        elif isinstance(module, chains.Twin):
            fused_dropouts.update(module.modules())

    for module in swapped:  # now that all have their new classes, for a compiler and for blocks
        _parts(module)
        _leaf_twin(module)

    for module in _outside_own_layers(root):
        if type(module) is nn.Dropout and module.p and module not in fused_dropouts:
            if "forward" not in vars(module):
                assign(module, "forward", partial(shortcuts.dropout_forward, module), undo)
                prepare = partial(restore_for_scripting, module)
                assign(module, "__prepare_scriptable__", prepare, undo)
            if getattr(module.forward, "func", None) is shortcuts.dropout_forward:
                swapped[module] = "Dropout"
    return list(swapped.values())


def count_inputs(method: Callable[..., object]) -> int:
    """How many positional arguments a bound method cannot do without."""
    parameters = inspect.signature(method).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _leaf_twin(module: nn.Module) -> type | None:
    kind = type(module)
    if not (isinstance(module, chains.Twin) or kind is nn.RMSNorm or _can_be_subclassed(kind)):
        return None
    if module._modules:
        return gates.GatedNet if gates.is_gated_net(module) else None
    return norms.RMSNorm if norms.kind_of(module) else None


def _parts(module: nn.Module) -> list[object] | None:
    kind = type(module)
    if not module._modules or not (isinstance(module, chains.Twin) or _can_be_subclassed(kind)):
        return None
    if isinstance(module, nn.Sequential):
        stock = (inspect.unwrap(getattr(kind, n)) is getattr(nn.Sequential, n) for n in _ITERATING)
        return list(module) if all(stock) else None
    if not inspect.ismethod(module.forward):
        return None
    match = chains.FORWARDS.match_tensors(module, count_inputs(module.forward))
    return None if match is None else [chains.resolve(module, link) for link in match[0].links]


def _can_be_subclassed(kind: type) -> bool:
    """torch looks its own classes up by type, as in quantisation."""
    if kind.__module__.startswith("torch.") and kind is not nn.Sequential:
        return False
    own = (vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__)
    return type(kind) in (type, abc.ABCMeta) and all(
        names.keys().isdisjoint(_DELICATE) for names in own
    )


def _outside_own_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those read their submodules themselves."""
    sources = (base.__module__ for base in type(module).__mro__)
    is_own = any(source.startswith(_OWN_LAYERS) for source in sources)
    is_container = isinstance(module, (chains.Twin, *_STACKS))
    if not is_own or is_container:
        yield module
        for child in module.children():
            yield from _outside_own_layers(child)
