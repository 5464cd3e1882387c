"""Runs a group of submodules as one fused op, or calls them in turn when any of them is wrapped.

Reading `.weight` would bypass LoRA, a parametrisation, quantisation or a hook. These can arrive at
any time, so every call looks again.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fastformer.backends import activations
from fastformer.ops.arguments import autocast, autocast_dtype
from fastformer.ops.dropout import add_dropout
from fastformer.ops.feed_forward import feed_forward
from fastformer.ops.gated_feed_forward import gated_feed_forward
from fastformer.ops.layer_norm import add_layer_norm
from fastformer.ops.linear import linear
from fastformer.ops.norm import autocast_widens
from fastformer.ops.rms_norm import add_offset_rms_norm


class NormKind(NamedTuple):
    """A norm has a `weight`, and if it is centred, a `bias`."""

    centred: bool  # LayerNorm, rather than RMSNorm
    eps: str  # the attribute's name
    offset: float = 0.0  # added to the weight


# The classes that are known to do just what their name says. Each projection has a `weight` and a
# `bias`, and True here if the weight is [inputs, outputs].
LINEARS: dict[type, bool] = {nn.Linear: False, NonDynamicallyQuantizableLinear: False}
DROPOUTS: list[type] = [nn.Dropout]  # torch 2.8 cannot trace a search in a set
NORMS: dict[type, NormKind] = {
    nn.LayerNorm: NormKind(True, "eps"),
    nn.RMSNorm: NormKind(False, "eps"),
}

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(getattr(torch_module, f"_global{name}") for name in _HOOKS)
hooks_of = itemgetter(*_HOOKS)  # takes a module's `vars`
_ORDINARY_WEIGHTS = (nn.Parameter, Tensor, type(None))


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
    """With a weight of [outputs, inputs]."""
    return LINEARS.get(type(module)) is False and weight_of(module) is not None


def weight_of(projection: Any) -> Tensor | None:
    """As [outputs, inputs], or None if the module has to be called."""
    transposed = LINEARS.get(type(projection))
    if transposed is None or is_intercepted(projection):
        return None
    if type(projection.weight) not in _ORDINARY_WEIGHTS:
        return None
    return projection.weight.t() if transposed else projection.weight


def input_width(projection: Any) -> int:
    weight = weight_of(projection)
    if weight is not None:
        return weight.shape[1]
    return projection.in_features if hasattr(projection, "in_features") else projection.nx


def _is_plain_norm(module: Any) -> bool:
    kind = NORMS.get(type(module))
    if kind is None or is_intercepted(module) or getattr(module, kind.eps) is None:
        return False
    over_last_axis = len(module.__dict__.get("normalized_shape", (None,))) == 1
    return over_last_axis and type(module.weight) in _ORDINARY_WEIGHTS


def _fused_norm(x: Tensor, residual: Tensor | None, norm: Any, **options: Any) -> Any:
    kind = NORMS[type(norm)]
    eps = getattr(norm, kind.eps)
    if kind.centred:
        return add_layer_norm(x, residual, norm.weight, norm.bias, eps=eps, **options)
    return add_offset_rms_norm(x, residual, norm.weight, kind.offset, eps=eps, **options)


def dropout_rate(dropout: Any) -> float | None:
    """The rate in force, or None if the module has to be called. Also takes a rate, or None."""
    if dropout is None or isinstance(dropout, float):
        return dropout or 0.0
    if type(dropout) not in DROPOUTS or is_intercepted(dropout):
        return None
    return dropout.p if dropout.training else 0.0


def activation_name(activation: Any) -> str | None:
    """What `feed_forward` calls this function or module, or None if it has to be called."""
    if isinstance(activation, nn.Module) and is_intercepted(activation):
        return None
    return activations.name_of(activation)


def project(x: Tensor, projection: Any) -> Tensor:
    weight = weight_of(projection)
    return projection(x) if weight is None else linear(x, weight, projection.bias)


def project_each(x: Tensor, *projections: Any) -> list[Tensor]:
    """Under autocast, the plain projections share one cast of `x`."""
    cast = autocast(x, autocast_dtype(x.device))
    return [project(x if weight_of(each) is None else cast, each) for each in projections]


def split_heads(x: Tensor, head_size: int) -> Tensor:
    """[..., H·D] as [..., H, D]. ONNX's tracer would fix the other sizes of an `unflatten`."""
    if torch._C._get_tracing_state():
        return x.reshape(*x.shape[:-1], -1, head_size)
    return x.unflatten(-1, (-1, head_size))


def normalize(x: Tensor, norm: Any) -> Tensor:
    return _fused_norm(x, None, norm) if _is_plain_norm(norm) else norm(x)


def add_and_normalize(
    x: Tensor, dropout: Any, residual: Tensor, norm: Any, return_sum: bool = False
) -> Any:
    """norm(residual + dropout(x)), with the sum if asked."""
    if not _is_plain_norm(norm):
        total = add(x, dropout, residual)
        return (norm(total), total) if return_sum else norm(total)
    rate = dropout_rate(dropout)
    if rate is None:
        x, rate = dropout(x), 0.0
    if not return_sum and autocast_widens(x, NORMS[type(norm)].centred):
        residual = residual.float()  # as torch's post-norm gives fp32
    return _fused_norm(x, residual, norm, dropout_p=rate, return_sum=return_sum)


def add(x: Tensor, dropout: Any, residual: Tensor | None) -> Tensor:
    """residual + dropout(x), or dropout(x) alone."""
    rate = dropout_rate(dropout)
    if rate is None:
        x, rate = dropout(x), 0.0
    return add_dropout(x, residual, rate)


def expand_and_contract(
    x: Tensor, first: Any, activation: Callable[[Tensor], Tensor], dropout: Any, second: Any
) -> Tensor:
    """second(dropout(activation(first(x))))."""
    name, rate = activation_name(activation), dropout_rate(dropout)
    w1, w2 = weight_of(first), weight_of(second)
    if name and rate is not None and w1 is not None and w2 is not None:
        return feed_forward(x, w1, first.bias, w2, second.bias, activation=name, dropout_p=rate)
    return project(add(activation(project(x, first)), dropout, None), second)


def gate_and_contract(
    x: Tensor,
    inputs: Sequence[Any],
    activation: Callable[[Tensor], Tensor],
    dropout: Any,
    second: Any,
) -> Tensor:
    """second(dropout(activation(gate(x)) * up(x))), of two `inputs` or of one that holds both."""
    name, rate = activation_name(activation), dropout_rate(dropout)
    weights = [w for p in (*inputs, second) if (w := weight_of(p)) is not None and p.bias is None]
    if name and rate is not None and len(weights) == len(inputs) + 1:
        w_gate, w_up = weights[0].chunk(2) if len(inputs) == 1 else weights[:2]
        return gated_feed_forward(x, w_gate, w_up, weights[-1], activation=name, dropout_p=rate)
    projected = project_each(x, *inputs)
    gate, up = projected[0].chunk(2, -1) if len(inputs) == 1 else projected
    return project(add(activation(gate) * up, dropout, None), second)
