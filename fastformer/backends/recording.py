"""Records launches instead of making them, so that `replay` can repeat them with little Python.

Plans are run on `Buffer`s: tensors that have a shape and a made-up address, but no memory. Whatever
a buffer cannot record raises, so nothing that a plan does can go missing from the record.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

# An address is this bit, the number of an allocation and an offset; see csrc/cpu/launch.h too.
_MADE_UP, _OFFSET_BITS = 1 << 62, 40


def split_address(address: int) -> tuple[int, int]:
    """The allocation's number, and the offset in bytes."""
    assert address & _MADE_UP, "a recorded launch points to real memory"
    return divmod(address ^ _MADE_UP, 1 << _OFFSET_BITS)


class Launch(NamedTuple):
    run: Callable[[list[int]], object]  # takes every allocation's address
    uses: Sequence[int]


class Call(NamedTuple):
    function: Callable[..., object]
    arguments: Sequence[Any]  # among them buffers, for which it will get tensors
    uses: Sequence[int]
    has_out: bool = False  # the last argument is passed as `out`


class Record:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocations: list[Tensor] = []  # on the meta device
        self.steps: list[Launch | Call] = []
        # Jobs whose results nothing in the pass reads, by kind, with a function that runs many.
        self.postponed: dict[Hashable, tuple[Callable[[list[Any]], None], list[Any]]] = {}

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Any:
        self.allocations.append(torch.empty(shape, dtype=dtype, device="meta"))
        return Buffer(self, len(self.allocations) - 1, self.allocations[-1])

    def launch(self, run: Callable[[list[int]], object], addresses: Iterable[int]) -> None:
        self.steps.append(Launch(run, [split_address(address)[0] for address in addresses]))

    def call(self, function: Callable[..., object], *arguments: Any, has_out: bool = False) -> None:
        uses = [each.allocation for each in arguments if type(each) is Buffer]
        self.steps.append(Call(function, arguments, uses, has_out))

    def catch_up(self) -> None:
        for run, jobs in self.postponed.values():
            run(jobs)
        self.postponed.clear()


class _Current(threading.local):
    record: Record | None = None


current = _Current()


@contextmanager
def recording(device: torch.device) -> Iterator[Record]:
    current.record = Record(device)
    try:
        yield current.record
    finally:
        current.record = None


def recordable(function: Callable[..., None]) -> Callable[..., None]:
    """For a function that only writes to tensors among its positional arguments."""

    @functools.wraps(function)
    def call_or_record(*arguments: Any) -> None:
        record = current.record
        function(*arguments) if record is None else record.call(function, *arguments)

    return call_or_record


def into(function: Callable[..., object], *arguments: Any) -> None:
    """Calls a function of torch's, or records the call. The last argument is its `out`."""
    record = current.record
    if record is None:
        function(*arguments[:-1], out=arguments[-1])
    else:
        record.call(function, *arguments, has_out=True)


def _view(name: str) -> Callable[..., Any]:
    def method(self: "Buffer", *arguments: Any) -> Any:
        result = getattr(self.meta, name)(*arguments)
        if isinstance(result, Tensor):
            return Buffer(self.record, self.allocation, result)
        return [Buffer(self.record, self.allocation, piece) for piece in result]

    return method


def _write(name: str) -> Callable[..., Any]:
    def method(self: "Buffer", *arguments: Any) -> Any:
        self.record.call(getattr(Tensor, name), self, *arguments)
        return self

    return method


class Buffer:
    """The part of `Tensor` that plans use."""

    def __init__(self, record: Record, allocation: int, meta: Tensor) -> None:
        self.record, self.allocation, self.meta = record, allocation, meta
        self.shape, self.dtype, self.itemsize = meta.shape, meta.dtype, meta.itemsize
        self.device, self.is_cuda = record.device, record.device.type == "cuda"
        self.stride, self.numel, self.storage_offset = meta.stride, meta.numel, meta.storage_offset

    t, view, expand, as_strided = map(_view, ("t", "view", "expand", "as_strided"))
    split_with_sizes, __getitem__ = map(_view, ("split_with_sizes", "__getitem__"))
    zero_, copy_, add_, mul_, random_ = map(_write, ("zero_", "copy_", "add_", "mul_", "random_"))

    def data_ptr(self) -> int:
        offset = int(self.storage_offset()) * self.itemsize
        return _MADE_UP | self.allocation << _OFFSET_BITS | offset

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> Any:
        return self.record.allocate(
            shape if type(shape[0]) is int else shape[0], dtype or self.dtype
        )

    def new_zeros(self, *shape: Any, dtype: torch.dtype | None = None) -> Any:
        return self.new_empty(*shape, dtype=dtype).zero_()

    def clone(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return self.new_empty(self.shape).copy_(self)

    def contiguous(self) -> Any:
        return self if self.meta.is_contiguous() else self.clone()


def add_up(terms: Tensor, axis: int, total: Tensor) -> None:
    """`total` has the other axes, and its own dtype."""
    into(functools.partial(torch.sum, dtype=total.dtype), terms, axis, total)
