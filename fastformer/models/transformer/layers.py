"""The encoder's and the decoder's layers, over tokens that are the rows of one matrix."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from fastformer.backends.tuples import replaced
from fastformer.blocks import leaves
from fastformer.blocks.composed import Cache, Context, project_memory
from fastformer.blocks.run import run
from fastformer.blocks.spec import Attention, Block, FeedForward, Step
from fastformer.models.transformer.config import TransformerConfig

_SELF = Attention(("self_qkv",), "self_out", "head_size")
_CROSS = Attention(("cross_query", "cross_key_value"), "cross_out", "head_size", cross=True)
_NET = FeedForward("expand", torch.relu, "contract", "activation_dropout")


def _block(is_decoder: bool, norm_first: bool, rotates: bool) -> Block:
    own = replace(_SELF, rotary="halves") if rotates else _SELF
    bodies: list[Attention | FeedForward] = [own, *[_CROSS] * is_decoder, _NET]
    norms = ("self_norm", *["cross_norm"] * is_decoder, "feed_forward_norm")
    if not norm_first:
        return Block(tuple(Step(b, None, n, "dropout") for b, n in zip(bodies, norms, strict=True)))
    opened = zip(bodies, (None, *norms[:-1]), strict=True)
    return Block(tuple(Step(body, norm, None, "dropout") for body, norm in opened), norms[-1])


_BLOCKS = {facts: _block(*facts) for facts in product((False, True), repeat=3)}


class Layer(nn.Module):
    """Each norm stands after its sub-layer's sum, so that dropout, sum and norm are one op.

    With pre-norm it is thus the norm that opens the next sub-layer, or closes the stack.
    """

    def __init__(self, config: TransformerConfig, is_decoder: bool) -> None:
        super().__init__()
        width = config.d_model
        self.head_shape, self.norm_first = (config.nhead, width // config.nhead), config.norm_first
        self.self_qkv = _linear(width, 3 * width)
        self.self_out = _linear(width, width)
        self.self_norm = nn.LayerNorm(width)
        if is_decoder:
            self.cross_query = _linear(width, width, gain=0.5**0.5)  # as a third of `self_qkv`
            self.cross_key_value = _linear(width, 2 * width, gain=0.75**0.5)
            self.cross_out = _linear(width, width)
            self.cross_norm = nn.LayerNorm(width)
        self.expand = _linear(width, config.dim_feedforward)
        self.contract = _linear(config.dim_feedforward, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout)
        self.activation_dropout = nn.Dropout(config.activation_dropout)

    @property
    def head_size(self) -> int:
        return self.head_shape[1]

    def forward(self, x: Tensor, stream: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Sub-layers read `x` and add to `stream`; with post-norm the two are one tensor."""
        block = _BLOCKS["cross_out" in self._modules, self.norm_first, context.rotation is not None]
        if self.norm_first:
            stream, x = run(block, self, stream, context, x)
        else:
            stream = x = run(block, self, stream, context)
        return x, stream

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        return project_memory(_CROSS, self, memory)


class Stack(nn.Module):
    def __init__(self, config: TransformerConfig, depth: int, is_decoder: bool) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.input_norm = nn.LayerNorm(config.d_model) if config.norm_first else None
        self.layers = nn.ModuleList(Layer(config, is_decoder) for _ in range(depth))

    def forward(self, embedded: Tensor, context: Context, caches: Sequence[Cache] = ()) -> Tensor:
        """In decoding, `caches` has one for each layer."""
        stream = leaves.add(embedded, self.dropout, None)
        x = stream if self.input_norm is None else leaves.normalize(stream, self.input_norm)
        for index, layer in enumerate(self.layers):
            x, stream = layer(
                x, stream, replaced(context, cache=caches[index]) if caches else context
            )
        return x


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear
