"""`accelerate` swaps fused modules into an existing model, and `restore` takes them out."""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack
from typing import TypeVar

from torch import nn

from fastformer.blocks import frozen
from fastformer.nn import stacks
from fastformer.nn.leaves import swap_leaves
from fastformer.nn.restoring import restore_module
from fastformer.nn.swapping import assign, fuse, logger

Model = TypeVar("Model", bound=nn.Module)

_TORCH_ORIGINALS = {fused: stock for stock, fused in stacks.FUSED_CLASSES.items()}
_WHAT_A_FLAG_NEEDS = {
    "skip_padding": "torch.nn.TransformerEncoder or Hugging Face text model with attention",
    "skip_logits": "language model of transformers' with its stock forward",
}


def accelerate(model: Model, *, skip_padding: bool = False, skip_logits: bool = False) -> Model:
    """Swap fused layers into `model`, in place, and return it. Parameters stay the same objects.

    It fuses torch.nn's Transformer modules, Hugging Face's attention and usual layers, and the
    MLPs and dropout of any model. The flags of the latest call hold.

    Args:
        skip_padding: run stacks of layers on the real tokens alone, and on what a head reads.
        skip_logits: a causal, masked or sequence-to-sequence language model in training mode,
            given labels, uses the fused loss and returns no logits.
    """
    _check_model(model)
    flags = {"skip_padding": skip_padding, "skip_logits": skip_logits}
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")

    modules = list(model.modules())
    with ExitStack() as undo:
        for module in modules:
            undo.callback(object.__setattr__, module, "__class__", type(module))
        fused_classes, swapped = stacks.FUSED_CLASSES, Counter[str]()
        left_alone, set_packing, prepare = [], None, None
        if any(map(_is_from_transformers, modules)):
            try:
                from fastformer.huggingface import implementation, layers, losses, packing, swaps
            except ImportError as error:
                left_alone.append(f"transformers' modules stay as they are: {error}")
            else:
                fused_classes = fused_classes | swaps.FUSED_CLASSES | losses.fused_classes(model)
                set_packing, prepare = packing.set_packing, layers.prepare_for_compiler
                names, left_alone = implementation.swap_attention(model, undo)
                swapped.update(f"attention of {name}" for name in names)
                swapped.update(layers.swap_layers(model))

        # The class of a whole model changes only for the flag that needs it to.
        wanted = {
            stock: fused
            for stock, fused in fused_classes.items()
            if skip_logits or not hasattr(fused, "skip_logits")
        }
        swapped.update(type(module).__name__ for module in modules if fuse(module, wanted))
        swapped.update(swap_leaves(model, undo))
        if prepare:
            prepare(model)
        for module in modules:
            if stock := _TORCH_ORIGINALS.get(type(module)):
                # torch.fx tells by this name which modules to call as they are.
                assign(module, "__module__", stock.__module__, undo)

        idle_flags = []
        for name, value in flags.items():
            classes = tuple(fused for fused in fused_classes.values() if hasattr(fused, name))
            takers = [module for module in modules if isinstance(module, classes)]
            for module in takers:
                assign(module, name, value, undo)
            if value and not takers:
                idle_flags.append(name)
        # Last, since it wraps whatever the other swaps have made.
        if set_packing and (packed := set_packing(model, skip_padding, undo)):
            swapped.update(f"packing of {name}" for name in packed)
            idle_flags = [name for name in idle_flags if name != "skip_padding"]
        _report(model, swapped, left_alone, idle_flags)
        undo.pop_all()
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`. Modules built from `fastformer.nn` stay."""
    _check_model(model)
    if "fastformer.huggingface" in sys.modules:
        from fastformer.huggingface import implementation

        implementation.restore_attention(model)
    for module in model.modules():
        restore_module(module)
    for parameter in model.parameters():
        frozen.forget(parameter)
    return model


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _is_from_transformers(module: nn.Module) -> bool:
    return any(base.__module__.startswith("transformers.") for base in type(module).__mro__)


def _report(
    model: nn.Module, swapped: Counter[str], left_alone: list[str], idle_flags: list[str]
) -> None:
    name = type(model).__name__
    if not swapped:
        reasons = [f"accelerate found nothing to swap in {name}", *left_alone]
        warnings.warn("; ".join(reasons), stacklevel=3)
        return
    if left_alone:
        warnings.warn("; ".join(left_alone), stacklevel=3)
    parts = (part if count == 1 else f"{count} × {part}" for part, count in swapped.items())
    logger.info("swapped in %s: %s", name, ", ".join(parts))
    for flag in idle_flags:
        message = f"{flag} has no effect: {name} holds no {_WHAT_A_FLAG_NEEDS[flag]}"
        warnings.warn(message, stacklevel=3)
