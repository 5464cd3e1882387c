"""Switches the attention implementation that a model's configurations name, and back."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastformer.huggingface import attention, recording
from fastformer.huggingface.empty_rows import FromEager
from fastformer.huggingface.internals import (
    IMPLEMENTATION_ATTRIBUTE,
    adds_boolean_masks,
    attention_implementation,
)
from fastformer.huggingface.support import (
    NAME,
    branches_on_sdpa,
    calls_registered_attention,
    takes_backend,
)
from fastformer.nn.swapping import assign, computes_as

# On the model, since a configuration saves its attributes: each one changed, with its earlier name.
_BEFORE = "_fastformer_implementations_before"
# These ask for "sdpa" only to learn whether a mask may be None, and for them ours never is.
_HARMLESS_TESTS = ("transformers.models.gemma4.", "transformers.models.gemma4_unified.")


def swap_attention(root: nn.Module, undo: ExitStack) -> tuple[list[str], list[str]]:
    """Switch each model within `root` that can take our attention.

    Returns the names of the outermost that were switched, and a sentence on each that was not.
    """
    sharing_a_config = defaultdict(list)
    for model in _models(root):
        sharing_a_config[id(model.config)].append(model)
    taken, kept, sentences = [], set(), []
    for key, models in sharing_a_config.items():
        modules = [module for model in models for module in _own_modules(model)]
        # A user's head on a stock body rarely declares any support, so one that can is enough.
        reasons = [_reason_in_modules(modules) or _reason_to_keep(model) for model in models]
        taken += [model for model, reason in zip(models, reasons, strict=True) if not reason]
        if all(reasons):
            kept.add(key)
            if any(map(_is_attention, modules)):
                name = type(models[0]).__name__
                sentences.append(f"{name} keeps its own attention: {reasons[-1]}")

    # Everything is read first, because a model's configurations include those of the inner ones.
    changes = {m: [(c, attention_implementation(c)) for c in _configs(m, kept)] for m in taken}
    for model in taken:
        if attention_implementation(model.config) == "eager":
            recording.keep_weights_available(model, undo)
            assign(model, "_fastformer_from_eager", FromEager(model.config), undo)
    for model, before in changes.items():
        for config, _ in before:
            assign(config, IMPLEMENTATION_ATTRIBUTE, NAME, undo)
        changed = [(config, name) for config, name in before if name != NAME]
        assign(model, _BEFORE, [*changed, *vars(model).get(_BEFORE, ())], undo)
        # Unpickling this reference imports the package, which registers the name.
        assign(model, "_fastformer_attention", attention.attention_forward, undo)
    inner = {module for model in taken for module in list(model.modules())[1:]}
    names = [type(model).__name__ for model in taken if model not in inner]
    return names, list(dict.fromkeys(sentences))


def restore_attention(root: nn.Module) -> None:
    """Each configuration gets its earlier name or, where none is known, the model's default."""
    models = _models(root)
    for model in models:
        for config, name in vars(model).get(_BEFORE, ()):
            if attention_implementation(config) == NAME:
                setattr(config, IMPLEMENTATION_ATTRIBUTE, name)
    for model in reversed(models):  # the innermost knows best
        for config in _configs(model, set()):
            if attention_implementation(config) == NAME:
                default = model.get_correct_attn_implementation(None)
                setattr(config, IMPLEMENTATION_ATTRIBUTE, default)


def give_way_to_continuous_batching() -> None:
    """`generate_batch` refuses any name but transformers' own, and there is no hook for it."""
    stock = GenerationMixin.init_continuous_batching

    @functools.wraps(stock)
    def start(model: Any, *args: Any, **kwargs: Any) -> Any:
        if attention_implementation(model.config) == NAME:
            restore_attention(model)
            warnings.warn(
                f"continuous batching needs transformers' attention, so {type(model).__name__} "
                "has it back until accelerate is called again",
                stacklevel=1,
            )
        return stock(model, *args, **kwargs)

    GenerationMixin.init_continuous_batching = start  # type: ignore[method-assign, assignment]


def _reason_to_keep(model: PreTrainedModel) -> str | None:
    name = attention_implementation(model.config)
    if not takes_backend(type(model)):
        return "transformers has no fused attention for it"
    if not any(map(calls_registered_attention, model.modules())):
        return "it never calls transformers' attention interface"
    if name not in (None, "eager", NAME) and not _is_plain_attention(name):
        return f'"{name}" may compute something else than plain attention'
    if model.config.output_attentions:
        return 'transformers saves a config with output_attentions only under "eager"'
    if name == "eager" and adds_boolean_masks(model.config):
        return "this release of transformers computes something else for it under sdpa's masks"
    if name not in ("sdpa", NAME) and any(map(_is_custom_attention, model.modules())):
        return "a custom attention module would be handed another kind of mask"
    return None


def _reason_in_modules(modules: list[nn.Module]) -> str | None:
    for cls in map(type, modules):
        if branches_on_sdpa(cls) and not cls.__module__.startswith(_HARMLESS_TESTS):
            return f'{cls.__name__} takes another path unless the name is "sdpa"'
    return None


def _is_plain_attention(name: Any) -> bool:
    """Not a paged cache's, nor what a user or a library registered, even under a stock name."""
    source = getattr(ALL_ATTENTION_FUNCTIONS.get(name), "__module__", "")
    return "paged" not in name and source.startswith("transformers.")


def _is_attention(module: nn.Module) -> bool:
    named = any("Attention" in base.__name__ for base in type(module).__mro__)
    return named and not isinstance(module, nn.MultiheadAttention)


def _is_custom_attention(module: nn.Module) -> bool:
    classes = type(module).__mro__
    if not _is_attention(module) or any(c.__module__.startswith("fastformer.") for c in classes):
        return False
    stock = next((base for base in classes if base.__module__.startswith("transformers")), None)
    return stock is None or not computes_as(module, stock)


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all below it, short of other models."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def _models(root: nn.Module) -> list[PreTrainedModel]:
    return [module for module in root.modules() if isinstance(module, PreTrainedModel)]


def _configs(model: PreTrainedModel, kept: set[int]) -> Iterator[PreTrainedConfig]:
    """Masks may be built from one configuration and used under another, so all change together."""
    pending = [getattr(module, "config", None) for module in model.modules()]
    seen = set(kept)
    while pending:
        config = pending.pop()
        if isinstance(config, PreTrainedConfig) and id(config) not in seen:
            seen.add(id(config))
            pending += [getattr(config, name, None) for name in config.sub_configs]
            yield config
