"""A planned layer, and its two passes as recorded for one set of sizes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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


class Extras(NamedTuple):
    """What a forward pass takes after the layer's own inputs."""

    kept_copies: bool  # of the weights
    relay: bool  # then the seeds, and None or
    copy_of_tokens: bool


class Recorded(NamedTuple):
    program: "Program"
    passes: list[replay.Pass]
    copied: list[Joined]  # the kept copies that it takes
    hands_on: bool  # after its results, it gives a copy of the tokens for the relay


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
        extras: Extras,
    ) -> Recorded:
        """The forward pass for inputs like these and, if any needs a gradient, the backward."""
        x: Any = tensors[Slot.X]
        with recording.recording(x.device) as record:
            inputs = [None if t is None else record.allocate(t.shape, t.dtype) for t in tensors]
            kept: dict[Joined, Tensor] = {}
            state = State(inputs, needed, layouts, kept if extras.kept_copies else None)
            state.seeds = record.allocate((self.seeds,), torch.int64) if self.seeds else None
            if self.seeds and not extras.relay:
                state.seeds.random_(SEEDS)
            rounded = record.allocate(x.shape, self.dtype) if extras.copy_of_tokens else None
            hands_on = (
                extras.relay
                and self.steps[-1].sum.is_post
                and x.dtype != self.dtype
                and any(needed)
                and not self.closes
            )
            stream, tokens, backwards = self._forward(state, rounded, hands_on)
            results = [stream, tokens] if self.closes else [stream]
            inputs = [*inputs, *kept.values(), *[state.seeds, rounded] * extras.relay]
            spans = [replay.Span(inputs, len(record.steps), results + [tokens] * hands_on)]
            if any(needed):
                grads = [record.allocate(result.shape, result.dtype) for result in results]
                self._backward(state, backwards, *grads)
                record.catch_up()
                outgoing: list[Any] = list(map(state.grads.get, range(len(inputs))))
                spans.append(replay.Span(grads, len(record.steps), outgoing))
        passes = replay.arrange(record, spans, self.backend.pooled_bytes, self.backend.alignment)
        return Recorded(self, passes, list(kept), hands_on)

    def _forward(self, state: State, rounded: Any, hands_on: bool) -> tuple[Any, Any, list[Any]]:
        """The stream, what a next step would read of it, and the steps' backward functions."""
        x, normalized, memory = state.inputs[:3]
        for product in self.products:
            product.prepare(state)
        stream = tokens = _rows(x)
        if not self.steps[0].opens:
            source = next(each for each in (normalized, rounded, x) if each is not None)
            tokens = state.cast(_rows(source), self.dtype)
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
            is_last = step is self.steps[-1]
            shape = x.shape if is_last else stream.shape
            adding = replace(step.sum, out_dtype=self.dtype) if is_last and hands_on else step.sum
            stream, tokens, total = adding.forward(state, update, stream, shape)
            backwards.append((opening, get_input, body, inner, total))
        return stream, tokens, backwards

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
