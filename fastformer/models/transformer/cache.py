"""The decoder one token at a time, as a search drives it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastformer.models.transformer.layers import Source, sinusoids
from fastformer.nn.packing import Packing
from fastformer.ops.attention import attention

if TYPE_CHECKING:
    from fastformer.models.transformer.model import Transformer

_FIRST_CAPACITY = 16


class CachedDecoder:
    """Keeps each hypothesis's keys and values, and each sentence's once for all its beams."""

    def __init__(self, model: "Transformer", memory: Tensor, source: Packing) -> None:
        self.model = model
        self.real = source.real
        self.histories = [_History() for _ in model.decoder.layers]
        self.memories = [  # key and value, [sentences, H, source length, D]
            [source.unpack(packed).transpose(1, 2).contiguous() for packed in pair]
            for pair in model._keys_and_values(memory)
        ]

    def next_logits(self, prefixes: Tensor) -> Tensor:
        model = self.model
        position = prefixes.new_full((1,), prefixes.shape[1] - 1)
        embedded = model._embed(prefixes[:, -1], sinusoids(position, model.config.d_model))
        sources = [Source(key, value, self._attend_to_source) for key, value in self.memories]
        return model._logits(model.decoder(embedded, self.histories, sources))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        for history in self.histories:
            history.select(hypotheses)
        if sentences is not None:
            self.real = self.real[sentences]
            self.memories = [[tensor[sentences] for tensor in pair] for pair in self.memories]

    def _attend_to_source(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A sentence's beams are the queries of one attention problem."""
        query = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        out = attention(query, key, value, mask=self.real[:, None, None])
        return out.transpose(1, 2).flatten(0, 1)


class _History:
    """One layer's self-attention. Time is the outer axis, so the filled part is contiguous."""

    def __init__(self) -> None:
        self.length = 0
        self.store = torch.empty(0)  # [capacity, hypotheses, key or value, H, D]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.length == 0:
            self.store = key.new_empty((_FIRST_CAPACITY, len(key), 2, *key.shape[1:]))
        elif self.length == len(self.store):
            self.store = torch.cat((self.store, torch.empty_like(self.store)))
        torch.stack((key, value), dim=1, out=self.store[self.length])
        self.length += 1
        keys, values = self.store[: self.length].permute(2, 1, 3, 0, 4)
        return attention(query[:, :, None], keys, values)[:, :, 0]

    def select(self, hypotheses: Tensor) -> None:
        filled = self.store[: self.length]
        self.store = filled.new_empty((self.length + 1, len(hypotheses), *filled.shape[2:]))
        torch.index_select(filled, 1, hypotheses, out=self.store[:-1])


class UncachedDecoder:
    """Runs the training path over every whole prefix."""

    def __init__(self, model: "Transformer", memory: Tensor, source: Packing) -> None:
        self.model, self.memory, self.real = model, source.unpack(memory), source.real

    def next_logits(self, prefixes: Tensor) -> Tensor:
        source = Packing.of(self.real)
        target = Packing.of(torch.ones_like(prefixes, dtype=torch.bool))
        hidden = self.model._decode(prefixes, target, source.pack(self.memory), source)
        return self.model._logits(target.unpack(hidden)[:, -1])

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self.memory, self.real = self.memory[hypotheses], self.real[hypotheses]
