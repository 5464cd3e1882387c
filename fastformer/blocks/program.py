"""A planned layer, and its two passes as recorded for one set of sizes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import recording, replay
from fastformer.backends.interface import Backend
from fastformer.blocks import stages
from fastformer.blocks.attention_stage import Attention
from fastformer.blocks.layout import Layout
from fastformer.blocks.products import Joined, Product, Slot, State
from fastformer.ops.arguments import SEEDS


@dataclass
class PlannedStep:
    # The step's pre-norm. If the sum before it has applied it, it serves only the backward pass.
    pre: stages.Norm | None
    opens: bool
    body: Attention | stages.FeedForward | stages.GatedFeedForward
    inner: stages.Norm | None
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
    calls: list[tuple[str, ...]]  # the ops, back ends and any reasons that `trace` reports

    def record(
        self,
        tensors: Sequence[Tensor | None],
        layouts: tuple[Layout, Any],
        needed: Sequence[bool],
        keeps_copies: bool,
    ) -> tuple[list[replay.Pass], list[Joined]]:
        """The forward pass for inputs like these and, if any needs a gradient, the backward.

        Also the kept copies of weights that the first takes after those inputs.
        """
        x: Any = tensors[Slot.X]
        with recording.recording(x.device) as record:
            inputs = [None if t is None else record.allocate(t.shape, t.dtype) for t in tensors]
            kept: dict[Joined, Tensor] = {}
            state = State(inputs, needed, layouts, kept if keeps_copies else None)
            results, backwards = self._forward(state)
            inputs = [*inputs, *kept.values()]
            spans = [replay.Span(inputs, len(record.steps), results)]
            if any(needed):
                grads = [record.allocate(result.shape, result.dtype) for result in results]
                self._backward(state, backwards, *grads)
                outgoing: list[Any] = list(map(state.grads.get, range(len(inputs))))
                spans.append(replay.Span(grads, len(record.steps), outgoing))
        passes = replay.arrange(record, spans, self.backend.pooled_bytes, self.backend.alignment)
        return passes, list(kept)

    def _forward(self, state: State) -> tuple[list[Any], list[Any]]:
        x, normalized, memory = state.inputs[:3]
        if self.seeds:
            state.seeds = x.new_empty(self.seeds, dtype=torch.int64).random_(SEEDS)
        for product in self.products:
            product.prepare(state)
        stream = tokens = _rows(x)
        if not self.steps[0].opens:
            tokens = state.cast(stream if normalized is None else _rows(normalized), self.dtype)
        if memory is not None:
            state.memory = state.cast(_rows(memory), self.dtype)
        state.make_copies()

        backwards = []
        for step in self.steps:
            opening = inner = None
            if step.pre is not None and step.opens:
                tokens, opening = step.pre.forward(state, stream)
            get_input = functools.partial(_input_again, state, step.pre, stream, tokens)
            update, body = step.body.forward(state, tokens)
            if step.inner is not None:
                update, inner = step.inner.forward(state, update)
            # A view made inside the node could not be changed in place afterwards.
            shape = x.shape if step is self.steps[-1] else stream.shape
            stream, tokens, total = step.sum.forward(state, update, stream, shape)
            backwards.append((opening, get_input, body, inner, total))
        return [stream, tokens] if self.closes else [stream], backwards

    def _backward(
        self, state: State, backwards: list[Any], grad: Tensor, grad_tokens: Any = None
    ) -> None:
        grad = _rows(grad)
        for step, functions in zip(self.steps[::-1], backwards[::-1], strict=True):
            opening, get_input, body, inner, total = functions
            grad_update, grad = total(grad, grad_tokens)
            if inner is not None:
                grad_update = inner(grad_update, None)
                stages.sum_bias(step.body.second, state, grad_update)
            is_first = step is self.steps[0]
            if step.reads_stream:
                grad_tokens = grad if state.needed[Slot.X] or not is_first else None
            elif is_first and opening is None:
                grad_tokens = state.gradient(Slot.NORMALIZED)
                grad_tokens = grad_tokens if grad_tokens is None else _rows(grad_tokens)
            else:
                grad_tokens = grad_update.new_empty(grad_update.shape)
            body(grad_update, get_input, grad_tokens, step.reads_stream)
            if opening is not None:
                grad = opening(grad_tokens, grad)
        if state.needed[Slot.X]:
            state.grads[Slot.X] = grad.view(state.inputs[Slot.X].shape)


def _input_again(state: State, pre: stages.Norm | None, stream: Tensor, tokens: Tensor) -> Tensor:
    """A pre-norm's input is kept in any case, so its output is computed again and not kept too."""
    return tokens if pre is None else pre.forward(state, stream)[0]


def _rows(tokens: Tensor) -> Tensor:
    return tokens.view(-1, tokens.shape[-1])
