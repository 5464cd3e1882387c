"""A block as a sequence of public ops, and of calls to whichever submodules are not plain."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.blocks.layout import Layout
from fastformer.blocks.spec import (
    Attention,
    Block,
    Dropout,
    FeedForward,
    GatedFeedForward,
    Rate,
    Weights,
)
from fastformer.ops.rotary import rotary


class Cache(Protocol):
    """One layer's keys and values in decoding. Tensors are [hypotheses, H, D]."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...

    def attend_to_memory(self, query: Tensor) -> Tensor: ...


class Rotation(NamedTuple):
    """Tables that broadcast to the tokens' axes. Of their last, the first `pairs` are read."""

    cos: Tensor
    sin: Tensor
    pairs: int


class Context(NamedTuple):
    """All that a layer's attention steps get besides their input."""

    layout: Layout
    memory: Tensor | None = None
    memory_layout: Layout | None = None
    attention_dropout: float = 0.0  # where the spec names no rate
    cache: Cache | None = None
    weights: list[Tensor] | None = None  # gains each attention step's [B, H, Lq, Lk]
    # Stands for each attention step, projections included, where a module has to be called.
    call_attention: Callable[[Attention, Tensor], Tensor] | None = None
    rotation: Rotation | None = None
    relative_bias: Tensor | None = None  # of self-attention


def run(
    block: Block, layer: nn.Module, x: Tensor, normalized: Tensor | None, context: Context
) -> Any:
    for index, step in enumerate(block.steps):
        if normalized is None:
            normalized = x if step.pre is None else leaves.normalize(x, find(layer, step.pre))
        if isinstance(step.body, Attention):
            update = _attend(step.body, layer, normalized, context)
        else:
            update = _feed_forward(step.body, layer, normalized)
        if step.inner is not None:
            update = leaves.normalize(update, find(layer, step.inner))

        dropout, following = _dropout(layer, step.dropout), block.norm_after(index)
        if following is not None:
            norm = find(layer, following)
            normalized, x = leaves.add_and_normalize(update, dropout, x, norm, return_sum=True)
        elif step.post is not None:
            normalized, x = (
                None,
                leaves.add_and_normalize(update, dropout, x, find(layer, step.post)),
            )
        else:
            normalized, x = None, leaves.add(update, dropout, x)
    return x if block.closing is None else (x, normalized)


def find(layer: nn.Module, path: str) -> Any:
    found = layer
    for name in path.split(".") if path else ():
        found = getattr(found, name)
    return found


def project_memory(body: Attention, layer: nn.Module, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-attention's keys and values, as [..., H, D]."""
    projected = _project(body.inputs[1:], layer, memory)
    key, value = projected if len(projected) == 2 else projected[0].chunk(2, -1)
    head_size = find(layer, body.head_size)
    return leaves.split_heads(key, head_size), leaves.split_heads(value, head_size)


def _attend(body: Attention, layer: nn.Module, x: Tensor, context: Context) -> Tensor:
    if context.call_attention is not None:
        return context.call_attention(body, x)
    head_size = find(layer, body.head_size)
    projected = _project(body.inputs[:1] if body.cross else body.inputs, layer, x)
    if len(projected) == 1 and not body.cross:
        own = leaves.input_width(find(layer, body.output))
        shared = (projected[0].shape[-1] - own) // 2
        projected = list(projected[0].split([own, shared, shared], -1))
    heads = [leaves.split_heads(tensor, head_size) for tensor in projected]

    if body.cross and context.cache is None:
        assert context.memory is not None
        heads += project_memory(body, layer, context.memory)
    heads[:2] = _position(body, layer, heads[:2], context.rotation)
    if context.cache is not None:
        out = context.cache.attend_to_memory(*heads) if body.cross else context.cache.attend(*heads)
    else:
        out, weights = context.layout.attend(
            heads[0],
            heads[1],
            heads[2],
            context.memory_layout if body.cross else None,
            return_weights=context.weights is not None,
            relative_bias=None if body.cross else context.relative_bias,
            softcap=None if body.softcap is None else find(layer, body.softcap),
            dropout_p=_attention_rate(body, layer, context),
            scale=find(layer, body.scale) if isinstance(body.scale, str) else body.scale,
        )
        if context.weights is not None and weights is not None:
            context.weights.append(weights)
    return leaves.project(out.flatten(-2), find(layer, body.output))


def _position(
    body: Attention, layer: nn.Module, heads: list[Tensor], rotation: Any
) -> list[Tensor]:
    """The queries and the keys, normalised and rotated."""
    if body.head_norms is not None:
        norms = zip(heads, body.head_norms, strict=True)
        heads = [leaves.normalize(tensor, find(layer, norm)) for tensor, norm in norms]
    if body.rotary is not None:
        cos, sin = (table[..., None, : rotation.pairs] for table in rotation[:2])
        heads = [rotary(t, cos, sin, interleaved=body.rotary == "interleaved") for t in heads]
    return heads


def _project(paths: tuple[Any, ...], layer: nn.Module, x: Tensor) -> list[Tensor]:
    assert not any(isinstance(path, Weights) for path in paths), "their module has to be called"
    return leaves.project_each(x, *[find(layer, path) for path in paths])


def _attention_rate(body: Attention, layer: nn.Module, context: Context) -> float:
    """Attention never calls its dropout module, so only the rate counts."""
    dropout = _dropout(layer, body.dropout)
    if isinstance(dropout, nn.Module):
        return find(dropout, "p") if dropout.training else 0.0
    return context.attention_dropout if dropout is None else dropout


def _feed_forward(body: FeedForward | GatedFeedForward, layer: nn.Module, x: Tensor) -> Tensor:
    activation = (
        find(layer, body.activation) if isinstance(body.activation, str) else body.activation
    )
    rest = activation, _dropout(layer, body.dropout), find(layer, body.output)
    if isinstance(body, GatedFeedForward):
        return leaves.gate_and_contract(x, [find(layer, path) for path in body.inputs], *rest)
    return leaves.expand_and_contract(x, find(layer, body.input), *rest)


def _dropout(layer: nn.Module, dropout: Dropout) -> nn.Module | float | None:
    if isinstance(dropout, Rate):
        return float(find(layer, dropout.path)) if find(layer, dropout.owner).training else 0.0
    return None if dropout is None else find(layer, dropout)
