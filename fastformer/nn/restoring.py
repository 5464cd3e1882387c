"""Takes our classes, attributes and hooks off one module. The reverse of `swapping`."""

import functools
import sys
import warnings
from typing import Any

from torch import nn

from fastformer.nn.swapping import BUILT, REPLACED

# Pickles of release 0.1.0 hold these with no record of having been assigned.
_FLAGS = ("skip_padding", "skip_logits")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def restore_module(module: nn.Module) -> None:
    attributes = vars(module)
    stock = type(module) if BUILT in attributes else _without_twins(type(module))
    for name in _FLAGS:
        if hasattr(type(module), name) and not hasattr(stock, name):
            attributes.pop(name, None)
    for name, before in attributes.get(REPLACED, {}).items():
        attributes.pop(name, None)
        attributes.update(before)
    for name in [name for name in attributes if name.startswith("_fastformer_")]:
        del attributes[name]
    for hooks in map(attributes.__getitem__, _HOOKS):
        for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
            for table in (hooks, *map(attributes.__getitem__, _HOOK_OPTIONS)):
                table.pop(key, None)
    module.__class__ = stock


def restore_for_scripting(module: nn.Module) -> nn.Module:
    """torch.jit.script calls this as `__prepare_scriptable__`, and puts the result in the model."""
    if BUILT not in vars(module):
        warnings.warn(
            "torch.jit.script needs torch's modules, so it undoes accelerate", stacklevel=1
        )
        restore_module(module)
    return module


def _without_twins(cls: type) -> type:
    if _is_twin(cls):
        stock = next(base for base in cls.__mro__ if not _is_twin(base))
        return cls if stock is nn.Module else stock
    if _is_importable(cls):
        return cls
    if _is_twin(cls.__bases__[0]) and len(cls.__bases__) == 2:  # as `fuse` combines them
        return _without_twins(cls.__bases__[1])
    # Parametrisations and FSDP put a class of their own around the one that they find.
    bases = tuple(map(_without_twins, cls.__bases__))
    return cls if bases == cls.__bases__ else type(cls.__name__, bases, dict(vars(cls)))


def _is_twin(cls: type) -> bool:
    ours = cls.__module__.startswith(("fastformer.nn.", "fastformer.huggingface."))
    return ours and _is_importable(cls)


def _is_importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls


def _is_ours(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return (getattr(function, "__module__", None) or "").startswith("fastformer.")
