"""Every private name of transformers that this package uses. A new release can break them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch.torch_version import TorchVersion
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import deprecation, output_capturing

IMPLEMENTATION_PROPERTY = "_attn_implementation"
# Where a configuration keeps its choice. The public setter also changes every sub-configuration.
IMPLEMENTATION_ATTRIBUTE = "_attn_implementation_internal"


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def declares_fused_attention(model_class: type[PreTrainedModel]) -> bool:
    return model_class._supports_sdpa or model_class._supports_flash_attn


def can_switch_attention(model_class: type[PreTrainedModel]) -> bool:
    """transformers decides this by reading the file that defines the class."""
    return model_class._can_set_attn_implementation()


def adds_boolean_masks(config: PreTrainedConfig) -> bool:
    """Whether the model claims to support "sdpa", and yet adds its mask to the scores."""
    return config.model_type == "glm_moe_dsa" and TorchVersion(transformers.__version__) < "5.15"


def has_own_loss_function(model: PreTrainedModel) -> bool:
    """Whether one was assigned to `loss_function`. Reading that logs a warning for some heads."""
    return hasattr(model, "_loss_function")


def recorded_outputs() -> dict[str, Any]:
    """A list that the hooks fill, under the name of each output that the caller asked for."""
    collector = output_capturing._active_collector
    if torch.compiler.is_compiling() and not collector.compiling:
        return {}  # set outside the graph, in a variable that dynamo cannot read
    return collector.get() or {}


def plain_function(function: Any) -> Any:
    """Where `kernels` is installed, a function that a Hub kernel may stand in for is a module."""
    forward = getattr(type(function), "forward", None)
    if inspect.isfunction(forward) and _is_of_kernels(forward, "forward"):
        return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def _is_of_kernels(function: Any, name: str) -> bool:
    return (
        function.__globals__["__name__"].startswith("kernels.")
        and function.__code__.co_name == name
    )


def only_passes_on(wrapper: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether it is a wrapper of transformers' that changes nothing about this call.

    A layer's checkpointing is done by its outermost wrapper, before any `forward` is read.
    """
    if _is_of_kernels(wrapper, "new_forward"):
        return True
    if not wrapper.__globals__["__name__"].startswith("transformers."):
        return False
    if wrapper.__code__.co_name == "forward_with_checkpointing":
        return True
    if wrapper.__globals__ is not vars(deprecation) or not hasattr(wrapper, "__wrapped__"):
        return False
    held = inspect.getclosurevars(wrapper).nonlocals
    return "old_name" in held and held["old_name"] not in keywords
