"""A fused layer's matrix products, and the state that its stages share while they are recorded.

Tokens are the rows of contiguous matrices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends.interface import Backend
from fastformer.backends.recording import recordable
from fastformer.blocks.layout import Layout


class Slot:
    """Places among the node's inputs. The terms are a layout's offsets, mask and bias."""

    X, NORMALIZED, MEMORY = range(3)
    TERMS = (3, 6)  # of the tokens' layout, and of the memory's
    COS, SIN, RELATIVE_BIAS, PARAMETERS = range(9, 13)


class Joined(NamedTuple):
    """Parameters that lie one below the other in a copy."""

    slots: tuple[int, ...]
    rows: tuple[int, ...]


@dataclass
class State:
    inputs: Sequence[Any]
    needed: Sequence[bool]  # whether each input needs a gradient
    layouts: tuple[Layout, Any]  # the tokens' and the memory's
    # If copies of the weights are kept between steps, those that the layer takes as more inputs.
    kept: dict[Joined, Tensor] | None = None
    seeds: Any = None
    memory: Any = None  # in the products' dtype
    operands: dict[Any, Any] = field(default_factory=dict)  # by product, or by a LoRA's slot
    thin: dict[int, Tensor] = field(default_factory=dict)  # each LoRA's scale·A·dropout(x)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # still to be made
    grads: dict[int, Tensor] = field(default_factory=dict)

    def seed(self, index: int | None) -> Tensor | None:
        return None if index is None else self.seeds[index]

    def gradient(self, slot: int | None) -> Tensor | None:
        """An input's gradient, still to be filled, if it needs one."""
        if slot is None or not self.needed[slot]:
            return None
        if slot not in self.grads:
            self.grads[slot] = self.inputs[slot].new_empty(self.inputs[slot].shape)
        return self.grads[slot]

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        self.copies.append((tensor.new_empty(tensor.shape, dtype=dtype), tensor))
        return self.copies[-1][0]

    def kept_copy(self, slots: Sequence[int], rows: Sequence[int], dtype: torch.dtype) -> Any:
        """None unless copies are kept, and these parameters are in fp32."""
        given = [self.inputs[slot] for slot in slots if self.inputs[slot] is not None]
        if self.kept is None or {tensor.dtype for tensor in given} != {torch.float32}:
            return None
        joined = Joined(tuple(slots), tuple(rows))
        if joined not in self.kept:
            self.kept[joined] = given[0].new_empty(sum(rows), *given[0].shape[1:], dtype=dtype)
        return self.kept[joined]

    def parameter(self, slot: int, dtype: torch.dtype, rows: slice | None = None) -> Any:
        if (whole := self.inputs[slot]) is None:
            return None
        kept = self.kept_copy([slot], whole.shape[:1], dtype)
        whole = whole if kept is None else kept
        return self.cast(whole if rows is None else whole[rows], dtype)

    def make_copies(self) -> None:
        """All in one launch."""
        if self.copies:
            targets, sources = zip(*self.copies, strict=True)
            _copy_each(*targets, *sources)
            self.copies.clear()


@recordable
def _copy_each(*tensors: Tensor) -> None:
    half = len(tensors) // 2
    torch._foreach_copy_(tensors[:half], tensors[half:])


def _scaled(matrix: Tensor, factor: float) -> Tensor:
    return matrix if factor == 1 else matrix.mul_(factor)


class LowRank(NamedTuple):
    """A part's LoRA: scale·B·A·dropout(x)."""

    slot: int  # of A; B has the next
    scale: float
    dropout: Any = None  # the plan that drops, if there is any dropout
    seed: int | None = None

    def dropped(self, state: State, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """dropout(x), or that added to `addend` in place."""
        if self.dropout is None:
            return x
        result = x.new_empty(x.shape) if addend is None else addend
        self.dropout.forward(x, addend, None, None, state.seed(self.seed), None, result, None, None)
        return result


class Part(NamedTuple):
    """One module's share of a product."""

    slot: int  # of its weight; the bias has the next
    outputs: int
    rows: slice | None = None  # of a weight and a bias that serve two products
    low_rank: LowRank | None = None

    def of(self, whole: Any) -> Any:
        return whole if whole is None or self.rows is None else whole[self.rows]


@dataclass(eq=False)
class Product:
    """x·Wᵀ + b, for one or more weights whose outputs lie side by side."""

    backend: Backend
    parts: Sequence[Part]
    inputs: int
    dtype: torch.dtype
    transposed: bool  # the weight is [inputs, outputs], and alone

    def __post_init__(self) -> None:
        self.sizes = [part.outputs for part in self.parts]
        self.outputs = sum(self.sizes)

    def prepare(self, state: State) -> None:
        """Finds the operands. Casts and joins wait for the layer's one copy."""
        weights, dtype = self._own(state, 0), self.dtype
        rounded_on_the_way = self.backend.rounds_weights and self.dtype == torch.bfloat16
        casts = any(weight.dtype != self.dtype for weight in weights) and not rounded_on_the_way
        learns = any(state.needed[part.slot] for part in self.parts)
        if len(weights) > 1 and (casts or (learns and self.backend.joins_weights)):
            weights, biases = [self._join(state, 0)], [self._join(state, 1)]
        else:
            first = self.parts[0]
            weights = [state.parameter(first.slot, dtype, first.rows)] if casts else weights
            biases = [state.parameter(part.slot + 1, dtype, part.rows) for part in self.parts]
        state.operands[self] = weights, biases, casts
        for slot in (part.low_rank.slot for part in self.parts if part.low_rank is not None):
            state.operands[slot] = state.parameter(slot, dtype), state.parameter(slot + 1, dtype)

    def forward(self, state: State, x: Tensor) -> Tensor:
        weights, biases, _ = state.operands[self]
        out = x.new_empty(x.shape[0], self.outputs)
        for weight, bias, piece in zip(weights, biases, self._pieces(out, weights), strict=True):
            self.backend.matmul(x, weight if self.transposed else weight.t(), piece, bias)
        for low_rank, piece in self._adapted(out):
            down, up = state.operands[low_rank.slot]
            thin = state.thin[low_rank.slot] = x.new_empty(x.shape[0], down.shape[0])
            self.backend.matmul(low_rank.dropped(state, x), down.t(), thin)
            self.backend.matmul(_scaled(thin, low_rank.scale), up.t(), piece, None, True)
        return out

    def sole_operands(self, state: State) -> tuple[Tensor, Tensor | None] | None:
        """`b` and `bias` for `Backend.matmul`, if one such call is all of `forward`."""
        weights, biases, _ = state.operands[self]
        if len(weights) > 1 or any(part.low_rank for part in self.parts):
            return None
        return weights[0] if self.transposed else weights[0].t(), biases[0]

    def backward(
        self, state: State, grad: Tensor, grad_x: Tensor | None, add: bool = False
    ) -> list[tuple[LowRank, Tensor]]:
        """Writes the input's gradient or adds to it. Gives what `learn` needs of each LoRA."""
        matmul, (weights, _, casts) = self.backend.matmul, state.operands[self]
        if grad_x is not None:
            if len(weights) < len(self.parts) and not casts:  # a mere join is not worth keeping
                weights = [self._join(state, 0)]
                state.make_copies()
            for weight, piece in zip(weights, self._pieces(grad, weights), strict=True):
                matmul(piece, weight.t() if self.transposed else weight, grad_x, None, add)
                add = True

        thin_gradients = []
        for low_rank, piece in self._adapted(grad):
            (down, up), thin = state.operands[low_rank.slot], state.thin[low_rank.slot]
            if (grad_up := state.gradient(low_rank.slot + 1)) is not None:
                matmul(piece.t(), thin, grad_up)
            grad_thin = thin.new_empty(thin.shape)
            matmul(piece, up, grad_thin)
            thin_gradients.append((low_rank, _scaled(grad_thin, low_rank.scale)))
            if grad_x is not None and low_rank.dropout is None:
                matmul(grad_thin, down, grad_x, None, True)
            elif grad_x is not None:
                undropped = thin.new_empty(grad_x.shape)
                matmul(grad_thin, down, undropped)
                low_rank.dropped(state, undropped, grad_x)
        return thin_gradients

    def learns(self, state: State) -> bool:
        """Whether `learn` reads the product's input."""
        slots = [each.slot for part in self.parts for each in (part, part.low_rank) if each]
        return any(state.needed[slot] for slot in slots)

    def learn(
        self, state: State, grad: Tensor, x: Tensor, thin_gradients: list[tuple[LowRank, Tensor]]
    ) -> None:
        """The gradients of the weights that are not frozen."""
        for low_rank, grad_thin in thin_gradients:
            if (grad_down := state.gradient(low_rank.slot)) is not None:
                self.backend.matmul(grad_thin.t(), low_rank.dropped(state, x), grad_down)
        if len(self.parts) > 1 and all(state.needed[part.slot] for part in self.parts):
            self.backend.matmul(grad.t(), x, self._joined_gradient(state, 0))
            return
        for part, piece in zip(self.parts, self._pieces(grad, self.parts), strict=True):
            if (result := part.of(state.gradient(part.slot))) is not None:
                left, right = (x, piece) if self.transposed else (piece, x)
                self.backend.matmul(left.t(), right, result)

    def bias_gradient(self, state: State) -> Tensor | None:
        """Where a kernel is to write the column sums of the output's gradient, if anywhere."""
        if len(self.parts) == 1:
            return self.parts[0].of(state.gradient(self.parts[0].slot + 1))
        is_needed = any(state.needed[part.slot + 1] for part in self.parts)
        return self._joined_gradient(state, 1) if is_needed else None

    def _own(self, state: State, which: int) -> list[Any]:
        """The parts' weights (0) or biases (1)."""
        return [part.of(state.inputs[part.slot + which]) for part in self.parts]

    def _adapted(self, matrix: Tensor) -> list[tuple[LowRank, Tensor]]:
        pairs = zip(self.parts, self._pieces(matrix, self.parts), strict=True)
        return [(part.low_rank, piece) for part, piece in pairs if part.low_rank is not None]

    def _pieces(self, matrix: Tensor, each: Sequence[Any]) -> Sequence[Tensor]:
        return matrix.split_with_sizes(self.sizes, 1) if len(each) > 1 else (matrix,)

    def _join(self, state: State, which: int) -> Any:
        slots, tensors = [part.slot + which for part in self.parts], self._own(state, which)
        if (kept := state.kept_copy(slots, self.sizes, self.dtype)) is not None:
            return kept
        given = [tensor for tensor in tensors if tensor is not None]
        if not given:
            return None
        make = given[0].new_empty if len(given) == len(tensors) else given[0].new_zeros
        joined = make(self.outputs, *given[0].shape[1:], dtype=self.dtype)
        pairs = zip(joined.split_with_sizes(self.sizes), tensors, strict=True)
        state.copies += [pair for pair in pairs if pair[1] is not None]
        return joined

    def _joined_gradient(self, state: State, which: int) -> Tensor:
        slots = (part.slot + which for part in self.parts)
        like = next(state.inputs[slot] for slot in slots if state.needed[slot])
        joined = like.new_empty((self.outputs, self.inputs)[: 2 - which])
        for part, piece in zip(self.parts, joined.split_with_sizes(self.sizes), strict=True):
            if state.needed[part.slot + which]:
                state.grads[part.slot + which] = piece
        return joined
