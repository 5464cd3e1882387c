"""`skip_padding` for any Hugging Face text model: its stock layers run on the real tokens alone.

| File          | Job                                                                       |
| model         | wraps a model's `forward`: reads its arguments, and decides for this call |
| stack         | wraps a list of layers: packs what goes into each, unpacks what comes out |
| kept          | which positions are computed: the real ones, and those that a head reads  |
| arguments     | what each of a layer's arguments becomes                                  |
| own_attention | attention that ignores transformers' interface runs padded                |
| relative      | position biases that depend on distance alone                             |
| probe, proof  | a tiny batch, on which packing must match padding before it is trusted    |
| watch         | ops whose result depends on how many tokens share a row                   |
| encoder       | the BERT family under `torch.compile`, where no probe can run             |
| spans         | question answering                                                        |
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn
from transformers import PreTrainedModel

from fastformer.huggingface.internals import attention_implementation
from fastformer.huggingface.packing import relative
from fastformer.huggingface.packing.encoder import Encoder
from fastformer.huggingface.packing.model import STATE, PackingModel, Verdicts
from fastformer.huggingface.packing.own_attention import OwnAttention
from fastformer.huggingface.packing.stack import Stack
from fastformer.huggingface.support import NAME, calls_registered_attention
from fastformer.nn.swapping import assign, fuse_on_top


def set_packing(root: nn.Module, wanted: bool, undo: ExitStack) -> list[str]:
    """Turn packing on or off for the models within `root`, and name the layers that it reaches."""
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    # A model whose call we cannot see could hand labels to a loss that reads the padding.
    hidden = {inner for model in models if "forward" in vars(model) for inner in model.modules()}
    if wanted and hidden:
        message = "skip_padding has no effect on a model whose forward has been replaced"
        warnings.warn(f"{message}; call accelerate first", stacklevel=3)
    stacks = {
        stack: model
        for model in models
        if wanted and model not in hidden and _takes_text(model)
        for stack in _stacks(model)
    }
    for model in models:
        if model not in hidden and any(module in stacks for module in model.modules()):
            fuse_on_top(model, PackingModel)
            assign(model, STATE, Verdicts(), undo)
        elif isinstance(model, PackingModel):
            assign(model, STATE, None, undo)
        for encoder in (child for child in model.children() if isinstance(child, Encoder)):
            assign(encoder, "skip_padding", False, undo)
    for stack, model in stacks.items():
        fuse_on_top(stack, Stack)
        registered = attention_implementation(model.config) == NAME
        for module in _innermost_attention(stack):
            if not (registered and calls_registered_attention(module)):
                fuse_on_top(module, relative.twin_of(module) or OwnAttention)
            elif hasattr(module, "compute_bias"):
                fuse_on_top(
                    module, relative.T5Attention if relative.is_t5(module) else OwnAttention
                )
    return [type(stack[0]).__name__ for stack in stacks]


def _takes_text(model: PreTrainedModel) -> bool:
    names = inspect.signature(model.forward).parameters
    return "attention_mask" in names and ("input_ids" in names or "inputs_embeds" in names)


def _stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost lists of layers with attention in them, short of other models."""
    for child in module.children():
        if isinstance(child, nn.ModuleList) and not isinstance(
            next(iter(child), None), nn.ModuleList
        ):
            if any(map(_is_attention, child.modules())):
                yield child
        elif not isinstance(child, PreTrainedModel):
            yield from _stacks(child)


def _is_attention(module: nn.Module) -> bool:
    named = any("Attention" in base.__name__ for base in type(module).__mro__)
    return named or calls_registered_attention(module)


def _innermost_attention(module: nn.Module) -> list[nn.Module]:
    if calls_registered_attention(module):
        return [module]
    inner = [found for child in module.children() for found in _innermost_attention(child)]
    return inner or ([module] if _is_attention(module) else [])
