"""A fused layer's attention: its projections, the norms and rotation of heads, and the kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.interface import Bound
from fastformer.backends.reference import attention, rotary
from fastformer.blocks.layout import Layout
from fastformer.blocks.products import Product, Slot, State
from fastformer.blocks.stages import BodyBackward, Norm, like, sum_bias, through


@dataclass
class Attention:
    # Their outputs hold the queries, the keys and the values, in that order. A norm needs a
    # contiguous matrix, so with norms there are three.
    inputs: Sequence[Product]
    cross: bool  # all but the first product read the memory
    norms: Sequence[Norm]  # none, or the queries' and the keys'
    rotary: rotary.Plan | None
    second: Product
    plan: attention.Plan
    seed: int | None

    def forward(self, state: State, x: Tensor) -> tuple[Tensor, BodyBackward]:
        sources = [x, *[state.memory if self.cross else x] * (len(self.inputs) - 1)]
        projected = [p.forward(state, each) for p, each in zip(self.inputs, sources, strict=True)]
        terms = Slot.TERMS[self.cross]
        offsets, mask, bias = state.inputs[terms : terms + 3]
        table = None if self.cross else state.inputs[Slot.RELATIVE_BIAS]
        rest = mask, bias, None, state.inputs[Slot.TERMS[0]], offsets, state.seed(self.seed)
        longest = Bound(state.layouts[0].length), Bound(state.layouts[self.cross].length)

        def prepare() -> tuple[attention.Inputs, list[Any]]:
            """Without norms it rotates in place, and so runs only once."""
            normed = [
                norm.forward(state, m) for norm, m in zip(self.norms, projected, strict=False)
            ]
            matrices = [*(out for out, _ in normed), *projected[len(normed) :]]
            self._rotate(state, matrices, inverse=False)
            query, key, value = self._split(state, matrices)
            inputs = attention.Inputs(query, key, value, *rest, *longest, table)
            return inputs, [backward for _, backward in normed]

        prepared, out = prepare(), x.new_empty(x.shape[0], self.second.inputs)
        heads, remainder = self._heads(state.layouts[0], out), None
        if any(state.needed) and out.itemsize < 4:
            remainder = self._heads(state.layouts[0], like(out))
        stats = self.plan.empty_stats(prepared[0])
        self.plan.forward(prepared[0], heads, remainder, stats)

        def backward(grad: Tensor, get_input: Any, grad_x: Tensor | None, add: bool) -> None:
            grad_out, grads = like(out), [like(matrix) for matrix in projected]
            through(self.second, state, grad, lambda: out, grad_out)
            inputs, norms = prepare() if self.norms else prepared
            dq, dk, dv = self._split(state, grads)
            grad_bias = _zeroed_gradient(state, terms + 2)
            if grad_bias is not None and grad_bias.shape[3] == 1:
                grad_bias = None  # softmax ignores a shift of a whole row
            grad_table = None if table is None else _zeroed_gradient(state, Slot.RELATIVE_BIAS)
            results = dq, dk, dv, grad_bias, grad_table
            grad_heads = self._heads(state.layouts[0], grad_out)
            self.plan.backward(inputs, heads, remainder, stats, grad_heads, *results)
            self._rotate(state, grads, inverse=True)
            grads[: len(norms)] = [norm(g, None) for norm, g in zip(norms, grads, strict=False)]

            get_input = functools.cache(get_input)
            for index, (product, own) in enumerate(zip(self.inputs, grads, strict=True)):
                sum_bias(product, state, own)
                if index and self.cross:
                    is_begun, total = Slot.MEMORY in state.grads, state.gradient(Slot.MEMORY)
                    rows = None if total is None else total.view(state.memory.shape)
                    through(product, state, own, lambda: state.memory, rows, is_begun)
                else:
                    through(product, state, own, get_input, grad_x, add or index > 0)

        return self.second.forward(state, out), backward

    def _rotate(self, state: State, matrices: list[Tensor], inverse: bool) -> None:
        """In place. Queries and keys that share a matrix share a launch."""
        if self.rotary is None:
            return
        request, axes = self.plan.request, (1, *state.inputs[Slot.X].shape[:-1])[-2:]
        cos, sin = (
            table.view((1, *table.shape)[-3:])[:, :, None, : self.rotary.request.pairs]
            for table in state.inputs[Slot.COS : Slot.SIN + 1]
        )
        both = (request.heads + request.key_heads,)
        counts = both if len(matrices) == 1 else (request.heads, request.key_heads)
        for matrix, count in zip(matrices, counts, strict=False):
            heads = matrix.view(*axes, -1, request.key_size)[:, :, :count]
            self.rotary.forward(heads, cos, sin, heads, inverse)

    def _split(self, state: State, matrices: list[Tensor]) -> list[Tensor]:
        """The query, key and value."""
        request, first = self.plan.request, len(matrices) - 1
        sizes = [heads * request.key_size for heads in (request.heads, *[request.key_heads] * 2)]
        query, *shared = *matrices[:first], *matrices[first].split_with_sizes(sizes[first:], 1)
        queries, keys = state.layouts[0], state.layouts[self.cross]
        return [self._heads(queries, query), *(self._heads(keys, each) for each in shared)]

    def _heads(self, layout: Layout, matrix: Tensor) -> Tensor:
        """As [tokens, H, D] or [B, H, L, D]."""
        size, rows, stride = self.plan.request.key_size, matrix.shape[0], matrix.stride(0)
        heads = matrix.shape[1] // size
        if layout.cu_seqlens is not None:
            return matrix.as_strided((rows, heads, size), (stride, size, 1))
        by_batch, by_row = (1, layout.batch) if layout.time_major else (layout.length, 1)
        strides = by_batch * stride, size, by_row * stride, 1
        return matrix.as_strided((layout.batch, heads, layout.length, size), strides)


def _zeroed_gradient(state: State, slot: int) -> Tensor | None:
    """In fp32, for a kernel to add to."""
    if not state.needed[slot]:
        return None
    if slot not in state.grads:
        term = state.inputs[slot]
        state.grads[slot] = term.new_zeros(term.shape, dtype=torch.float32)
    return state.grads[slot]
