"""The pieces of a fused layer, written as they are recorded.

`forward` gives its results and its backward function. Whatever that function reads is kept from
the forward pass, and nothing else is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference import feed_forward, gated_feed_forward, layer_norm
from fastformer.blocks.products import Product, State

# Takes the output's gradient and a function that gives the input, and writes or adds to the
# input's gradient if there is one.
BodyBackward = Callable[[Tensor, Callable[[], Tensor], Tensor | None, bool], None]


def like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def through(
    product: Product,
    state: State,
    grad: Tensor,
    get_input: Callable[[], Tensor],
    grad_x: Tensor | None,
    add: bool = False,
) -> None:
    """All of a product's backward pass but its bias."""
    thin_gradients = product.backward(state, grad, grad_x, add)
    if product.learns(state):
        product.learn(state, grad, get_input(), thin_gradients)


def sum_bias(product: Product, state: State, grad: Tensor) -> None:
    if (sums := product.bias_gradient(state)) is not None:
        product.backend.column_sums(grad, sums)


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
        operands, shape = self.first.sole_operands(state), (x.shape[0], self.first.outputs)
        kept = x.new_empty(shape) if operands else self.first.forward(state, x)
        hidden = kept if is_relu or not any(state.needed) else like(kept)
        if operands:
            self.plan.expand(x, *operands, kept, seed, hidden)
        else:
            self.plan.forward(kept, seed, hidden)

        def backward(grad: Tensor, get_input: Any, grad_x: Tensor | None, add: bool) -> None:
            grad_wide, sums = like(kept), self.first.bias_gradient(state)
            thin_gradients = self.second.backward(state, grad, grad_wide)
            again = like(kept) if self.second.learns(state) and not is_relu else None
            self.plan.backward(kept, None if is_relu else seed, grad_wide, again, sums)
            self.second.learn(state, grad, kept if again is None else again, thin_gradients)
            through(self.first, state, grad_wide, get_input, grad_x, add)

        return self.second.forward(state, hidden), backward


@dataclass
class GatedFeedForward:
    first: Product
    second: Product
    plan: gated_feed_forward.Plan
    seed: int | None

    def forward(self, state: State, x: Tensor) -> tuple[Tensor, BodyBackward]:
        projected, seed = self.first.forward(state, x), state.seed(self.seed)
        hidden = x.new_empty(x.shape[0], self.second.inputs)
        self.plan.forward(projected, seed, hidden)

        def backward(grad: Tensor, get_input: Any, grad_x: Tensor | None, add: bool) -> None:
            # The hidden layer is computed again, and takes its own gradient's place.
            wide, grad_projected = like(hidden), like(projected)
            thin_gradients = self.second.backward(state, grad, wide)
            again = wide if self.second.learns(state) else None
            self.plan.backward(projected, seed, wide, grad_projected, again)
            self.second.learn(state, grad, wide, thin_gradients)
            sum_bias(self.first, state, grad_projected)
            through(self.first, state, grad_projected, get_input, grad_x, add)

        return self.second.forward(state, hidden), backward


@dataclass
class Norm:
    """A norm with no sum before it. Its rows may be parts of the matrix's, such as heads."""

    plan: layer_norm.Plan
    slot: int  # of the weight; the bias has the next
    out_dtype: torch.dtype

    def forward(self, state: State, x: Tensor) -> tuple[Tensor, Callable[[Any, Any], Tensor]]:
        weight, bias = state.inputs[self.slot : self.slot + 2]
        out, rows = like(x, self.out_dtype), x.numel() // self.plan.request.width
        stats = x.new_empty(rows, 2, dtype=torch.float32)
        self.plan.forward(x, None, weight, bias, None, out, None, stats, None)

        def backward(grad_out: Tensor, grad_elsewhere: Tensor | None) -> Tensor:
            grad_x = like(x)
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
    source: Product | None  # of the update, unless a norm stands between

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
                out = like(result, self.out_dtype)
        if self.is_post:
            self.plan.forward(update, stream, weight, bias, seed, result, None, stats, out)
        else:
            self.plan.forward(update, stream, weight, bias, seed, out, result, stats, None)

        def backward(grad: Tensor, grad_out: Any) -> tuple[Tensor, Tensor]:
            grad_update = like(update)
            sums = None if self.source is None else self.source.bias_gradient(state)
            if self.slot is None:
                results = grad_update, None, None, None, sums
                self.plan.backward(None, None, None, seed, None, True, None, grad, *results)
                return grad_update, grad
            # One buffer can serve both: the update's products read it before anything is added.
            is_shared = seed is None and grad.dtype == grad_update.dtype
            grad_stream = None if is_shared else like(grad)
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
