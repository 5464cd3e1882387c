"""Half-precision copies of weights that last from one step to the next, and how writes are found.

| A write by                               | Is found by                                          |
| any op that asks for a writable address  | a copy-on-write mark on the storage, which it clears |
| a card's foreach op, which does not ask  | the version, or else the card's own look at the copy |
| an optimizer, whose fused kernel neither | a hook on every optimizer                            |
"""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastformer.backends import choice, plans
from fastformer.backends.reference import adam

_STAMP = "_fastformer_stamp"
_form = attrgetter("shape", "device")
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def stamp(weight: Tensor) -> object:
    """Equal to the last only if the host has seen no write to the weight since."""
    storage = weight.untyped_storage()  # whose Python object lives as long as its memory
    if not storage.resizable():  # NumPy shares it, and writes unseen
        return object()
    notes = vars(storage)
    if not _is_marked(weight) or _STAMP not in notes:
        if not can_watch(weight.device):
            return object()
        notes[_STAMP] = object()
        try:
            torch._lazy_clone(weight)  # whose result goes at once, and leaves no second owner
        except RuntimeError:  # memory that torch does not own, such as a mapped file's
            return object()
    return notes[_STAMP], weight.is_inference() or weight._version


@functools.cache
def can_watch(device: torch.device) -> bool:
    """Whether a write clears the mark and leaves the memory where it is, as graphs need."""
    _watch_optimizers()
    probe = torch.empty(1, device=device)
    address = probe.data_ptr()
    with suppress(RuntimeError):
        torch._lazy_clone(probe)
    return _is_marked(probe) and probe.data_ptr() == address and not _is_marked(probe)


def note_unseen_write(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        is_dense = type(weight) in (Tensor, Parameter) and weight.layout == torch.strided
        if is_dense and torch._C._has_storage(weight) and _is_marked(weight):
            weight.data_ptr()  # which is writable


@functools.cache
def _watch_optimizers() -> None:
    def after_step(optimizer: Any, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or hasattr(optimizer, "_reports_its_writes")):
            for group in optimizer.param_groups:
                note_unseen_write(group["params"])

    register_optimizer_step_post_hook(after_step)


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
        self._table: adam.Table | None = None  # of the pieces
        self._unlisted: list[_Piece] = []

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
            self._pieces, self._table = self._pieces + pieces, None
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

    def mend(self) -> None:
        """Has a card find the writes that the host cannot, as by another graph's replay.

        For the start of a step, with every weight where it was.
        """
        if not self._pieces:
            return
        device = self._pieces[0].copy.device
        request, pieces = adam.Request(device, self.dtype), self._pieces
        backend = choice.select(request.kind()).backend
        if backend not in ("cuda", "triton"):
            pieces = [piece for piece in pieces if not piece.copy.is_cpu]
        else:
            if self._table is None:
                self._table, self._unlisted = _listed(pieces, device)
            if self._table:
                plans.get(backend, request).mend(self._table)
            pieces = self._unlisted
        for piece in pieces:
            piece.source = None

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


def _listed(pieces: list[_Piece], device: torch.device) -> tuple[Any, list[_Piece]]:
    """The table of those that a kernel can take, and the others."""

    def fits(piece: _Piece) -> bool:
        weight = piece.weight
        return weight.is_contiguous() and weight.device == device and weight.numel() > 0

    weights, copies = [p.weight for p in pieces if fits(p)], [p.copy for p in pieces if fits(p)]
    columns: Any = *[weights] * 5, copies, [(0.0,) * 8] * len(weights)
    return weights and adam.Table.of(adam.Columns(*columns)), [p for p in pieces if not fits(p)]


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
