"""Runs code on small real tensors, for what its dataflow does not tell: dtypes and slices."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def unseen() -> Iterator[None]:
    """The model may be in the middle of an export, or under some other mode."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        yield


def scattered(seed: int, *shape: int) -> Tensor:
    """Values in [-1, 1] with no pattern that matters. They draw on no generator."""
    places = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return (places + seed).square().sin().float().view(shape)
