"""The pieces of a fused layer, written as they are recorded.

`forward` gives its results and its backward function. Whatever that function reads is kept from
the forward pass, and nothing else is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import attention, feed_forward, layer_norm
from fastformer.blocks.layout import Layout
from fastformer.blocks.products import Product, Slot, State

# Takes the output's gradient, and writes or adds to the input's, if there is one.
BodyBackward = Callable[[Tensor, Tensor | None, bool], None]


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


@dataclass
class FeedForward:
    first: Product
    second: Product
    plan: feed_forward.Plan
    seed: int | None  # its place among the layer's seeds

    def forward(self, state: State, x: Tensor) -> tuple[Tensor, BodyBackward]:
        # ReLU's hidden layer is kept, since its zeros are both the activation's and dropout's
        # mask. Otherwise the first product is, and the backward kernel computes the hidden layer.
        is_relu, seed = self.plan.request.activation == "relu", state.seed(self.seed)
        kept = self.first.forward(state, x)
        hidden = kept if is_relu or not any(state.needed) else _like(kept)
        self.plan.forward(kept, seed, hidden)

        def backward(grad: Tensor, grad_x: Tensor | None, add: bool) -> None:
            grad_wide, sums = _like(kept), self.first.bias_gradient(state)
            self.second.backward(state, grad, grad_wide)
            again = _like(kept) if self.second.learns(state) and not is_relu else None
            self.plan.backward(kept, None if is_relu else seed, grad_wide, again, sums)
            self.second.learn(state, grad, kept if again is None else again)
            self.first.learn(state, grad_wide, x)
            self.first.backward(state, grad_wide, grad_x, add)

        return self.second.forward(state, hidden), backward


@dataclass
class Attention:
    tokens: Product  # gives the queries, and in self-attention the keys and the values
    memory: Product | None
    second: Product
    plan: attention.Plan
    seed: int | None

    def forward(self, state: State, x: Tensor) -> tuple[Tensor, BodyBackward]:
        own = self.tokens.forward(state, x)
        other = None if self.memory is None else self.memory.forward(state, state.memory)
        terms = Slot.TERMS[other is not None]
        offsets, mask, bias = state.inputs[terms : terms + 3]
        sequences = state.inputs[Slot.TERMS[0]], offsets
        query, key, value = self._split(state, own, other)
        inputs = attention.Inputs(
            query, key, value, mask, bias, None, *sequences, state.seed(self.seed)
        )

        out = x.new_empty(x.shape[0], self.second.inputs)
        heads = self._heads(state.layouts[0], out)
        remainder = None
        if any(state.needed) and out.itemsize < 4:
            remainder = self._heads(state.layouts[0], _like(out))
        stats = x.new_empty(*heads.shape[:-1], 2, dtype=torch.float32)
        self.plan.forward(inputs, heads, remainder, stats)

        def backward(grad: Tensor, grad_x: Tensor | None, add: bool) -> None:
            grad_out = _like(out)
            self.second.backward(state, grad, grad_out)
            self.second.learn(state, grad, out)
            grad_own, grad_other = _like(own), None if other is None else _like(other)
            grad_bias = None
            if state.needed[terms + 2]:
                grad_bias = state.grads[terms + 2] = stats.new_zeros(bias.shape)
                grad_bias = grad_bias if bias.shape[3] > 1 else None  # softmax ignores a shift
            dq, dk, dv = self._split(state, grad_own, grad_other)
            grad_heads = self._heads(state.layouts[0], grad_out)
            self.plan.backward(inputs, heads, remainder, stats, grad_heads, dq, dk, dv, grad_bias)
            if self.memory is not None and grad_other is not None:
                is_first = Slot.MEMORY not in state.grads
                grad_memory = state.gradient(Slot.MEMORY)
                rows = None if grad_memory is None else grad_memory.view(state.memory.shape)
                _through(self.memory, state, grad_other, state.memory, rows, not is_first)
            _through(self.tokens, state, grad_own, x, grad_x, add)

        return self.second.forward(state, out), backward

    def _split(self, state: State, own: Tensor, other: Tensor | None) -> list[Tensor]:
        """The query, key and value within the projections' outputs."""
        request, (queries, keys) = self.plan.request, state.layouts
        sizes = [heads * request.key_size for heads in (request.heads, *[request.key_heads] * 2)]
        if other is None:
            return [self._heads(queries, each) for each in own.split_with_sizes(sizes, 1)]
        pair = other.split_with_sizes(sizes[1:], 1)
        return [self._heads(queries, own), *(self._heads(keys, each) for each in pair)]

    def _heads(self, layout: Layout, matrix: Tensor) -> Tensor:
        """As [tokens, H, D] or [B, H, L, D]."""
        size, rows, stride = self.plan.request.key_size, matrix.shape[0], matrix.stride(0)
        heads = matrix.shape[1] // size
        if layout.cu_seqlens is not None:
            return matrix.as_strided((rows, heads, size), (stride, size, 1))
        by_batch, by_row = (1, layout.batch) if layout.time_major else (layout.length, 1)
        strides = by_batch * stride, size, by_row * stride, 1
        return matrix.as_strided((layout.batch, heads, layout.length, size), strides)


def _through(
    product: Product, state: State, grad: Tensor, x: Tensor, grad_x: Tensor | None, add: bool
) -> None:
    product.learn(state, grad, x)
    if (sums := product.bias_gradient(state)) is not None:
        product.backend.column_sums(grad, sums)
    product.backward(state, grad, grad_x, add)


@dataclass
class Norm:
    """A norm with no sum before it."""

    plan: layer_norm.Plan
    slot: int  # of the weight; the bias has the next
    out_dtype: torch.dtype

    def forward(self, state: State, x: Tensor) -> tuple[Tensor, Callable[[Any, Tensor], Tensor]]:
        weight, bias = state.inputs[self.slot : self.slot + 2]
        out, stats = _like(x, self.out_dtype), x.new_empty(x.shape[0], 2, dtype=torch.float32)
        self.plan.forward(x, None, weight, bias, None, out, None, stats, None)

        def backward(grad_out: Tensor, grad_elsewhere: Tensor) -> Tensor:
            grad_x = _like(x)
            results = grad_x, None, state.gradient(self.slot), state.gradient(self.slot + 1), None
            self.plan.backward(
                x, None, weight, None, stats, False, grad_out, grad_elsewhere, *results
            )
            return grad_x

        return out, backward


@dataclass
class Sum:
    """stream + dropout(update), and any norm that reads it. A post-norm replaces the stream."""

    plan: layer_norm.Plan
    seed: int | None
    slot: int | None  # of the norm's weight; the bias has the next
    is_post: bool
    out_dtype: torch.dtype | None  # what the next reader wants of the norm; None if there is none
    source: Product  # of the update

    def forward(
        self, state: State, update: Tensor, stream: Tensor, shape: Any
    ) -> tuple[Tensor, Any, Callable[[Tensor, Any], tuple[Tensor, Tensor]]]:
        """The stream in this shape, and the next step's input.

        The backward function takes their gradients, and gives those of the update and the stream.
        """
        seed, result = state.seed(self.seed), stream.new_empty(shape)
        out = weight = bias = stats = None
        if self.slot is not None:
            weight, bias = state.inputs[self.slot : self.slot + 2]
            stats = update.new_empty(update.shape[0], 2, dtype=torch.float32)
            if not self.is_post or self.out_dtype not in (None, stream.dtype):
                out = _like(result, self.out_dtype)
        if self.is_post:
            self.plan.forward(update, stream, weight, bias, seed, result, None, stats, out)
        else:
            self.plan.forward(update, stream, weight, bias, seed, out, result, stats, None)

        def backward(grad: Tensor, grad_out: Any) -> tuple[Tensor, Tensor]:
            grad_update, sums = _like(update), self.source.bias_gradient(state)
            if self.slot is None:
                results = grad_update, None, None, None, sums
                self.plan.backward(None, None, None, seed, None, True, None, grad, *results)
                return grad_update, grad
            # One buffer can serve both: the update's products read it before anything is added.
            is_shared = seed is None and grad.dtype == grad_update.dtype
            grad_stream = None if is_shared else _like(grad)
            vectors = state.gradient(self.slot), state.gradient(self.slot + 1), sums
            outgoing = grad_update, grad_stream, *vectors
            if self.is_post:
                self.plan.backward(
                    update, stream, weight, seed, stats, False, grad, None, *outgoing
                )
            else:
                self.plan.backward(
                    result, None, weight, seed, stats, True, grad_out, grad, *outgoing
                )
            return grad_update, grad_update if grad_stream is None else grad_stream

        return result, result if out is None else out, backward
