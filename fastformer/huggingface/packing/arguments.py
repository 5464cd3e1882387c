"""What each argument of a layer becomes when its tokens are packed.

An argument's role is read from its shape, once, on the probe: there no two sizes coincide.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fastformer.blocks.layout import Cross, Layout
from fastformer.huggingface.internals import recorded_outputs
from fastformer.huggingface.masks import LazyMask, describe, padding_of

Slot = int | str  # a position or a keyword
Arguments = dict[Slot, Any]


class Tokens:
    """One batch on its way through one stack."""

    def __init__(self, layout: Layout, plain: bool) -> None:
        self.layout = layout
        self.plain = plain  # the layout says all that the padding mask does
        self.records = recorded_outputs()
        self.converted: dict[int, tuple[Any, Any]] = {}  # id: the argument, and what it became
        # The last layer's output in both forms, so that the next need not pack it again.
        self.padded: Tensor | None = None
        self.packed: Tensor | None = None
        self.version: int | None = None

    def is_unchanged(self) -> bool:
        return (
            self.padded is not None
            and self.version is not None
            and self.version == self.padded._version
        )


class Padded(NamedTuple):
    """Stands for the mask of attention that runs padded within a packed layer."""

    mask: Tensor
    layout: Layout


Conversion = Callable[[Tokens, Any, Arguments], Any]


class LayerPlan(NamedTuple):
    hidden: Slot
    mask: Slot
    conversions: tuple[tuple[Slot, Conversion], ...]
    packs_memory: bool = False


class Unpackable(Exception):
    """Its text says why."""


def plan_layer(
    arguments: Arguments, own_attention: bool, relative_bias: bool, passed_on: set[int]
) -> LayerPlan:
    """`passed_on` holds the ids of what earlier layers returned or filled, which stays as it is."""
    first: Slot = 0 if 0 in arguments else "hidden_states"
    batch, length = arguments[first].shape[:2]
    others = {
        slot: value
        for slot, value in arguments.items()
        if slot != first and id(value) not in passed_on
    }
    masks = [slot for slot, value in others.items() if _is_mask(value, batch, length, length)]
    if not masks:
        raise Unpackable("gets no mask for plain attention, so it may mix tokens by other means")
    conversions: dict[Slot, Conversion] = {}
    for memory, value in others.items():
        if isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] != length:
            for slot, mask in others.items():
                if value.shape[0] == batch and _is_mask(mask, batch, length, value.shape[1]):
                    conversions[slot] = _cross_mask
                    conversions[memory] = partial(_memory, slot)
    if own_attention:
        crossing = [slot for slot, conversion in conversions.items() if conversion is _cross_mask]
        conversions = dict.fromkeys(masks[:1] + crossing, _carried)
        for slot, value in others.items():
            if relative_bias and slot not in conversions and getattr(value, "ndim", 0) == 4:
                conversions[slot] = _by_distance
        return LayerPlan(first, masks[0], tuple(conversions.items()))

    packs_memory = bool(conversions)
    conversions |= dict.fromkeys(masks, _self_mask)
    for slot, value in others.items():
        if slot not in conversions:
            axes = [_token_axes(leaf, batch, length) for leaf in tree_leaves(value)]
            if any(axes):
                conversions[slot] = partial(_gathered, axes)
    return LayerPlan(first, masks[0], tuple(conversions.items()), packs_memory)


def is_causal(mask: Tensor) -> bool | None:
    """None if the mask does not tell."""
    if (description := _description(mask)) is not None:
        return description.causal
    found = padding_of(mask)
    return None if found is None else found[1]


def _description(mask: Any) -> Layout | None:
    """What `create_mask` knew of a mask, unless the model may have edited it since."""
    edited = mask.built is not None if isinstance(mask, LazyMask) else False
    return None if edited else getattr(mask, "description", None)


def _is_mask(value: Any, batch: int, queries: int, keys: int) -> bool:
    shapes = (batch, 1, queries, keys), (batch, 1, 1, keys)
    return isinstance(value, Tensor) and value.shape in shapes


def _token_axes(value: Any, batch: int, length: int) -> tuple[int | None, int] | None:
    """Of something that has an entry for each token: its batch axis, if any, and its length's."""
    if not isinstance(value, Tensor):
        return None
    sizes = list(value.shape)
    if sizes.count(length) == 1:
        axis = sizes.index(length)
        return next((i for i in reversed(range(axis)) if sizes[i] == batch), None), axis
    if length not in sizes and sizes[:1] == [batch]:
        raise Unpackable("gets a tensor with an entry for each example")
    return None


def _gathered(
    axes: list[tuple[int | None, int] | None], tokens: Tokens, value: Any, arguments: Arguments
) -> Any:
    if isinstance(value, Tensor):
        return _gather(tokens.layout, value, axes[0])
    each = iter(axes)
    return tree_map(lambda leaf: _gather(tokens.layout, leaf, next(each)), value)


def _gather(layout: Layout, value: Any, axes: tuple[int | None, int] | None) -> Any:
    if axes is None:
        return value
    rows, (batch, axis) = layout.slots()[1].to(value.device), axes
    if batch is None or value.shape[batch] == 1:
        return value.index_select(axis, rows % layout.length)
    packed = value.movedim((batch, axis), (0, 1)).flatten(0, 1).index_select(0, rows)
    return packed[None].movedim((0, 1), (batch, axis))


def _self_mask(tokens: Tokens, mask: Tensor, arguments: Arguments) -> Layout:
    keys, layout = (tokens.plain and _description(mask)) or describe(mask), tokens.layout
    term = keys.bias if keys.mask is None else keys.mask
    if term is not None and tokens.plain:
        if keys.mask is not None and keys.mask.shape[2] == 1:
            term = None
        elif found := padding_of(term):
            return layout._replace(causal=found[1])
    if term is None and not tokens.plain:  # attention then runs padded, and so counts the gaps
        term = layout.slots()[0][:, None, None]
    return layout._replace(causal=keys.causal, window=keys.window).restricted(term)


def _cross_mask(tokens: Tokens, mask: Tensor, arguments: Arguments) -> Cross:
    keys = describe(mask)
    if keys.mask is not None and keys.mask.shape[2] == 1:
        packed = Layout.packed(keys.mask[:, 0, 0].expand(tokens.layout.batch, -1))
        keys = packed if tokens.plain else packed.restricted(keys.mask)
    return Cross(tokens.layout, keys)


def _memory(mask_slot: Slot, tokens: Tokens, memory: Tensor, arguments: Arguments) -> Tensor:
    mask = arguments[mask_slot]
    if id(mask) not in tokens.converted:
        tokens.converted[id(mask)] = mask, _cross_mask(tokens, mask, arguments)
    keys = tokens.converted[id(mask)][1].keys
    return memory if keys.rows is None else keys.pack(memory)[None]


def _carried(tokens: Tokens, mask: Tensor, arguments: Arguments) -> Padded:
    return Padded(mask, tokens.layout)


def _by_distance(tokens: Tokens, bias: Tensor, arguments: Arguments) -> Tensor:
    """Its first column and its first row hold every distance."""
    if not tokens.plain:
        return bias
    return torch.cat((bias[0, :, 1:, 0].flip(1), bias[0, :, 0]), 1)
