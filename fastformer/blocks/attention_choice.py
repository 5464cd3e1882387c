"""Whether a fused layer's attention runs on our kernels or on torch's, by its class of size."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, lengths, torch_packed, verdicts
from fastformer.backends.interface import Bound
from fastformer.backends.reference import attention
from fastformer.backends.verdicts import size_class
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.ops.attention_routes import Rival, contest

# Seconds that torch's kernel has to save, for the host's time that it costs: a few dozen small ops
# within the node, or else the composed layer, of which a busy card hides the most. Both estimates.
_SAVING_WITHIN, _SAVING_TO_LEAVE = 50e-6, 250e-6


def bound_class(layout: Layout, device: torch.device) -> int:
    """What a recording of packed tokens holds of their length: the bound for torch's kernels."""
    return size_class(layout.length) if verdicts.can_time(device) else 0


def size_classes(x: Tensor, context: Context) -> Hashable:
    """All of a call's sizes that `settle` and the first-use check go by."""
    classes: list[Any] = [size_class(context.layout.batch), torch.is_grad_enabled()]
    for layout, tokens in ((context.layout, x), (context.memory_layout, context.memory)):
        if layout is None or tokens is None:
            continue
        length = layout.length
        if layout.cu_seqlens is not None:
            length = lengths.typical_length(_count(tokens), layout.batch, length)
        by_pair = [t is not None and t.shape[2] > 1 for t in (layout.mask, layout.bias)]
        classes += size_class(length), bound_class(layout, x.device), *by_pair
    return tuple(classes)


def example(
    request: attention.Request, x: Tensor, context: Context, cross: bool
) -> attention.Inputs:
    """The layer's attention inputs, with a query, key and value that have no memory."""
    queries = context.layout
    keys: Any = context.memory_layout if cross else queries

    def heads(layout: Layout, tokens: Any, count: int) -> Tensor:
        rows = (layout.batch, layout.length) if layout.cu_seqlens is None else (_count(tokens),)
        made = torch.empty(*rows, count, request.key_size, dtype=request.dtype, device="meta")
        return made.transpose(1, 2) if layout.cu_seqlens is None else made

    query = heads(queries, x, request.heads)
    key = heads(keys, context.memory if cross else x, request.key_heads)
    terms = keys.mask, keys.bias, None, queries.cu_seqlens, keys.cu_seqlens, None
    return attention.Inputs(query, key, key, *terms, Bound(queries.length), Bound(keys.length))


def settle(
    plan: attention.Plan, shapes: attention.Inputs, trains: bool, shares_offsets: bool
) -> tuple[Any, choice.Choice]:
    """The plan that the node is to run, or None if the layer should leave it for the sake of
    torch's attention; and the winner.
    """
    ours = choice.Choice(plan.backend.name, "")
    winner, rival = contest(plan.request, ours, shapes, trains, shares_offsets, _least_saving)
    if rival is None:
        return plan, winner
    if rival.packed_route is None or not _stays_in_node(rival):
        return None, winner
    return torch_packed.Plan(plan.backend, plan.request, rival.packed_route), winner


def _stays_in_node(rival: Rival) -> bool:
    return rival.packed_route in ("flash", "efficient")


def _least_saving(rival: Rival) -> float:
    return _SAVING_WITHIN if _stays_in_node(rival) else _SAVING_TO_LEAVE


def _count(tokens: Tensor) -> int:
    return tokens.numel() // tokens.shape[-1]
