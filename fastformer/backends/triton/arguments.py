"""Turns tensors and options into what the kernels take."""

import math

import torch
from torch import Tensor

from fastformer.backends.dropout import drop_threshold, keep_scale
from fastformer.triton_kernels.view import View

VECTOR_BYTES = 16


def row_alignment(width: int, dtype: torch.dtype, most: int = 8) -> int:
    """The widest access, in elements, that every row of a dense tensor of this width allows."""
    return math.gcd(width, VECTOR_BYTES // dtype.itemsize, most)


def is_aligned(tensor: Tensor, alignment: int) -> bool:
    *strides, last_stride = tensor.stride()
    return (
        (last_stride == 1 or tensor.shape[-1] <= 1)
        and math.gcd(alignment, *strides) == alignment
        and tensor.data_ptr() % (alignment * tensor.itemsize) == 0
    )


def row_views(width: int, most: int, *tensors: Tensor | None) -> list[View | None]:
    """Of contiguous matrices and vectors, read `most` elements at a time if that can be done.

    An input at an address that defeats vector loads is copied. Results never lie at one.
    """
    views: list[View | None] = []
    strides, most = (width,), math.gcd(width, most)
    for tensor in tensors:
        if tensor is None:
            views.append(None)
            continue
        size = tensor.itemsize
        alignment = min(most, VECTOR_BYTES // size)
        if tensor.data_ptr() % (alignment * size):
            tensor = tensor.clone()
        views.append(View(tensor, strides, alignment))
    return views


def threshold_and_scale(dropout_p: float) -> tuple[int, float]:
    """Sixteen bits cannot say "drop all", so the scale does."""
    threshold = drop_threshold(dropout_p)
    return min(threshold, 2**16 - 1), keep_scale(dropout_p) if threshold < 2**16 else 0.0


def count_tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
