"""Whether anyone is waiting for an attention module's weights in the current forward pass."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fastformer.blocks import leaves
from fastformer.huggingface.internals import recorded_outputs
from fastformer.huggingface.support import calls_registered_attention
from fastformer.nn.swapping import assign

# Present on attention modules that came from "eager": whether the model's caller wants weights.
_ASKED = "_fastformer_weights_asked"


def keep_weights_available(model: nn.Module, undo: ExitStack) -> None:
    """Eager attention always returns weights, so hooks and some models read them unasked."""
    for module in model.modules():
        if calls_registered_attention(module):
            assign(module, _ASKED, False, undo)
    names = list(inspect.signature(model.forward).parameters)
    if "output_attentions" in names and "_fastformer_attention" not in vars(model):
        hook = functools.partial(_pass_request_down, names.index("output_attentions"))
        undo.callback(model.register_forward_pre_hook(hook, with_kwargs=True).remove)


def _pass_request_down(position: int, model: nn.Module, args: Any, kwargs: Any) -> None:
    asked = bool(args[position] if position < len(args) else kwargs.get("output_attentions"))
    for module in model.modules():
        if getattr(module, _ASKED, asked) != asked:
            setattr(module, _ASKED, asked)


def wants_weights(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("output_attentions")
    if asked is None:
        asked = getattr(getattr(module, "config", None), "output_attentions", False)
    if asked or vars(module).get(_ASKED):
        return True
    if _ASKED in vars(module) and (_has_users_hook(module) or any(leaves.GLOBAL_HOOKS)):
        return True
    # GPT-2 and others do not hand the argument down, so only the hooks know.
    recording = any(name.endswith("attentions") for name in recorded_outputs())
    if torch.compiler.is_compiling() or not module.training:
        return recording
    # Checkpointing repeats the call within the backward pass, where it must take the same path.
    if torch._C._current_graph_task_id() == -1:
        vars(module)["_fastformer_recording"] = recording
    return vars(module).get("_fastformer_recording", False)


def is_unobserved(modules: list[nn.Module], kwargs: dict[str, Any]) -> bool:
    """Whether nothing would notice if these were not called. The first is an attention module.

    transformers leaves its own hooks in place after the first call that asks for any output.
    """
    for module in modules:
        if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return False
        if "forward" in module.__dict__ or (
            module._forward_hooks and (_has_users_hook(module) or wants_weights(modules[0], kwargs))
        ):
            return False
    return not any(leaves.GLOBAL_HOOKS)


def _has_users_hook(module: nn.Module) -> bool:
    sources = (getattr(hook, "__module__", "") for hook in module._forward_hooks.values())
    return not all(str(source).startswith(("transformers.", "fastformer.")) for source in sources)
