"""Turns a record into passes that only allocate, write addresses and launch.

Small buffers share one allocation for each dtype, since on a GPU a small layer costs the host more
than the card. Large ones are allocated and freed one by one, as eager code would.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends.recording import Buffer, Call, Launch, Record

_POOL_ALIGNMENT = 256  # bytes
_ALLOCATE, _FREE, _LAUNCH, _CALL = range(4)


class _View(NamedTuple):
    """Of the tensor in a slot. Without a shape, it is that tensor."""

    slot: int
    shape: torch.Size | None = None
    strides: tuple[int, ...] = ()
    offset: int = 0
    dtype: torch.dtype | None = None  # if it is not the tensor's


class Pass:
    def __init__(self, slots: int, address_bits: int) -> None:
        self.slots, self.address_bits = slots, address_bits
        # For each input its slot, and the allocations that lie in it with their offsets in bytes.
        self.inputs: list[tuple[int, Sequence[tuple[int, int]]] | None] = []
        self.steps: list[tuple[Any, ...]] = []

    def run(self, inputs: list[Any], like: Tensor) -> list[Any]:
        """Empties `inputs`, so that each can be freed after its last use.

        They have the recorded shapes and dtypes, in any layout, and none is written to.
        """
        tensors: list[Any] = [None] * self.slots
        addresses = [0] * self.slots
        for place, tensor in zip(self.inputs, inputs, strict=True):
            if place is not None:
                if not tensor.is_contiguous() or tensor.data_ptr() & self.address_bits:
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
                tensors[place[0]], address = tensor, tensor.data_ptr()
                for allocation, offset in place[1]:
                    addresses[allocation] = address + offset
        inputs.clear()

        for kind, first, second, third in self.steps:
            if kind == _LAUNCH:
                first(addresses)
            elif kind == _ALLOCATE:
                tensors[first] = tensor = like.new_empty(second[0], dtype=second[1])
                address = tensor.data_ptr()
                for allocation, offset in third:
                    addresses[allocation] = address + offset
            elif kind == _FREE:
                tensors[first] = tensor = None
            else:
                arguments = second.copy()
                for index, (slot, shape, strides, offset, dtype) in third:
                    tensor = tensors[slot] if dtype is None else tensors[slot].view(dtype)
                    if shape is not None:
                        tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
                    arguments[index] = tensor
                if first is None:
                    return arguments
                first(*arguments)
                arguments = tensor = None
        raise AssertionError("the last step gathers the outputs")


class Span(NamedTuple):
    """The part of a record that makes one pass."""

    inputs: Sequence[Buffer | None]  # whole allocations
    end: int  # of its steps
    outputs: Sequence[Buffer | None]


def arrange(record: Record, spans: Sequence[Span], pooled_bytes: int, alignment: int) -> list[Pass]:
    """One pass, or two. The first then also gives what the second takes after its own inputs."""
    return _Arrangement(record, spans, pooled_bytes).passes(alignment - 1)


class _Arrangement:
    def __init__(self, record: Record, spans: Sequence[Span], pooled_bytes: int) -> None:
        self.record, self.spans = record, spans
        self.first: dict[int, int] = {}
        self.last: dict[int, int] = {}
        for index, step in enumerate(record.steps):
            for allocation in step.uses:
                self.first.setdefault(allocation, index)
                self.last[allocation] = index
        self.given = {b.allocation for span in spans for b in span.inputs if b is not None}
        self.wanted = {b.allocation for span in spans for b in span.outputs if b is not None}

        # A slot holds a tensor: an allocation's own, under its number, or a pool.
        self.shapes: list[tuple[Any, torch.dtype]] = [
            (t.shape, t.dtype) for t in record.allocations
        ]
        self.members = {number: [(number, 0)] for number in range(len(self.shapes))}
        self.homes = {number: (number, 0) for number in self.members}
        pools: dict[tuple[Any, ...], list[int]] = {}
        for number, first in self.first.items():
            tensor = record.allocations[number]
            if (
                tensor.nbytes <= pooled_bytes
                and number not in self.given
                and number not in self.wanted
            ):
                passes = first >= spans[0].end, self.last[number] >= spans[0].end
                pools.setdefault((tensor.dtype, *passes), []).append(number)
        for (dtype, *_), numbers in pools.items():
            self.pool(dtype, numbers)

    def pool(self, dtype: torch.dtype, numbers: list[int]) -> None:
        """Each takes the lowest gap between those still in use. They come in the order of use."""
        slot, size = len(self.shapes), 0
        in_use: list[tuple[int, int, int]] = []  # start, end, last step
        self.members[slot] = []
        for number in numbers:
            needed = -(-self.record.allocations[number].nbytes // _POOL_ALIGNMENT) * _POOL_ALIGNMENT
            in_use = sorted(each for each in in_use if each[2] >= self.first[number])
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

    def passes(self, address_bits: int) -> list[Pass]:
        boundary, passes, start = self.spans[0].end, [], 0
        later = {b.allocation for span in self.spans[1:] for b in span.inputs if b is not None}
        kept = [
            slot
            for slot, last in self.last.items()
            if last >= boundary
            and slot not in later
            and (slot in self.given or self.first[slot] < boundary)
        ]
        begins: dict[int, list[int]] = {}
        ends: dict[int, list[int]] = {}
        for slot, first in self.first.items():
            if slot not in self.given:
                begins.setdefault(first, []).append(slot)
            if slot not in self.wanted:
                ends.setdefault(self.last[slot], []).append(slot)

        for span in self.spans:
            made = Pass(len(self.shapes), address_bits)
            slots = [None if b is None else b.allocation for b in span.inputs] + (
                kept if passes else []
            )
            used = [slot if slot in self.last or slot in self.wanted else None for slot in slots]
            made.inputs = [None if slot is None else (slot, self.members[slot]) for slot in used]
            for index in range(start, span.end):
                for slot in begins.get(index, ()):
                    made.steps.append((_ALLOCATE, slot, self.shapes[slot], self.members[slot]))
                step = self.record.steps[index]
                if isinstance(step, Launch):
                    made.steps.append((_LAUNCH, step.run, None, None))
                else:
                    made.steps.append(self.call(step))
                # The first pass's inputs are the caller's to hold.
                freed = (
                    s
                    for s in ends.get(index, ())
                    if s not in self.given or (passes and s not in later)
                )
                made.steps += [(_FREE, slot, None, None) for slot in freed]
            gather = self.call(Call(None, span.outputs, ()))  # type: ignore[arg-type]
            for slot in () if passes else kept:
                gather[3].append((len(gather[2]), _View(slot)))
                gather[2].append(None)
            made.steps.append(gather)
            passes.append(made)
            start = span.end
        return passes

    def call(self, call: Call) -> tuple[Any, ...]:
        views = [(i, self.view(b)) for i, b in enumerate(call.arguments) if type(b) is Buffer]
        constants = [None if type(each) is Buffer else each for each in call.arguments]
        return _CALL, call.function, constants, views

    def view(self, buffer: Buffer) -> _View:
        slot, start = self.homes[buffer.allocation]
        shape, dtype = self.shapes[slot]
        offset = start // buffer.itemsize + buffer.storage_offset()
        if (buffer.shape, buffer.dtype, offset) == (
            shape,
            dtype,
            0,
        ) and buffer.meta.is_contiguous():
            return _View(slot)
        other_dtype = None if buffer.dtype == dtype else buffer.dtype
        return _View(slot, buffer.shape, buffer.stride(), offset, other_dtype)
