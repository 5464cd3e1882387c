"""A short way to the CPU kernel for a one-query step of generation.

Over a few hundred keys the kernel takes less time than the general checks, the choice and the
operator together. The extension accepts only calls that are plainly valid; the rest go the long
way, which also words every error.
"""

from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice
from fastformer.ops.operator import watcher


def try_decoding_step(
    caller: str, query: Any, key: Any, value: Any, mask: Any, scale: Any, grouped: bool
) -> Tensor | None:
    """For calls with no other option; `grouped` allows fewer key heads than query heads."""
    if watcher() or type(query) is not Tensor or not query.is_cpu:
        return None
    if choice.named_backend() not in ("auto", "cpu") or torch.is_autocast_enabled("cpu"):
        return None
    backend: Any = choice.kernels("cpu")
    out = backend.try_decoding_step(query, key, value, mask, scale, grouped)
    if out is not None:
        choice.trace_kernel(caller, "cpu")
    return out
