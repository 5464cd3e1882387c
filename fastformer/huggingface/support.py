"""Which architectures can take the back end. transformers itself accepts its name for any."""

import dis
import functools
import inspect
import itertools
import sys
import warnings
from types import CodeType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fastformer.huggingface import internals

NAME = "fastformer"
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


def takes_backend(model_class: type[PreTrainedModel]) -> bool:
    """Whether it calls the registered attention, and was written for more than eager's masks.

    Others add the mask to their scores, or leave `is_causal` unset or wrong.
    """
    # transformers decides by reading a class's source file, which for a subclass is the user's.
    library = (c for c in model_class.__mro__ if c.__module__.startswith("transformers.models."))
    architecture = next((c for c in library if issubclass(c, PreTrainedModel)), model_class)
    return internals.declares_fused_attention(model_class) and (
        hasattr(sys.modules.get(architecture.__module__), _REGISTRY)
        or internals.can_switch_attention(architecture)
    )


def calls_registered_attention(module: nn.Module) -> bool:
    cls: type = type(module)
    return any(_REGISTRY in code.co_names for code in _methods(cls))


@functools.cache
def _branches_on_sdpa(module_class: Any) -> bool:
    return any(
        internals.IMPLEMENTATION_PROPERTY in code.co_names and _compares_with_sdpa(code)
        for code in _methods(module_class)
    )


@torch.compiler.assume_constant_result
def branches_on_sdpa(module_class: type) -> bool:
    """Whether it branches on that name, and so takes another kernel's path under ours."""
    return _branches_on_sdpa(module_class)


@torch.compiler.assume_constant_result
def needs_explicit_masks(config_class: type) -> bool:
    """A model that knows "sdpa" by name may take it for the only one that leaves a mask out."""
    models: list[Any] = _models_of(config_class)
    return any(map(_branches_on_sdpa, models))


@functools.cache
def rules_out(config_class: type) -> bool:
    """Whether the configuration belongs to models of which none takes the back end."""
    models = _models_of(config_class)
    return bool(models) and not any(map(takes_backend, models))


def refusal(config_class: type) -> str:
    return (
        f'models with a {config_class.__name__} cannot use attn_implementation="{NAME}": '
        'transformers supports only "eager" for them'
    )


def warn_of_unfit_models() -> None:
    """Some, such as DeBERTa, call nothing that is registered, so the constructor has to look."""
    stock = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(stock)
    def checked(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = stock(model, *args, **kwargs)
        config_class: type = type(model.config)
        if name == NAME and rules_out(config_class):
            warnings.warn(refusal(config_class), stacklevel=1)  # one place, so shown once
        return name

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[assignment]


@functools.cache
def _models_of(config_class: type) -> list[type[PreTrainedModel]]:
    for base in config_class.__mro__:
        name = base.__module__.replace(".configuration_", ".modeling_")
        if name.startswith("transformers.models.") and name in sys.modules:
            return [
                member
                for member in vars(sys.modules[name]).values()
                if isinstance(member, type)
                and issubclass(member, PreTrainedModel)
                and member.__module__ == name
            ]
    return []


@functools.cache
def _methods(module_class: Any) -> list[CodeType]:
    """Compiled code, which a class from a notebook has too. Constructors have already run."""
    return [
        getattr(inspect.unwrap(member), "__code__", member.__code__)
        for base in module_class.__mro__
        if issubclass(base, nn.Module) and base not in (nn.Module, PreTrainedModel)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and name != "__init__"
    ]


def _compares_with_sdpa(code: CodeType) -> bool:
    """Any use of the constant but as a subscript, which only fetches that function."""
    return any(
        "sdpa" in (this.argval if isinstance(this.argval, (tuple, frozenset)) else (this.argval,))
        and following.opname not in ("BINARY_SUBSCR", "BINARY_OP")
        for this, following in itertools.pairwise(dis.get_instructions(code))
    )
