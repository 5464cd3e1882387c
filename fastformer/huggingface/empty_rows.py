"""Queries with no key. "sdpa" and our kernels give them zeros; an added mask averages all values.

A loss can tell the two apart: with left padding, such a query predicts the first real token. So a
batch that has one gets the kind of mask that the stock model would have used.
"""

from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.blocks.layout import Layout
from fastformer.huggingface.flattening import can_read


class FromEager:
    """While a model holds this, its configuration is known to have named "eager" before."""

    known: ClassVar["WeakValueDictionary[int, FromEager]"] = WeakValueDictionary()

    def __init__(self, config: object) -> None:
        self.config = config
        FromEager.known[id(config)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return FromEager, (self.config,)


def leaves_a_query_no_key(keys: Layout, queries: int) -> bool:
    """Of a layout with a flag for each key. The answer stays on the flags, for the next layer."""
    if keys.mask is None or keys.mask.shape[2] != 1 or not can_read(keys.mask):
        return False
    answers = vars(keys.mask).setdefault("_fastformer_empty_rows", {})
    if keys.window not in answers:
        length, (left, right) = keys.length, _reach(keys)
        before = F.pad(keys.mask.cumsum(-1), (1, 0))
        places = torch.arange(length - queries, length, device=before.device)
        starts, ends = (places - left).clamp(min=0), (places + 1 + right).clamp(max=length)
        answers[keys.window] = bool((before[..., ends] == before[..., starts]).any())
    return answers[keys.window]


def band(keys: Layout, queries: int, device: torch.device) -> Tensor:
    """The [Lq, Lk] mask of its causality and its window."""
    offset, (left, right) = keys.length - queries, _reach(keys)
    ones = torch.ones(queries, keys.length, dtype=torch.bool, device=device)
    return ones.triu(offset - left).tril(offset + right)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def _reach(keys: Layout) -> tuple[int, int]:
    left, right = (keys.length if side is None else side for side in keys.window or (None, None))
    return left, 0 if keys.causal else right
