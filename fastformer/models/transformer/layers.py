"""The encoder's and the decoder's layers, over tokens that are the rows of one matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastformer.models.transformer.config import TransformerConfig
from fastformer.nn import fusion
from fastformer.nn.packing import Packing
from fastformer.ops.attention import attention, packed_attention

# Query, key and value to the output. Only this differs between training and cached decoding.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Source(NamedTuple):
    """What one decoder layer sees of the encoder."""

    key: Tensor
    value: Tensor
    attend: Attend


@dataclass
class PackedAttention:
    """Attention over [tokens, H, D]. If `weights` is a list, each call adds its [B, H, Lq, Lk]."""

    queries: Packing
    keys: Packing
    causal: bool = False
    dropout_p: float = 0.0
    weights: list[Tensor] | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys = self.queries, self.keys
        if self.weights is None:
            return packed_attention(
                query,
                key,
                value,
                queries.cu_seqlens,
                keys.cu_seqlens,
                max_seqlen_q=queries.real.shape[1],
                max_seqlen_k=keys.real.shape[1],
                causal=self.causal,
                dropout_p=self.dropout_p,
            )
        out, weights = attention(
            queries.unpack(query).transpose(1, 2),
            keys.unpack(key).transpose(1, 2),
            keys.unpack(value).transpose(1, 2),
            mask=queries.real[:, None, :, None] & keys.real[:, None, None],
            causal=self.causal,
            dropout_p=self.dropout_p,
            return_weights=True,
        )
        self.weights.append(weights)
        return queries.pack(out.transpose(1, 2))


class Layer(nn.Module):
    """Sub-layers read `x` and add to `stream`; with post-norm the two are one tensor.

    Each norm stands after its sub-layer's sum, so that dropout, sum and norm are one op either
    way. With pre-norm it is thus the norm that opens the next sub-layer, or closes the stack.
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

    def forward(
        self, x: Tensor, stream: Tensor, attend: Attend, source: Source | None
    ) -> tuple[Tensor, Tensor]:
        heads = attend(*self._heads(x, self.self_qkv).unbind(1))
        x, stream = self._add(
            fusion.project(heads.flatten(1), self.self_out), stream, self.self_norm
        )
        if source is not None:
            query = self._heads(x, self.cross_query).squeeze(1)
            heads = source.attend(query, source.key, source.value)
            update = fusion.project(heads.flatten(1), self.cross_out)
            x, stream = self._add(update, stream, self.cross_norm)
        update = fusion.expand_and_contract(
            x, self.expand, torch.relu, self.activation_dropout, self.contract
        )
        return self._add(update, stream, self.feed_forward_norm)

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        key, value = self._heads(memory, self.cross_key_value).unbind(1)
        return key, value

    def _heads(self, x: Tensor, projection: nn.Module) -> Tensor:
        """[tokens, width] to [tokens, parts, H, D]."""
        return fusion.project(x, projection).unflatten(1, (-1, *self.head_shape))

    def _add(self, update: Tensor, stream: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
        result = fusion.add_and_normalize(update, self.dropout, stream, norm, self.norm_first)
        return result if self.norm_first else (result, result)


class Stack(nn.Module):
    def __init__(self, config: TransformerConfig, depth: int, is_decoder: bool) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.input_norm = nn.LayerNorm(config.d_model) if config.norm_first else None
        self.layers = nn.ModuleList(Layer(config, is_decoder) for _ in range(depth))

    def forward(
        self, embedded: Tensor, attends: Sequence[Attend], sources: Sequence[Source] = ()
    ) -> Tensor:
        """`attends` and a decoder's `sources` have one entry for each layer."""
        stream = fusion.add(embedded, self.dropout, None)
        x = stream if self.input_norm is None else self.input_norm(stream)
        for index, layer in enumerate(self.layers):
            x, stream = layer(x, stream, attends[index], sources[index] if sources else None)
        return x


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[N, width] in fp32, sines in the even columns and cosines in the odd."""
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width
    angles = positions[:, None] * 10000**-exponents
    return torch.stack((angles.sin(), angles.cos()), dim=2).flatten(1)[:, :width]


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear
