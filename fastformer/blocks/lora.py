"""Reads peft's plain LoRA layer as a base projection and two thin ones. peft is never imported."""

from typing import Any, NamedTuple

from torch import nn

from fastformer.blocks import leaves


class Adapter(NamedTuple):
    """Adds scale·B·A·dropout(x). A and B follow the base's weight and bias among the parameters."""

    scale: float
    dropout_p: float


def read(module: Any, parameters: list[Any]) -> tuple[int, bool, Adapter | None]:
    """The projection's fact; appends its parameters. Raises KeyError for any other module."""
    kind, state, parts = type(module), module.__dict__, module._modules
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        raise KeyError(kind)
    base, adapters = parts["base_layer"], parts["lora_A"]._modules
    disabled, merged = state["_disable_adapters"], state["merged_adapters"]
    names = [] if disabled or merged else [*filter(adapters.__contains__, module.active_adapters)]
    called = [base]
    for name in names:
        called += (
            adapters[name],
            parts["lora_B"]._modules[name],
            parts["lora_dropout"]._modules[name],
        )
    # Called in this state, it would undo the merge. Variants, such as DoRA, compute more.
    if (
        (disabled and merged)
        or len(names) > 1
        or not state["lora_variant"].keys().isdisjoint(names)
    ):
        raise KeyError(names)
    for each in called:
        if any(leaves.hooks_of(each.__dict__)) or "forward" in each.__dict__:
            raise KeyError(each)

    index, transposed, own = len(parameters), leaves.LINEARS[type(base)], base._parameters
    parameters += own["weight"], own["bias"]
    if not names:
        return index, transposed, None
    _, down, up, dropout = called
    if {type(down), type(up)} != {nn.Linear} or type(dropout) not in (
        nn.Identity,
        *leaves.DROPOUTS,
    ):
        raise KeyError(called)
    if down._parameters["bias"] is not None or up._parameters["bias"] is not None:
        raise KeyError("bias")
    parameters += down._parameters["weight"], up._parameters["weight"]
    rate = dropout.p if type(dropout) is not nn.Identity and dropout.training else 0.0
    return index, transposed, Adapter(float(state["scaling"][names[0]]), rate)
