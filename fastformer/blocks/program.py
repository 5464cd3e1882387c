"""A planned layer, and its two passes as recorded for one set of sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import recording, replay
from fastformer.backends.interface import Backend
from fastformer.blocks import stages
from fastformer.blocks.layout import Layout
from fastformer.blocks.products import Product, Slot, State
from fastformer.ops.arguments import SEEDS


@dataclass
class PlannedStep:
    opening: stages.Norm | None
    body: stages.Attention | stages.FeedForward
    sum: stages.Sum
    reads_stream: bool  # no norm stands between the stream and the body


@dataclass
class Program:
    steps: list[PlannedStep]
    products: list[Product]
    dtype: torch.dtype  # of the products
    seeds: int
    closes: bool
    backend: Backend
    calls: list[tuple[str, str]]  # the ops and back ends that `trace` reports

    def record(
        self, tensors: Sequence[Tensor | None], layouts: tuple[Layout, Any], needed: Sequence[bool]
    ) -> list[replay.Pass]:
        """The forward pass for inputs like these and, if any needs a gradient, the backward."""
        x: Any = tensors[Slot.X]
        with recording.recording(x.device) as record:
            inputs = [None if t is None else record.allocate(t.shape, t.dtype) for t in tensors]
            state = State(inputs, needed, layouts)
            results, backwards = self._forward(state)
            spans = [replay.Span(inputs, len(record.steps), results)]
            if any(needed):
                grads = [record.allocate(result.shape, result.dtype) for result in results]
                self._backward(state, backwards, *grads)
                outgoing: list[Any] = list(map(state.grads.get, range(len(inputs))))
                spans.append(replay.Span(grads, len(record.steps), outgoing))
        return replay.arrange(record, spans, self.backend.pooled_bytes, self.backend.alignment)

    def _forward(self, state: State) -> tuple[list[Any], list[Any]]:
        x, normalized, memory = state.inputs[:3]
        if self.seeds:
            state.seeds = x.new_empty(self.seeds, dtype=torch.int64).random_(SEEDS)
        for product in self.products:
            product.prepare(state)
        stream = tokens = _rows(x)
        if self.steps[0].opening is None:
            tokens = state.cast(stream if normalized is None else _rows(normalized), self.dtype)
        if memory is not None:
            state.memory = state.cast(_rows(memory), self.dtype)
        state.make_copies()

        backwards = []
        for step in self.steps:
            opening = None
            if step.opening is not None:
                tokens, opening = step.opening.forward(state, stream)
            update, body = step.body.forward(state, tokens)
            # A view made inside the node could not be changed in place afterwards.
            shape = x.shape if step is self.steps[-1] else stream.shape
            stream, tokens, total = step.sum.forward(state, update, stream, shape)
            backwards.append((opening, body, total))
        return [stream, tokens] if self.closes else [stream], backwards

    def _backward(
        self, state: State, backwards: list[Any], grad: Tensor, grad_tokens: Any = None
    ) -> None:
        grad = _rows(grad)
        for step, (opening, body, total) in zip(self.steps[::-1], backwards[::-1], strict=True):
            grad_update, grad = total(grad, grad_tokens)
            is_first = step is self.steps[0]
            if step.reads_stream:
                grad_tokens = grad if state.needed[Slot.X] or not is_first else None
            elif is_first and opening is None:
                grad_tokens = state.gradient(Slot.NORMALIZED)
                grad_tokens = grad_tokens if grad_tokens is None else _rows(grad_tokens)
            else:
                grad_tokens = grad_update.new_empty(grad_update.shape)
            body(grad_update, grad_tokens, step.reads_stream)
            if opening is not None:
                grad = opening(grad_tokens, grad)
        if state.needed[Slot.X]:
            state.grads[Slot.X] = grad.view(state.inputs[Slot.X].shape)


def _rows(tokens: Tensor) -> Tensor:
    return tokens.view(-1, tokens.shape[-1])
