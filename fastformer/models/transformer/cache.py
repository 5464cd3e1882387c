"""The decoder one token at a time, as a search drives it."""

from typing import Any, Protocol

import torch
from torch import Tensor

from fastformer.blocks.composed import Context, Rotation
from fastformer.blocks.layout import Layout
from fastformer.models.transformer.layers import Stack
from fastformer.ops.attention import attention

_FIRST_CAPACITY = 16


class Model(Protocol):
    """The parts of the encoder-decoder that decoding uses."""

    decoder: Stack

    def _embed(
        self, side: str, ids: Tensor, positions: Tensor, places: Tensor | None = None
    ) -> tuple[Tensor, Rotation | None]: ...

    def _decode(self, ids: Tensor, target: Layout, memory: Tensor, source: Layout) -> Tensor: ...

    def _logits(self, hidden: Tensor) -> Tensor: ...


class CachedDecoder:
    def __init__(self, model: Model, memory: Tensor, source: Layout) -> None:
        layers: Any = model.decoder.layers
        self.model = model
        self.caches = [_Cache(source, *layer.keys_and_values(memory)) for layer in layers]

    def next_logits(self, prefixes: Tensor) -> Tensor:
        model = self.model
        position = prefixes.new_full((1,), prefixes.shape[1] - 1)
        embedded, rotation = model._embed("target", prefixes[:, -1], position)
        context = Context(Layout(len(prefixes), 1), rotation=rotation)
        return model._logits(model.decoder(embedded, context, self.caches))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        for cache in self.caches:
            cache.history.select(hypotheses)
            if sentences is not None:
                cache.memory = [tensor[sentences] for tensor in cache.memory]


class _Cache:
    """One layer's keys and values: each hypothesis's own, and each sentence's for all its beams."""

    def __init__(self, source: Layout, key: Tensor, value: Tensor) -> None:
        self.history = _History()
        # Key and value, [sentences, H, source length, D], and their mask.
        self.memory = [source.unpack(t).transpose(1, 2).contiguous() for t in (key, value)]
        self.memory.append(source.slots()[0][:, None, None])

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.history(query, key, value)

    def attend_to_memory(self, query: Tensor) -> Tensor:
        """A sentence's beams are the queries of one attention problem."""
        key, value, mask = self.memory
        query = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        return attention(query, key, value, mask=mask).transpose(1, 2).flatten(0, 1)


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

    def __init__(self, model: Model, memory: Tensor, source: Layout) -> None:
        self.model, self.memory, self.real = model, source.unpack(memory), source.slots()[0]

    def next_logits(self, prefixes: Tensor) -> Tensor:
        source = Layout.packed(self.real)
        target = Layout.full(prefixes.shape[0], prefixes.shape[1], prefixes.device)
        hidden = self.model._decode(prefixes, target, source.pack(self.memory), source)
        return self.model._logits(target.unpack(hidden)[:, -1])

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self.memory, self.real = self.memory[hypotheses], self.real[hypotheses]
