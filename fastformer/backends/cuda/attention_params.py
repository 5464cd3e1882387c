"""The structs of csrc/cuda/attention/params.cuh, which explains their fields."""

import math
from ctypes import Structure, c_bool, c_float, c_int, c_int64, c_uint, c_void_p

import torch
from torch import Tensor

from fastformer.backends.dropout import drop_threshold, keep_scale
from fastformer.backends.lengths import MAX_ROWS
from fastformer.backends.reference.attention import UNBOUNDED, Request

VECTOR_BYTES = 16
_STRIDE_UNIT = 8
MAX_STRIDE_BYTES = _STRIDE_UNIT * 2**32


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_uint, "batch_stride head_stride row_stride"))


class Pairs(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "batch_stride head_stride query_stride key_stride"),
    )


class Side(Structure):
    _fields_ = (("offsets", c_void_p), ("rows", c_int))


class Problem(Structure):
    _fields_ = (
        *_fields(Rows, "query key value"),
        *_fields(Pairs, "key_mask pair_mask bias"),
        *_fields(Side, "queries keys"),
        *_fields(c_void_p, "alibi_slopes relative_bias seed"),
        *_fields(c_int, "sequences radius group key_width value_width window_left window_right"),
        ("drop_threshold", c_uint),
        *_fields(c_float, "keep_scale scale softcap log2_unit"),
        *_fields(c_bool, "has_terms top_left wide_offsets float_bias"),
    )


class Grid(Structure):
    _fields_ = tuple(_fields(c_int, "tiles heads first_head first_batch"))


class ForwardParams(Structure):
    _fields_ = (
        ("problem", Problem),
        ("grid", Grid),
        *_fields(Rows, "out remainder stats"),
    )


class RowTermsParams(Structure):
    _fields_ = (
        *_fields(Rows, "out remainder grad_out grad_query"),
        *_fields(c_void_p, "stats row_terms"),
        ("total_rows", c_int64),
        *_fields(c_int, "heads rows key_width value_width"),
        ("keep_scale", c_float),
    )


class RelativeGradient(Structure):
    _fields_ = (*_fields(c_void_p, "sums scratch"), ("copy_stride", c_int64), ("slots", c_uint))


class BackwardParams(Structure):
    _fields_ = (
        ("problem", Problem),
        ("grid", Grid),
        *_fields(Rows, "grad_out row_terms grad_query grad_key grad_value"),
        ("grad_bias", Pairs),
        *_fields(c_int, "bias_row_mask splits"),
        ("split_stride", c_int64),
        ("grad_relative_bias", RelativeGradient),
    )


def byte_strides(tensor: Tensor) -> list[int]:
    """0 along an axis of size 1, where torch's stride means nothing."""
    element = tensor.itemsize
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride * element if size > 1 else 0 for size, stride in axes]


def locate(*tensors: Tensor | None) -> tuple[list[Rows], bool]:
    """The `Rows` of each [B, H, L, D] or packed [T, H, D], and whether all are plainly aligned."""
    found, bits, steps = [], 0, 0
    for tensor in tensors:
        if tensor is None:
            found.append(Rows())
            continue
        strides, size, address = tensor.stride(), tensor.itemsize, tensor.data_ptr()
        if len(strides) == 4:
            batch, head, row, step = strides
        else:
            batch, (row, head, step) = 0, strides
        batch, head, row = batch * size, head * size, row * size
        bits |= batch | head | row | address % VECTOR_BYTES
        steps |= step ^ 1
        found.append(
            Rows(address, batch // _STRIDE_UNIT, head // _STRIDE_UNIT, row // _STRIDE_UNIT)
        )
    return found, not (steps or bits % VECTOR_BYTES) and bits < MAX_STRIDE_BYTES


def pairs(tensor: Tensor) -> Pairs:
    return Pairs(tensor.data_ptr(), *byte_strides(tensor))


def whole_vectors(width: int, dtype: torch.dtype) -> int:
    return width + -width % (VECTOR_BYTES // dtype.itemsize)


def constants(request: Request) -> Problem:
    """All of a problem but its tensors and lengths."""
    o = request.options
    # Unscaled scores have their maximum in the right place only under a positive scale.
    has_terms = bool(
        {"bias", "alibi", "relative"} & set(request.given) or o.softcap or o.scale < 1e-30
    )
    return Problem(
        group=request.heads // max(1, request.key_heads),
        key_width=whole_vectors(request.key_size, request.dtype),
        value_width=whole_vectors(request.value_size, request.dtype),
        window_left=_window_side(o.window_left),
        window_right=_window_side(o.window_right),
        drop_threshold=drop_threshold(o.dropout_p),
        keep_scale=keep_scale(o.dropout_p),
        scale=o.scale,
        softcap=o.softcap,
        log2_unit=(1 if has_terms else o.scale) / math.log(2),
        has_terms=has_terms,
        top_left=o.top_left,
    )


def _window_side(side: int) -> int:
    return MAX_ROWS if side == UNBOUNDED else min(side, MAX_ROWS)
