"""Keeps autocast's copies of frozen weights from one training step to the next."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastformer.ops.weight_copies import stamp

# By storage: its stamp, and the copies that were made under it.
_copies: WeakKeyDictionary[Any, tuple[object, dict[Any, Tensor]]] = WeakKeyDictionary()


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight that changes between all its uses, as under FSDP, never has its copy kept."""
    if weight.is_cuda and torch._C._cuda_isCurrentStreamCapturing():
        return weight.to(dtype)  # a replay would not look for writes
    storage, key = (
        weight.untyped_storage(),
        (weight.storage_offset(), weight.shape, weight.stride(), dtype),
    )
    stamped, copies = _copies.get(storage, (None, {}))
    is_unchanged = stamped == stamp(weight)
    if is_unchanged and key in copies:
        return copies[key]
    copy = weight.to(dtype)
    if is_unchanged:
        copies[key] = copy
    else:
        _copies[storage] = stamp(weight), {}
    return copy


def forget(weight: Tensor) -> None:
    if _copies and type(weight) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(weight):
        _copies.pop(weight.untyped_storage(), None)
