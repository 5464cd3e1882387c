"""Finds tools that take a tensor's first axis for examples, which packed tokens would mislead."""

from collections.abc import Iterable
from functools import partial
from operator import is_not
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# Their forward hooks hold something for each example: activations, or the adapter that it uses.
_PACKAGES = ("backpack", "fastDP", "opacus", "peft", "private_transformers")
_is_module: Any = partial(is_not, None)  # a container's truth would be its length


def descendants(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, with repeats, and cheap enough for every call."""
    found = [root]
    for module in found:
        found += filter(_is_module, module._modules.values())
    return found


def per_example_tool(modules: Iterable[nn.Module]) -> str | None:
    """Why these modules must see padded batches, or None. Such tools can arrive at any time."""
    if torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks:
        return "a global backward hook may take the first axis for examples"
    for module in modules:
        if module._backward_hooks or module._backward_pre_hooks:
            name = type(module).__name__
            return f"a backward hook on {name} may take the first axis for examples, as Opacus does"
        if module._forward_hooks or module._forward_pre_hooks:
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                if (package := source_of(hook).partition(".")[0]) in _PACKAGES:
                    return f"a hook of {package} takes the first axis for examples"
        for parameter in module._parameters.values():
            if hasattr(parameter, "grad_sample") or type(parameter).__name__ == "ExpandedWeight":
                return "per-sample gradients take the first axis for examples"
    return None


def source_of(hook: Any) -> str:
    """The name of the Python module that defines a hook."""
    while isinstance(hook, partial):
        hook = hook.func
    return getattr(hook, "__module__", None) or ""
