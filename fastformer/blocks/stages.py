"""The pieces of a fused layer. Each is planned once, and then only allocates and launches.

Tokens are the rows of contiguous matrices. A forward method pushes what its backward method needs
onto `Pass.saved`, and the backward methods, which run in reverse, pop it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends.interface import Backend
from fastformer.backends.reference import attention, feed_forward, layer_norm
from fastformer.blocks.layout import Layout


@dataclass(slots=True)
class Pass:
    """The state of one forward or backward pass through a layer."""

    needed: Sequence[bool]  # whether each of the node's inputs needs a gradient; see `Slot`
    trains: bool
    layouts: tuple[Layout, Layout | None]  # the tokens' and the memory's
    seeds: Sequence[Tensor]
    saved: list[Any]
    inputs: Sequence[Any] = ()  # forward
    operands: dict["Product", Any] = field(default_factory=dict)  # forward
    memory: Any = None  # forward, in the products' dtype
    grads: list[Any] = field(default_factory=list)  # backward, one for each input


class Slot:
    """Places among the node's inputs. The parameters follow."""

    X, NORMALIZED, MEMORY, BIAS, MEMORY_BIAS, PARAMETERS = range(6)


class Part(NamedTuple):
    """One module's share of a product."""

    weight: int  # its slot; the bias has the next
    outputs: int
    has_bias: bool
    rows: slice | None = None  # of a weight and a bias that serve two products


class Product:
    """x·Wᵀ + b, for one or more weights whose outputs lie side by side."""

    def __init__(
        self,
        backend: Backend,
        parts: Sequence[Part],
        weight: Tensor,
        dtype: torch.dtype,
        transposed: bool,
    ) -> None:
        """`weight` is like the first part's. A `transposed` one is [inputs, outputs], and alone."""
        self.backend, self.parts, self.dtype, self.transposed = backend, parts, dtype, transposed
        self.sizes = [part.outputs for part in parts]
        self.inputs, self.outputs = weight.shape[0 if transposed else 1], sum(self.sizes)
        self.whole_shape, self.parameter_dtype = weight.shape, weight.dtype
        self.shape = weight.shape if transposed else (self.outputs, self.inputs)
        self.slots = [part.weight for part in parts]
        self.bias_slots = [part.weight + 1 for part in parts if part.has_bias]
        rounded_on_the_way = backend.rounds_weights and dtype == torch.bfloat16
        self.casts = weight.dtype != dtype and not rounded_on_the_way
        self.copies = self.casts or (len(parts) > 1 and backend.joins_weights)
        self.copies_biases = bool(self.bias_slots) and (self.copies or weight.dtype != dtype)

    def stage(self, run: Pass, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Finds the operands. Those to be cast or joined are listed, for the layer's one copy."""
        weights, biases = [], []
        for slot, _, _, rows in self.parts:
            weight, bias = run.inputs[slot], run.inputs[slot + 1]
            weights.append(weight if rows is None else weight[rows])
            biases.append(bias if rows is None or bias is None else bias[rows])
        kept, several = weights, len(weights) > 1
        if self.copies:
            joined = weights[0].new_empty(self.shape, dtype=self.dtype)
            targets += joined.unsafe_split_with_sizes(self.sizes) if several else (joined,)
            sources += weights
            weights = [joined]
            # A mere join is made again in the backward pass, rather than held until then.
            kept = weights if self.casts else kept
        if self.copies_biases:
            complete = len(self.bias_slots) == len(biases)
            make = weights[0].new_empty if complete else weights[0].new_zeros
            joined = make(self.outputs, dtype=self.dtype)
            pieces = joined.unsafe_split_with_sizes(self.sizes) if several else (joined,)
            for piece, bias in zip(pieces, biases, strict=True):
                if bias is not None:
                    targets.append(piece)
                    sources.append(bias)
            biases = [joined] if self.copies else list(pieces)
        run.operands[self] = weights, biases, kept

    def forward(self, run: Pass, x: Tensor, keep_input: bool = True) -> Tensor:
        weights, biases, kept = run.operands.pop(self)
        out = x.new_empty(x.shape[0], self.outputs)
        pieces = out.unsafe_split_with_sizes(self.sizes, 1) if len(weights) > 1 else (out,)
        for weight, bias, piece in zip(weights, biases, pieces, strict=False):
            self.backend.matmul(x, weight if self.transposed else weight.t(), piece, bias)
        if run.trains:
            is_learned = keep_input and any(map(run.needed.__getitem__, self.slots))
            run.saved += (x if is_learned else None, *kept)
        return out

    def backward(
        self, run: Pass, grad: Tensor, grad_x: Tensor | None, accumulate: bool = False
    ) -> Any:
        """Writes or adds the input's gradient, and gives the input if it was kept."""
        count = 1 if self.casts else len(self.parts)
        x, *weights = run.saved[-1 - count :]
        del run.saved[-1 - count :]
        if grad_x is None:
            return x
        if count > 1 and self.copies:
            weights = [torch.cat(weights)]
        pieces = grad.unsafe_split_with_sizes(self.sizes, 1) if len(weights) > 1 else (grad,)
        for weight, piece in zip(weights, pieces, strict=True):
            weight = weight.t() if self.transposed else weight
            self.backend.matmul(piece, weight, grad_x, None, accumulate)
            accumulate = True
        return x

    def learn(self, run: Pass, grad: Tensor, x: Tensor | None) -> None:
        """The gradients of the weights that are not frozen. `x` is None if they all are."""
        if x is None:
            return
        matmul, grads, dtype = self.backend.matmul, run.grads, self.parameter_dtype
        slot, _, _, rows = self.parts[0]
        if rows is not None:
            if grads[slot] is None:
                grads[slot] = grad.new_empty(self.whole_shape, dtype=dtype)
            matmul(grad.t(), x, grads[slot][rows])
        elif len(self.parts) == 1:
            grads[slot] = grad.new_empty(self.shape, dtype=dtype)
            matmul(x.t(), grad, grads[slot]) if self.transposed else matmul(
                grad.t(), x, grads[slot]
            )
        elif all(map(run.needed.__getitem__, self.slots)):
            joined = grad.new_empty(self.shape, dtype=dtype)
            matmul(grad.t(), x, joined)
            for slot, piece in zip(
                self.slots, joined.unsafe_split_with_sizes(self.sizes), strict=True
            ):
                grads[slot] = piece
        else:
            for slot, piece in zip(self.slots, grad.split_with_sizes(self.sizes, 1), strict=True):
                if run.needed[slot]:
                    grads[slot] = grad.new_empty(piece.shape[1], self.inputs, dtype=dtype)
                    matmul(piece.t(), x, grads[slot])

    def bias_gradient(self, run: Pass, like: Tensor) -> Tensor | None:
        """Where a kernel is to write the column sums of the output's gradient, if anywhere."""
        if not any(map(run.needed.__getitem__, self.bias_slots)):
            return None
        grads, (slot, _, _, rows) = run.grads, self.parts[0]
        if rows is not None:
            if grads[slot + 1] is None:
                grads[slot + 1] = like.new_empty(self.whole_shape[0], dtype=self.parameter_dtype)
            return grads[slot + 1][rows]
        sums = like.new_empty(self.outputs, dtype=self.parameter_dtype)
        pieces = sums.unsafe_split_with_sizes(self.sizes) if len(self.parts) > 1 else (sums,)
        for slot, piece in zip(self.slots, pieces, strict=True):
            grads[slot + 1] = piece if run.needed[slot + 1] else None
        return sums


@dataclass
class FeedForward:
    first: Product
    second: Product
    plan: feed_forward.Plan
    seed: int | None  # its place among the layer's seeds

    def __post_init__(self) -> None:
        # ReLU's hidden layer is kept, since its zeros are both the activation's and dropout's
        # mask. Otherwise the first product is, and the backward kernel computes the hidden layer.
        self.keeps_hidden = self.plan.request.activation == "relu"

    def forward(self, run: Pass, x: Tensor) -> Tensor:
        kept = self.first.forward(run, x)
        hidden = torch.empty_like(kept) if run.trains and not self.keeps_hidden else kept
        self.plan.forward(kept, None if self.seed is None else run.seeds[self.seed], hidden)
        if run.trains:
            run.saved.append(kept)
        return self.second.forward(run, hidden, keep_input=False)

    def backward(self, run: Pass, grad: Tensor, grad_x: Tensor | None, accumulate: bool) -> None:
        grad_wide = grad.new_empty(grad.shape[0], self.first.outputs)
        self.second.backward(run, grad, grad_wide)
        kept, hidden = run.saved.pop(), None
        sums = self.first.bias_gradient(run, grad)
        if run.needed[self.second.slots[0]]:
            hidden = kept if self.keeps_hidden else torch.empty_like(kept)
        if self.keeps_hidden:
            self.plan.backward(kept, None, grad_wide, None, sums)
        else:
            seed = None if self.seed is None else run.seeds[self.seed]
            self.plan.backward(kept, seed, grad_wide, hidden, sums)
        self.second.learn(run, grad, hidden)
        del kept, hidden
        self.first.learn(run, grad_wide, self.first.backward(run, grad_wide, grad_x, accumulate))


@dataclass
class Attention:
    tokens: Product  # gives the queries, and in self-attention the keys and the values
    memory: Product | None
    second: Product
    plan: attention.Plan
    seed: int | None
    memory_dtype: torch.dtype | None

    def __post_init__(self) -> None:
        request = self.plan.request
        self.size, self.side = request.key_size, 0 if self.memory is None else 1
        self.queries, self.keys = (request.heads,), (request.key_heads, request.key_heads)
        self.bias_slot = Slot.MEMORY_BIAS if self.side else Slot.BIAS

    def forward(self, run: Pass, x: Tensor) -> Tensor:
        own = self.tokens.forward(run, x)
        other = None if self.memory is None else self.memory.forward(run, run.memory)
        out = x.new_empty(x.shape[0], self.second.inputs)
        remainder = torch.empty_like(out) if run.trains and out.itemsize < 4 else None
        inputs, (heads, lost) = self._arrange(run, own, other, out, remainder)
        stats = x.new_empty(*heads.shape[:-1], 2, dtype=torch.float32)
        self.plan.forward(inputs, heads, lost, stats)
        if run.trains:
            run.saved += (own, other, out, remainder, stats)
        return self.second.forward(run, out, keep_input=False)

    def backward(self, run: Pass, grad: Tensor, grad_x: Tensor | None, accumulate: bool) -> None:
        grad_out = grad.new_empty(grad.shape[0], self.second.inputs)
        self.second.backward(run, grad, grad_out)
        own, other, out, remainder, stats = run.saved[-5:]
        del run.saved[-5:]
        self.second.learn(run, grad, out if run.needed[self.second.slots[0]] else None)

        grad_own, grad_other = (
            torch.empty_like(own),
            None if other is None else torch.empty_like(other),
        )
        inputs, (heads, lost, grad_heads) = self._arrange(run, own, other, out, remainder, grad_out)
        grad_bias = None
        if inputs.bias is not None and run.needed[self.bias_slot]:
            grad_bias = run.grads[self.bias_slot] = stats.new_zeros(inputs.bias.shape)
            # Softmax ignores a shift of a whole row.
            grad_bias = grad_bias if inputs.bias.shape[3] > 1 else None
        dq, dk, dv = self._heads(run, grad_own, grad_other)
        self.plan.backward(inputs, heads, lost, stats, grad_heads, dq, dk, dv, grad_bias)
        del own, other, out, remainder, inputs, heads, lost

        if self.memory is not None and grad_other is not None:
            grad_memory = None
            if run.needed[Slot.MEMORY]:
                shape = grad_other.shape[0], self.memory.inputs
                grad_memory = run.grads[Slot.MEMORY] = grad.new_empty(
                    shape, dtype=self.memory_dtype
                )
            self._through(self.memory, run, grad_other, grad_memory, False)
        self._through(self.tokens, run, grad_own, grad_x, accumulate)

    @staticmethod
    def _through(
        product: Product, run: Pass, grad: Tensor, grad_x: Tensor | None, accumulate: bool
    ) -> None:
        product.learn(run, grad, product.backward(run, grad, grad_x, accumulate))
        if (sums := product.bias_gradient(run, grad)) is not None:
            product.backend.column_sums(grad, sums)

    def _arrange(
        self, run: Pass, own: Tensor, other: Tensor | None, *like_queries: Tensor | None
    ) -> tuple[attention.Inputs, list[Any]]:
        query, key, value, *rest = self._heads(run, own, other, *like_queries)
        queries, keys = run.layouts[0], run.layouts[self.side]
        assert keys is not None
        seed = None if self.seed is None else run.seeds[self.seed]
        terms = keys.mask, keys.bias, None, queries.cu_seqlens, keys.cu_seqlens, seed
        return attention.Inputs._make(
            (query, key, value, *terms, queries.length, keys.length, None)
        ), rest

    def _heads(
        self, run: Pass, own: Tensor, other: Tensor | None, *like_queries: Tensor | None
    ) -> list[Any]:
        """The query, key and value in the projections' outputs, and then the other matrices, each
        as [tokens, H, D] or [B, H, L, D].
        """
        size, (queries, keys) = self.size, run.layouts
        matrices: list[Any] = [(own, queries, self.queries + self.keys)]
        if other is not None:
            matrices = [(own, queries, self.queries), (other, keys, self.keys)]
        for matrix in like_queries:
            matrices.append((matrix, queries, self.queries))
        views: list[Tensor | None] = []
        for matrix, layout, counts in matrices:
            if matrix is None:
                views.append(None)
                continue
            (rows, width), offset, (batch, length) = (
                matrix.shape,
                matrix.storage_offset(),
                layout[:2],
            )
            for heads in counts:
                if layout.cu_seqlens is not None:
                    view = matrix.as_strided((rows, heads, size), (width, size, 1), offset)
                else:
                    by_batch, by_row = (1, batch) if layout.time_major else (length, 1)
                    strides = by_batch * width, size, by_row * width, 1
                    view = matrix.as_strided((batch, heads, length, size), strides, offset)
                views.append(view)
                offset += heads * size
        return views


@dataclass
class Norm:
    """A norm with no sum before it."""

    plan: layer_norm.Plan
    slot: int  # of the weight; the bias has the next
    parameter_dtypes: tuple[Any, Any]
    out_dtype: torch.dtype

    def forward(self, run: Pass, x: Tensor) -> Tensor:
        weight, bias = run.inputs[self.slot : self.slot + 2]
        out = torch.empty_like(x, dtype=self.out_dtype)
        stats = x.new_empty(x.shape[0], 2, dtype=torch.float32)
        self.plan.forward(x, None, weight, bias, None, out, None, stats, None)
        if run.trains:
            run.saved += (x, weight, stats)
        return out

    def backward(self, run: Pass, grad_out: Tensor, grad_stream: Tensor) -> Tensor:
        """Adds to the gradient that `x` has from elsewhere."""
        x, weight, stats = run.saved[-3:]
        del run.saved[-3:]
        grad_x, vectors = torch.empty_like(x), _vectors(run, self.slot, self.parameter_dtypes, x)
        outgoing = grad_x, None, *vectors, None
        self.plan.backward(x, None, weight, None, stats, False, grad_out, grad_stream, *outgoing)
        return grad_x


@dataclass
class Sum:
    """stream + dropout(update), and any norm that reads it. A post-norm replaces the stream."""

    plan: layer_norm.Plan
    seed: int | None
    slot: int | None  # of the norm's weight; the bias has the next
    parameter_dtypes: tuple[Any, Any]
    is_post: bool
    out_dtype: torch.dtype | None  # what the next reader wants of the norm; None if there is none
    source: Product  # of the update

    def forward(self, run: Pass, update: Tensor, stream: Tensor, shape: Any) -> tuple[Tensor, Any]:
        """The stream in this shape, and the next step's input."""
        seed = None if self.seed is None else run.seeds[self.seed]
        result = stream.new_empty(shape)
        if self.slot is None:
            self.plan.forward(update, stream, None, None, seed, None, result, None, None)
            return result, None
        weight, bias = run.inputs[self.slot : self.slot + 2]
        stats = update.new_empty(update.shape[0], 2, dtype=torch.float32)
        if self.is_post:
            is_cast = self.out_dtype is not None and self.out_dtype != stream.dtype
            out = torch.empty_like(update) if is_cast else None
            self.plan.forward(update, stream, weight, bias, seed, result, None, stats, out)
            kept = update, stream, weight, stats
        else:
            out = stream.new_empty(shape, dtype=self.out_dtype)
            self.plan.forward(update, stream, weight, bias, seed, out, result, stats, None)
            kept = result, None, weight, stats  # type: ignore[assignment]
        if run.trains:
            run.saved += kept
        return result, result if out is None else out

    def backward(self, run: Pass, grad_stream: Tensor, grad_out: Any) -> tuple[Tensor, Tensor]:
        """The gradients of the update and of the stream. `grad_out` is that of a pre-norm."""
        seed = None if self.seed is None else run.seeds[self.seed]
        grad_update = torch.empty_like(grad_stream, dtype=self.source.dtype)
        sums = self.source.bias_gradient(run, grad_update)
        if self.slot is None:
            results = grad_update, None, None, None, sums
            self.plan.backward(None, None, None, seed, None, True, None, grad_stream, *results)
            return grad_update, grad_stream
        x, residual, weight, stats = run.saved[-4:]
        del run.saved[-4:]
        # One buffer can serve both: the update's products have read it before anything is added.
        is_shared = seed is None and grad_stream.dtype == grad_update.dtype
        grad_residual = None if is_shared else torch.empty_like(grad_stream)
        incoming = (False, grad_stream, None) if self.is_post else (True, grad_out, grad_stream)
        vectors = _vectors(run, self.slot, self.parameter_dtypes, grad_update)
        outgoing = grad_update, grad_residual, *vectors, sums
        self.plan.backward(x, residual, weight, seed, stats, *incoming, *outgoing)
        return grad_update, grad_update if grad_residual is None else grad_residual


def _vectors(run: Pass, slot: int, dtypes: tuple[Any, Any], like: Tensor) -> tuple[Any, Any]:
    """The gradients of a norm's weight and bias, still to be filled."""
    grads, width = run.grads, like.shape[1]
    if run.needed[slot]:
        grads[slot] = like.new_empty(width, dtype=dtypes[0])
    if run.needed[slot + 1]:
        grads[slot + 1] = like.new_empty(width, dtype=dtypes[1])
    return grads[slot], grads[slot + 1]
