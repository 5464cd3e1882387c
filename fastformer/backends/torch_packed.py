"""Packed attention on torch's own GPU kernels, with the promises of ours and no synchronisation.

Those kernels trust their offsets and their bounds on length, and leave unwritten the rows outside
every sequence.
"""

import math
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import first_use, sdpa, torch_cuda
from fastformer.backends.interface import Backend, Bound, Case, Kind
from fastformer.backends.recording import recordable
from fastformer.backends.reference import attention as contract
from fastformer.backends.reference.attention import UNBOUNDED, Inputs, Options, Request
from fastformer.backends.verdicts import size_class

# Given offsets, the memory-efficient kernel draws other dropout masks in its backward pass than in
# its forward pass. So with dropout, it gets the sequences "padded".
Route = Literal["flash", "efficient", "padded"]

_FEATURES = frozenset(("packed", "dropout", "causal", "window", "grouped"))
_MOST_SEQUENCES, _MOST_ELEMENTS = 2**16 - 1, 2**29  # a grid's axis, and 32-bit offsets
# The memory-efficient kernel needs memory for every sequence at the longest length.
_MOST_PADDING, _FREE_SLOTS = 8, 2**14
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2
_STATE_FLOATS = 4  # hold flash attention's seed and offset

aten = torch.ops.aten


def route(request: Request, inputs: Inputs, shares_offsets: bool) -> Route | None:
    """Reads only the shapes of `inputs`, and their bounds."""
    kind, o, sequences = request.kind(), request.options, _count(inputs)
    rows = inputs.query.shape[0], inputs.key.shape[0]
    if not (_FEATURES.issuperset(kind.features) and o.scale > 0 and o.dropout_p < 1):
        return None
    if request.key_size != request.value_size or kind.head_size % 8:
        return None
    elements = max(rows) * request.heads * kind.head_size
    if not (min(rows) > 1 and 0 < sequences <= _MOST_SEQUENCES and 0 < elements <= _MOST_ELEMENTS):
        return None
    # Else a sequence may have rows with no key, which these kernels are not sure to handle.
    if o[:2] != (UNBOUNDED, UNBOUNDED) and not (shares_offsets and rows[0] == rows[1]):
        return None
    architecture = torch_cuda.architecture(request.device)
    if torch_cuda.fits_flash_kernel(kind, architecture) and torch._C._get_flash_sdp_enabled():
        return "flash"
    if (
        torch_cuda.has_tensor_core_kernel(kind._replace(features=("packed",)), architecture)
        and torch._C._get_mem_efficient_sdp_enabled()
        and "window" not in kind.features
        and sequences * max(bounds(inputs)) <= max(_MOST_PADDING * max(rows), _FREE_SLOTS)
    ):
        return "padded" if o.dropout_p else "efficient"
    return None


def refusal(name: Route, kind: Kind) -> str | None:
    """The ops are private to torch, so they too get a first-use check, without dropout."""
    if name == "padded":
        return None
    features = tuple(feature for feature in kind.features if feature != "dropout")
    checked = kind._replace(features=(*features, name), case=Case(True, True, ()))
    return first_use.refusal("sdpa", _Kernels(name), checked)


def attention(inputs: Inputs, options: Options, name: Route) -> Tensor:
    """With torch's own autograd."""
    queries, keys = _sides(inputs)
    if name == "padded":
        return _on_padded_rows(sdpa.with_repeated_heads(inputs), options, queries, keys)
    # Selecting stops what the kernel leaves in the other rows of a gradient, and aligns the rest.
    pairs = zip(inputs[:3], (queries, keys, keys), strict=True)
    query, key, value = (tensor.where(side.is_used, 0).contiguous() for tensor, side in pairs)
    out = _forward(name, Inputs(query, key, value), options, queries, keys)[0]
    return out.where(queries.is_used, 0)


class Plan(contract.Plan):
    """For a block, whose tensors are aligned. It has no "padded" route: that kernel's generator
    state lives on the host, where a recorded layer keeps nothing.
    """

    def __init__(self, backend: Backend, request: Request, name: Route) -> None:
        super().__init__(backend, request)
        self.name = name

    def empty_stats(self, inputs: Inputs) -> Tensor:
        floats = _STATE_FLOATS + math.prod(self._sums_shape(inputs))
        return inputs.query.new_empty(floats, dtype=torch.float32)

    def forward(self, inputs: Inputs, out: Tensor, remainder: Tensor | None, stats: Tensor) -> None:
        recordable(self._forward)(out, stats, *inputs)

    def backward(
        self,
        inputs: Inputs,
        out: Tensor,
        remainder: Tensor | None,
        stats: Tensor,
        grad_out: Tensor,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_bias: Tensor | None,
        grad_relative_bias: Tensor | None = None,
    ) -> None:
        recordable(self._backward)(out, stats, grad_out, grad_query, grad_key, grad_value, *inputs)

    def _sums_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """Of the logarithms of the rows' sums."""
        if self.name == "flash":
            return self.request.heads, inputs.query.shape[0]
        return _count(inputs), self.request.heads, -(-bounds(inputs)[0] // 32) * 32

    def _forward(self, out: Tensor, stats: Tensor, *fields: Any) -> None:
        inputs, options = Inputs(*fields), self.request.options
        queries, keys = _sides(inputs)
        result, sums, state = _forward(self.name, inputs, options, queries, keys)
        torch.where(queries.is_used, result, out.new_zeros(()), out=out)
        stats[_STATE_FLOATS:].view(self._sums_shape(inputs)).copy_(sums)
        if options.dropout_p:
            stats[:_STATE_FLOATS].view(torch.int64).copy_(state.view(torch.int64))

    def _backward(self, out: Tensor, stats: Tensor, grad_out: Tensor, *others: Any) -> None:
        inputs, o = Inputs(*others[3:]), self.request.options
        queries, keys = _sides(inputs)
        sums = stats[_STATE_FLOATS:].view(self._sums_shape(inputs))
        state = stats[:_STATE_FLOATS].view(torch.uint64)
        extents = queries.offsets, keys.offsets, queries.longest, keys.longest
        if self.name == "flash":
            tensors = grad_out, *inputs[:3], out, sums
            is_causal = o.window_right == 0
            grads = aten._flash_attention_backward(
                *tensors, *extents, o.dropout_p, is_causal, state, state[0], **_flash_options(o)
            )
        else:
            heads = (t[None] for t in (grad_out, *sdpa.with_repeated_heads(inputs)[:3]))
            no_dropout = 0.0, *state.view(torch.int64)
            grads = aten._efficient_attention_backward(
                *heads, None, out[None], *extents, sums, *no_dropout, _mask(o), False, scale=o.scale
            )
            grads = [_summed(grad[0], each) for grad, each in zip(grads, others[:3], strict=False)]
        zero = out.new_zeros(())
        for grad, result, side in zip(grads, others[:3], (queries, keys, keys), strict=True):
            torch.where(side.is_used, grad, zero, out=result)


class _Kernels(Backend):
    """What the first-use check takes."""

    name = "sdpa"

    def __init__(self, route: Route) -> None:
        self._route = route

    def refusal(self, kind: Kind) -> None:
        return None

    def settings(self, device: torch.device) -> Hashable:
        return None

    def plan(self, request: Any) -> Plan:
        return Plan(self, request, self._route)


class _Side(NamedTuple):
    offsets: Tensor  # int32, rising and within the buffer
    longest: int
    sequence: Tensor  # of each row, counted from 1
    is_used: Tensor  # [rows, 1, 1]: the row lies in a sequence that has both queries and keys


def _count(inputs: Any) -> int:
    return inputs.cu_seqlens_q.shape[0] - 1


def bounds(inputs: Inputs) -> list[int]:
    """By class, as a layer is recorded for all the batches of one. Flash attention takes a bound
    of 1 to mean that every sequence has a query.
    """
    pairs = (inputs.max_seqlen_q, inputs.query.shape[0]), (inputs.max_seqlen_k, inputs.key.shape[0])
    return [
        min(size_class(max(hint, 2)), rows) if type(hint) is Bound else rows for hint, rows in pairs
    ]


def _sides(inputs: Any) -> tuple[_Side, _Side]:
    def tamed(offsets: Tensor, rows: int) -> Tensor:
        return offsets.clamp(0, rows).int().cummax(0).values

    def side(own: Tensor, other: Tensor, rows: int, longest: int) -> _Side:
        places = torch.arange(rows, dtype=torch.int32, device=own.device)
        sequence = torch.searchsorted(own, places, right=True)
        is_used = F.pad(other.diff() > 0, (1, 1)).index_select(0, sequence)
        return _Side(own, longest, sequence, is_used.view(-1, 1, 1))

    rows, longest = (inputs.query.shape[0], inputs.key.shape[0]), bounds(inputs)
    queries = tamed(inputs.cu_seqlens_q, rows[0])
    if inputs.cu_seqlens_k is inputs.cu_seqlens_q and rows[0] == rows[1]:
        return (side(queries, queries, rows[0], longest[0]),) * 2
    keys = tamed(inputs.cu_seqlens_k, rows[1])
    return side(queries, keys, rows[0], longest[0]), side(keys, queries, rows[1], longest[1])


def _forward(name: Route, inputs: Inputs, o: Options, queries: _Side, keys: _Side) -> Any:
    """The output, the logarithms of the rows' sums, and the generator's state."""
    extents = queries.offsets, keys.offsets, queries.longest, keys.longest
    if name == "flash":
        return aten._flash_attention_forward(
            *inputs[:3], *extents, o.dropout_p, o.window_right == 0, False, **_flash_options(o)
        )[:3]
    heads = (t[None] for t in sdpa.with_repeated_heads(inputs)[:3])
    out, sums, state, *_ = aten._efficient_attention_forward(
        *heads, None, *extents, 0.0, _mask(o), True, scale=o.scale
    )
    return out[0], sums, state


def _flash_options(o: Options) -> dict[str, Any]:
    left, right = (None if side == UNBOUNDED else side for side in o[:2])
    return {"scale": o.scale, "window_size_left": left, "window_size_right": right}


def _mask(o: Options) -> int:
    return _CAUSAL_FROM_BOTTOM_RIGHT if o.window_right == 0 else _NO_MASK


def _summed(grad: Tensor, like: Tensor) -> Tensor:
    """Over the query heads that share a key head. CUDA's autocast leaves a named dtype alone."""
    if grad.shape == like.shape:
        return grad
    return grad.unflatten(1, (like.shape[1], -1)).sum(2, dtype=grad.dtype)


def _on_padded_rows(inputs: Inputs, options: Options, queries: _Side, keys: _Side) -> Tensor:
    sequences = len(queries.offsets) - 1

    def slots(side: _Side) -> Tensor:
        """Among sequences × longest, and one more for all the rows that are not used."""
        places = torch.arange(len(side.sequence), device=side.sequence.device)
        owner, spare = (side.sequence - 1).clamp(min=0), sequences * side.longest
        slot = owner * side.longest + places - side.offsets.index_select(0, owner)
        return slot.where(side.is_used.view(-1), spare).clamp(max=spare)

    def padded(tokens: Tensor, slot: Tensor, longest: int) -> Tensor:
        rows = tokens.new_zeros(sequences * longest + 1, *tokens.shape[1:])
        return rows.index_copy_(0, slot, tokens)[:-1].unflatten(0, (-1, longest)).transpose(1, 2)

    query_slots = slots(queries)
    key_slots = query_slots if keys is queries else slots(keys)
    query = padded(inputs.query, query_slots, queries.longest)
    key, value = (padded(tokens, key_slots, keys.longest) for tokens in inputs[1:3])
    mask = None
    if options.window_right == UNBOUNDED:  # else causality hides the padding
        lengths = keys.offsets.diff().clamp(min=1).view(-1, 1, 1, 1)
        mask = torch.arange(keys.longest, device=lengths.device) < lengths
    out = sdpa.attention(Inputs(query, key, value, mask), options).transpose(1, 2).flatten(0, 1)
    return out.index_select(0, query_slots.clamp(max=len(out) - 1)).where(queries.is_used, 0)
