"""Which architectures can take the back end. transformers itself accepts its name for any."""

import functools
import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from fastformer.huggingface.internals import calls_registered_attention, declares_fused_attention

NAME = "fastformer"


def takes_backend(model_class: type[PreTrainedModel]) -> bool:
    """Whether it calls the registered attention, and was written for more than eager's masks.

    Others add the mask to their scores, or leave `is_causal` unset or wrong.
    """
    # transformers decides by reading a class's source file, which for a subclass is the user's.
    library = (c for c in model_class.__mro__ if c.__module__.startswith("transformers.models."))
    architecture = next((c for c in library if issubclass(c, PreTrainedModel)), model_class)
    return declares_fused_attention(model_class) and calls_registered_attention(architecture)


@functools.cache
def rules_out(config_class: type) -> bool:
    """Whether the configuration belongs to models of which none takes the back end."""
    for base in config_class.__mro__:
        name = base.__module__.replace(".configuration_", ".modeling_")
        if name.startswith("transformers.models.") and name in sys.modules:
            models = [
                member
                for member in vars(sys.modules[name]).values()
                if isinstance(member, type)
                and issubclass(member, PreTrainedModel)
                and member.__module__ == name
            ]
            return bool(models) and not any(map(takes_backend, models))
    return False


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
