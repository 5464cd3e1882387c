"""Runs a group of submodules as one fused op, or calls them in turn when any of them is wrapped.

Reading `.weight` would bypass LoRA, a parametrisation, quantisation or a hook. These can arrive at
any time, so every call looks again.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fastformer.ops.arguments import autocast, autocast_dtype
from fastformer.ops.feed_forward import feed_forward
from fastformer.ops.layer_norm import add_layer_norm
from fastformer.ops.linear import linear

_ORDINARY_WEIGHTS = (nn.Parameter, Tensor, type(None))
_ACTIVATION_FUNCTIONS = (
    (F.relu, "relu"),
    (torch.relu, "relu"),
    (F.gelu, "gelu"),
    (F.silu, "silu"),
)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling the module does more than run the `forward` of its class."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_plain(module: Any, *classes: type) -> bool:
    return type(module) in classes and not is_intercepted(module)


def is_plain_linear(module: Any) -> bool:
    plain = is_plain(module, nn.Linear, NonDynamicallyQuantizableLinear)
    return plain and type(module.weight) in _ORDINARY_WEIGHTS


def _is_plain_norm(module: Any) -> bool:
    plain = is_plain(module, nn.LayerNorm) and len(module.normalized_shape) == 1
    return plain and type(module.weight) in _ORDINARY_WEIGHTS


def dropout_rate(dropout: Any) -> float | None:
    """The rate in force, or None if the module has to be called."""
    if dropout is None:
        return 0.0
    if not is_plain(dropout, nn.Dropout):
        return None
    return dropout.p if dropout.training else 0.0


def activation_name(activation: Any) -> str | None:
    """What `feed_forward` calls this function or module, or None if it has to be called."""
    if is_plain(activation, nn.GELU):
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    if is_plain(activation, nn.ReLU, nn.SiLU):
        return "relu" if type(activation) is nn.ReLU else "silu"
    for function, name in _ACTIVATION_FUNCTIONS:
        if activation is function:
            return name
    return None


def apply_weights(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A quantised or sharded weight knows `F.linear`, and nothing of our product."""
    return (linear if type(weight) in _ORDINARY_WEIGHTS else F.linear)(x, weight, bias)


def project(x: Tensor, projection: Any) -> Tensor:
    if is_plain_linear(projection):
        return linear(x, projection.weight, projection.bias)
    return projection(x)


def project_each(x: Tensor, *projections: Any) -> list[Tensor]:
    """Under autocast, the projections share one cast of `x`."""
    cast = autocast(x, autocast_dtype(x.device))
    return [linear(cast, p.weight, p.bias) if is_plain_linear(p) else p(x) for p in projections]


def add_and_normalize(
    x: Tensor, dropout: Any, residual: Tensor, norm: Any, return_sum: bool = False
) -> Any:
    """norm(residual + dropout(x)), with the sum if asked. `dropout` may be None."""
    rate = dropout_rate(dropout)
    if rate is None:
        x, rate = dropout(x), 0.0
    if _is_plain_norm(norm):
        options: dict[str, Any] = {"dropout_p": rate, "eps": norm.eps, "return_sum": return_sum}
        return add_layer_norm(x, residual, norm.weight, norm.bias, **options)
    total = residual + F.dropout(x, rate)
    return (norm(total), total) if return_sum else norm(total)


def add(x: Tensor, dropout: Any, residual: Tensor | None) -> Tensor:
    """residual + dropout(x), or dropout(x) alone."""
    rate = dropout_rate(dropout)
    if rate and x.is_cpu:  # torch's draw costs several times the norm that is thrown away here
        return add_layer_norm(x, residual, None, None, dropout_p=rate, return_sum=True)[1]
    return dropout(x) if residual is None else residual + dropout(x)


def expand_and_contract(
    x: Tensor,
    first: Any,
    activation: Callable[[Tensor], Tensor],
    dropout: Any,
    second: Any,
    name_activation: Callable[[Any], str | None] = activation_name,
) -> Tensor:
    """second(dropout(activation(first(x)))). `dropout` may be None."""
    name, rate = name_activation(activation), dropout_rate(dropout)
    if name and rate is not None and is_plain_linear(first) and is_plain_linear(second):
        weights = first.weight, first.bias, second.weight, second.bias
        return feed_forward(x, *weights, activation=name, dropout_p=rate)
    hidden = activation(project(x, first))
    return project(hidden if dropout is None else dropout(hidden), second)
