"""Gated feed-forward nets, with separate projections for the gate or with one for both."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.backends import activations
from fastformer.blocks import leaves
from fastformer.nn import chains, shortcuts
from fastformer.ops.arguments import autocast, autocast_dtype
from fastformer.ops.gated_feed_forward import gated_feed_forward
from fastformer.structure.links import Link, gate_of, link_of
from fastformer.structure.matcher import Matcher
from fastformer.structure.symbolic import Rules, Trace, Unknown


class _Net(NamedTuple):
    projections: tuple[Link, ...]  # the last one contracts
    activation: Link
    dropout: Link | None  # of the hidden layer


def _read(trace: Trace, result: Any) -> _Net:
    down, hidden = link_of(result) or (None, None)
    dropout, product = link_of(hidden) or (None, hidden)
    gate = gate_of(product)
    if down is None or gate is None or gate.x is not trace.inputs[0] or trace.dtypes_ruled_out:
        raise Unknown("not a gated net")
    return _Net((*gate.inputs, down), gate.activation, dropout)


_NETS = Matcher("forward", Rules(), _read)


class GatedNet(chains.Twin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        looks = len(args) == 1 and not kwargs and chains.is_worth_a_look(args)
        match = _NETS.match_tensors(self, 1) if looks else None
        out = None if match is None else _run(self, match[0], args[0])
        return super().forward(*args, **kwargs) if out is None else out


def is_gated_net(module: nn.Module) -> bool:
    match = _NETS.match_tensors(module, 1)
    if match is None:
        return False
    projections = (chains.resolve(module, link) for link in match[0].projections)
    plain = all(type(each) in leaves.LINEARS and each.bias is None for each in projections)
    return plain and activations.name_of(chains.resolve(module, match[0].activation)) is not None


def _run(module: nn.Module, net: _Net, x: Tensor) -> Tensor | None:
    """None if the call is left to the stock method."""
    name = leaves.activation_name(chains.resolve(module, net.activation))
    rate = 0 if net.dropout is None else leaves.dropout_rate(chains.resolve(module, net.dropout))
    # No formula could repeat the op's dropout, for a second derivative.
    if name is None or rate != 0 or not shortcuts.is_ordinary(x):
        return None
    weights = []
    for link in net.projections:
        projection = chains.resolve(module, link)
        weight = leaves.weight_of(projection)
        if weight is None or weight.dim() != 2 or projection.bias is not None:
            return None
        weights.append(weight)
    *inputs, down = weights
    shape = down.shape[1] * (3 - len(inputs)), x.shape[-1]
    if not shortcuts.can_multiply(x, (down, down.shape), *[(each, shape) for each in inputs]):
        return None
    # Before a frozen weight torch keeps no input, which the caller may then overwrite.
    if torch.is_grad_enabled() and not inputs[0].requires_grad:
        return None
    gate, up = inputs if len(inputs) == 2 else inputs[0].chunk(2)
    tensors = autocast(x, autocast_dtype(x.device)), gate, up, down
    out = gated_feed_forward(*tensors, activation=name)
    return shortcuts.with_any_order(out, partial(_formula, name), *tensors)


def _formula(activation: str, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(activations.FUNCTIONS[activation](F.linear(x, gate)) * F.linear(x, up), down)
