"""Whether a fused layer's attention runs on our kernels or on torch's, by its class of size."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import lengths, verdicts
from fastformer.backends.verdicts import size_class
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout


def bound_class(layout: Layout, device: torch.device) -> int:
    """What a recording of packed tokens holds of their length: the bound for torch's kernels."""
    return size_class(layout.length) if verdicts.can_time(device) else 0


def size_classes(x: Tensor, context: Context) -> Hashable:
    """All of a call's sizes that `settle` and the first-use check go by."""
    classes: list[Any] = [size_class(context.layout.batch), torch.is_grad_enabled()]
    for layout, tokens in ((context.layout, x), (context.memory_layout, context.memory)):
        if layout is None or tokens is None:
            continue
        length = layout.length
        if layout.cu_seqlens is not None:
            length = lengths.typical_length(_count(tokens), layout.batch, length)
        by_pair = [t is not None and t.shape[2] > 1 for t in (layout.mask, layout.bias)]
        classes += size_class(length), bound_class(layout, x.device), *by_pair
    return tuple(classes)


def _count(tokens: Tensor) -> int:
    return tokens.numel() // tokens.shape[-1]
