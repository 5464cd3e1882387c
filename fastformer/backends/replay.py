"""Turns a record into passes that only allocate, write addresses and launch.

Small buffers share one allocation for each dtype, since on a GPU a small layer costs the host more
than the card. Large ones are allocated and freed one by one, as eager code would.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends.recording import Buffer, Launch, Record

_POOL_UNIT, _RESULT_UNIT = 256, 16  # bytes, on whose multiples buffers start
_ALLOCATE, _VIEW, _SPLIT, _LAUNCH, _CALL, _CALL_INTO, _FREE = range(7)


class Pass:
    """A list of steps over slots, each of which holds a tensor or a constant."""

    def __init__(self, slots: list[Any], allocations: int, address_bits: int) -> None:
        self.slots, self.allocations, self.address_bits = slots, allocations, address_bits
        # For each input that is used: its place, its slot, and the allocations that lie in it.
        self.inputs: list[tuple[int, int, Sequence[tuple[int, int]]]] = []
        self.steps: list[tuple[int, Any, Any, Any]] = []
        self.outputs: list[int] = []

    def run(self, inputs: list[Any], like: Tensor) -> list[Any]:
        """Empties `inputs`, so that each can be freed after its last use.

        They have the recorded shapes and dtypes, in any layout, and none is written to.
        """
        slots, addresses, address_bits = (
            self.slots.copy(),
            [0] * self.allocations,
            self.address_bits,
        )
        for place, slot, members in self.inputs:
            tensor = inputs[place]
            address = tensor.data_ptr()
            if address & address_bits or not tensor.is_contiguous():
                tensor = tensor.clone(memory_format=torch.contiguous_format)
                address = tensor.data_ptr()
            slots[slot] = tensor
            for allocation, offset in members:
                addresses[allocation] = address + offset
        inputs.clear()
        tensor, new_empty = None, like.new_empty

        for kind, first, second, third in self.steps:
            if kind == _VIEW:
                slots[first] = second(slots[third])
            elif kind == _LAUNCH:
                first(addresses)
            elif kind == _CALL_INTO:
                first(*second(slots), out=slots[third])
            elif kind == _ALLOCATE:
                slots[first] = new_empty(second[0], dtype=second[1])
                address = slots[first].data_ptr()
                for allocation, offset in third:
                    addresses[allocation] = address + offset
            elif kind == _CALL:
                first(*second(slots))
            elif kind == _FREE:
                for slot in first:
                    slots[slot] = None
            else:
                slots[first] = slots[third].unsafe_split_with_sizes(second)
        return list(map(slots.__getitem__, self.outputs))


class Span(NamedTuple):
    """The part of a record that makes one pass."""

    inputs: Sequence[Buffer | None]  # whole allocations
    end: int  # of its steps
    outputs: Sequence[Buffer | None]


def arrange(record: Record, spans: Sequence[Span], pooled_bytes: int, alignment: int) -> list[Pass]:
    """One pass, or two. The first then also gives what the second takes after its own inputs."""
    return _Arrangement(record, spans, pooled_bytes).passes(alignment - 1)


class _Arrangement:
    """Allocations have the first slots, by their numbers. Pools, views and constants follow."""

    def __init__(self, record: Record, spans: Sequence[Span], pooled_bytes: int) -> None:
        self.record, self.spans, self.boundary = record, spans, spans[0].end
        self.first: dict[int, int] = {}  # the step that first uses a slot
        self.last: dict[int, int] = {}
        for index, step in enumerate(record.steps):
            for allocation in step.uses:
                self.first.setdefault(allocation, index)
                self.last[allocation] = index
        self.given = {b.allocation for span in spans for b in span.inputs if b is not None}
        self.wanted = {b.allocation for span in spans for b in span.outputs if b is not None}

        self.shapes = [(tuple(t.shape), t.dtype) for t in record.allocations]
        self.members = {number: [(number, 0)] for number in range(len(self.shapes))}
        self.homes = {number: (number, 0) for number in self.members}  # a slot, and bytes into it
        pools: dict[tuple[torch.dtype, bool, bool, bool], list[int]] = {}
        for number, first in self.first.items():
            tensor, is_wanted = record.allocations[number], number in self.wanted
            # Of the results, only a backward pass's vectors share memory.
            may_share = not is_wanted or (tensor.dim() == 1 and first >= self.boundary)
            if may_share and tensor.nbytes <= pooled_bytes and number not in self.given:
                passes = first >= self.boundary, self.last[number] >= self.boundary
                pools.setdefault((tensor.dtype, is_wanted, *passes), []).append(number)
        self.result_pools: set[int] = set()
        for (dtype, is_wanted, *_), numbers in pools.items():
            self.pool(dtype, numbers, is_wanted)

    def pool(self, dtype: torch.dtype, numbers: list[int], is_wanted: bool) -> None:
        """Each takes the lowest gap between those still in use. They come in the order of use."""
        slot, size, unit = len(self.shapes), 0, _RESULT_UNIT if is_wanted else _POOL_UNIT
        in_use: list[tuple[int, int, int]] = []  # start, end, last step
        self.members[slot] = []
        for number in numbers:
            needed = -(-self.record.allocations[number].nbytes // unit) * unit
            in_use = sorted(each for each in in_use if is_wanted or each[2] >= self.first[number])
            start = 0
            for taken, end, _ in in_use:
                if taken - start >= needed:
                    break
                start = end
            in_use.append((start, start + needed, self.last[number]))
            size = max(size, start + needed)
            self.members[slot].append((number, start))
            self.homes[number] = slot, start
        self.shapes.append(((size // dtype.itemsize,), dtype))
        self.first[slot] = min(map(self.first.pop, numbers))
        self.last[slot] = max(map(self.last.pop, numbers))
        if is_wanted:
            self.wanted.add(slot)
            self.result_pools.add(slot)

    def passes(self, address_bits: int) -> list[Pass]:
        own = {b.allocation for span in self.spans[1:] for b in span.inputs if b is not None}
        kept = [
            slot
            for slot, last in self.last.items()
            if last >= self.boundary
            and slot not in own
            and (slot in self.given or self.first[slot] < self.boundary)
        ]
        passes = [self.lay_out(0, self.spans[0], [], address_bits)]
        passes[0].outputs += kept
        if len(self.spans) > 1:
            passes.append(self.lay_out(self.boundary, self.spans[1], kept, address_bits))
        return passes

    def lay_out(self, start: int, span: Span, kept: list[int], address_bits: int) -> Pass:
        made = Pass([None] * len(self.shapes), len(self.record.allocations), address_bits)
        inputs = [None if b is None else b.allocation for b in span.inputs] + kept
        for place, slot in enumerate(inputs):
            if slot is not None and (slot in self.last or slot in self.wanted):
                made.inputs.append((place, slot, self.members[slot]))
        begins: dict[int, list[int]] = {}
        ends: dict[int, list[int]] = {}
        for slot, first in self.first.items():
            if slot not in self.given:
                begins.setdefault(first, []).append(slot)
            if slot not in self.wanted and (slot not in self.given or slot in kept):
                ends.setdefault(self.last[slot], []).append(slot)

        views: dict[int, dict[Any, int]] = {}  # for each slot, the slots of its views

        def slot_for(argument: Any) -> int:
            if type(argument) is not Buffer:
                made.slots.append(argument)
                return len(made.slots) - 1
            home, geometry = self.locate(argument)
            if geometry is None:
                return home
            known = views.setdefault(home, {})
            if geometry not in known:
                known[geometry] = slot_for(None)
                shape, strides, offset, dtype = geometry
                viewer = _viewer(
                    shape, strides, offset, dtype, self.shapes[home][1], home in inputs
                )
                made.steps.append((_VIEW, known[geometry], viewer, home))
            return known[geometry]

        for index in range(start, span.end):
            for slot in begins.get(index, ()):
                made.steps.append((_ALLOCATE, slot, self.shapes[slot], self.members[slot]))
            step = self.record.steps[index]
            if isinstance(step, Launch):
                made.steps.append((_LAUNCH, step.run, None, None))
            elif step.has_out:
                *arguments, out = map(slot_for, step.arguments)
                made.steps.append((_CALL_INTO, step.function, _getter(arguments), out))
            else:
                getter = _getter(list(map(slot_for, step.arguments)))
                made.steps.append((_CALL, step.function, getter, None))
            if index in ends:
                freed = [v for slot in ends[index] for v in (slot, *views.get(slot, {}).values())]
                made.steps.append((_FREE, freed, None, None))

        for pool in self.result_pools if start else ():
            self.split(made, pool, span.outputs, views.setdefault(pool, {}))
        made.outputs = list(map(slot_for, span.outputs))
        return made

    def split(
        self, made: Pass, pool: int, outputs: Sequence[Buffer | None], views: dict[Any, int]
    ) -> None:
        """Cuts all the results out of their pool with one call."""
        places = (self.locate(buffer) for buffer in outputs if buffer is not None)
        pieces = {g[2]: g for home, g in places if home == pool and g is not None}
        ends = (offset + shape[0] for shape, _, offset, _ in pieces.values())
        cuts, first = sorted({0, *pieces, *ends, self.shapes[pool][0][0]}), len(made.slots)
        sizes = [end - start for start, end in pairwise(cuts)]
        made.slots += [None] * len(sizes)
        made.steps.append((_SPLIT, slice(first, len(made.slots)), sizes, pool))
        views |= {geometry: first + cuts.index(offset) for offset, geometry in pieces.items()}

    def locate(self, buffer: Buffer) -> tuple[int, Any]:
        """Its slot, and its shape, strides, offset and dtype unless it is all of that slot."""
        slot, start = self.homes[buffer.allocation]
        shape, offset = tuple(buffer.shape), start // buffer.itemsize + buffer.storage_offset()
        if (
            (shape, buffer.dtype) == self.shapes[slot]
            and not offset
            and buffer.meta.is_contiguous()
        ):
            return slot, None
        return slot, (shape, buffer.stride(), offset, buffer.dtype)


def _getter(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def _viewer(
    shape: Any,
    strides: Any,
    offset: int,
    dtype: torch.dtype,
    own_dtype: torch.dtype,
    is_given: bool,
) -> Callable[[Tensor], Tensor]:
    """A tensor that `is_given` to the pass may itself start anywhere in its storage."""
    if dtype == own_dtype and not offset:
        return methodcaller("as_strided", shape, strides)
    if dtype == own_dtype and not is_given:
        return methodcaller("as_strided", shape, strides, offset)

    def view(tensor: Tensor) -> Tensor:
        tensor = tensor if dtype == own_dtype else tensor.view(dtype)
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    return view
