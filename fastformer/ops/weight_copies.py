"""Half-precision copies of weights that last from one step to the next, and are never stale.

A version counter misses edits through `.data`, such as merging an adapter. So a weight's storage is
marked copy-on-write with no second owner: any write clears the mark, and moves nothing.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_STAMP = "_fastformer_stamp"
_form = attrgetter("shape", "device")
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def stamp(weight: Tensor) -> object:
    """The same object as last time only if nothing can have written to its storage since."""
    storage = weight.untyped_storage()  # whose Python object lives as long as its memory
    if not storage.resizable():  # NumPy shares it, and writes unseen
        return object()
    notes = vars(storage)
    if not _is_marked(weight) or _STAMP not in notes:
        notes[_STAMP] = object()
        try:
            torch._lazy_clone(weight)
        except RuntimeError:  # memory that torch does not own, such as a mapped file's
            return object()
    return notes[_STAMP]


def _source(weight: Tensor) -> Any:
    return stamp(weight), weight.storage_offset(), weight.stride()


@dataclass(slots=True)
class _Piece:
    weight: Tensor
    copy: Tensor
    source: Any = None


class WeightCopies:
    """Each use checks its copy. An optimizer may write the copies, which spares casting again."""

    def __init__(self, parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._known = {id(each): each for each in (*parameters, None)}
        self._joined: dict[tuple[int, ...], tuple[Tensor, list[_Piece]]] = {}
        self._pieces: list[_Piece] = []
        self._first: dict[int, _Piece] = {}  # by a weight's id

    def knows(self, weights: Iterable[Tensor | None]) -> bool:
        return all(map(self._known.__contains__, map(id, weights)))

    def joined(self, weights: Sequence[Any], rows: Sequence[int]) -> Tensor:
        """Known weights, of so many `rows` each, one below the other. None stands for zeros."""
        key = tuple(map(id, weights))
        if key not in self._joined:
            like = next(weight for weight in weights if weight is not None)
            whole = like.new_zeros(sum(rows), *like.shape[1:], dtype=self.dtype)
            # `.data` has a version of its own, so a refresh does not upset what autograd has saved.
            pairs = zip(weights, whole.data.split_with_sizes(rows), strict=True)
            pieces = [_Piece(weight, copy) for weight, copy in pairs if weight is not None]
            self._joined[key] = whole, pieces
            self._pieces += pieces
            self._first = {id(piece.weight): piece for piece in pieces} | self._first
        whole, pieces = self._joined[key]
        _refresh(pieces)
        return whole

    def differentiable(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight.to(dtype)`."""
        is_kept = (weight.dtype, dtype) == (torch.float32, self.dtype) and id(weight) in self._known
        if not (is_kept and weight.dim()) or torch._C._are_functorch_transforms_active():
            return weight.to(dtype)
        return _Rounded.apply(weight, self.joined([weight], [len(weight)]))

    def refresh(self) -> None:
        """For a graph's replay, which checks nothing."""
        _refresh(self._pieces)

    def targets(self, weights: Sequence[Tensor]) -> list[Tensor | None]:
        """Where an optimizer is to write the new weights, before it calls `note_written`."""
        pieces = map(self._first.get, map(id, weights))
        return [p.copy if p and _form(p.copy) == _form(p.weight) else None for p in pieces]

    def note_written(self, weights: Sequence[Tensor], targets: Sequence[Tensor | None]) -> None:
        for weight, target in zip(weights, targets, strict=True):
            if target is not None:
                self._first[id(weight)].source = _source(weight)


def _refresh(pieces: list[_Piece]) -> None:
    if stale := [piece for piece in pieces if piece.source != _source(piece.weight)]:
        torch._foreach_copy_([p.copy for p in stale], [p.weight.detach() for p in stale])
        for piece in stale:
            piece.source = _source(piece.weight)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # which autograd casts


class _Active(threading.local):
    copies: WeightCopies | None = None


active = _Active()


@contextmanager
def using(copies: WeightCopies | None) -> Iterator[None]:
    outer, active.copies = active.copies, copies
    try:
        yield
    finally:
        active.copies = outer
