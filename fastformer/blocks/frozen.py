"""Keeps autocast's copies of frozen weights from one training step to the next.

A version counter misses edits through `.data`, such as merging an adapter. So a weight's storage is
marked copy-on-write with no second owner: any write clears the mark, and moves nothing.
"""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_copies: WeakKeyDictionary[Any, dict[Any, Tensor]] = WeakKeyDictionary()  # by storage
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight that changes between all its uses, as under FSDP, never has its copy kept."""
    if weight.is_cuda and torch._C._cuda_isCurrentStreamCapturing():
        return weight.to(dtype)  # a replay would not look for writes
    storage, view = (
        weight.untyped_storage(),
        (weight.storage_offset(), weight.shape, weight.stride()),
    )
    if not storage.resizable():
        return weight.to(dtype)  # NumPy shares it, and writes unseen
    copies = _copies.get(storage) if _is_marked(weight) else None
    if copies is not None and (view, dtype) in copies:
        return copies[view, dtype]
    copy = weight.to(dtype)
    if copies is None:
        _copies[storage] = {}
    else:
        copies[view, dtype] = copy
    with suppress(RuntimeError):  # memory that torch does not own, such as a mapped file's
        torch._lazy_clone(weight)
    return copy


def forget(weight: Tensor) -> None:
    if _copies and type(weight) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(weight):
        _copies.pop(weight.untyped_storage(), None)
