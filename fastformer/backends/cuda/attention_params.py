"""The structs of csrc/cuda/attention/params.cuh, which explains their fields."""

import math
from ctypes import Structure, c_bool, c_float, c_int, c_int64, c_uint, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda.launch import pointer
from fastformer.backends.problems import (
    UNBOUNDED,
    AttentionProblem,
    drop_threshold,
    is_packed,
    keep_scale,
)

MAX_ROWS = 2**29  # positions and windows are added in 32 bits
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
        *_fields(c_void_p, "alibi_slopes seed"),
        *_fields(c_int, "sequences group key_width value_width window_left window_right"),
        ("drop_threshold", c_uint),
        *_fields(c_float, "keep_scale scale softcap log2_unit"),
        *_fields(c_bool, "has_terms top_left wide_offsets float_bias"),
    )

    @property
    def plain(self) -> bool:
        return not (self.has_terms or self.seed or self.pair_mask.data)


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
        *_fields(Rows, "out remainder grad_out"),
        *_fields(c_void_p, "stats row_terms"),
        ("total_rows", c_int64),
        *_fields(c_int, "heads rows width"),
        ("keep_scale", c_float),
    )


class BackwardParams(Structure):
    _fields_ = (
        ("problem", Problem),
        ("grid", Grid),
        *_fields(Rows, "grad_out row_terms grad_query grad_key grad_value"),
        ("grad_bias", Pairs),
        *_fields(c_int, "bias_row_mask splits"),
        ("split_stride", c_int64),
    )


def byte_strides(tensor: Tensor) -> list[int]:
    """0 along an axis of size 1, where torch's stride means nothing."""
    element = tensor.element_size()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride * element if size > 1 else 0 for size, stride in axes]


def rows(tensor: Tensor | None) -> Rows:
    """Of [B, H, L, D] or packed [T, H, D]."""
    if tensor is None:
        return Rows()
    strides = byte_strides(tensor)
    if max(strides) >= MAX_STRIDE_BYTES:
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has a stride of 32 GiB or more")
    batch, head, row = strides[:3] if len(strides) == 4 else (0, strides[1], strides[0])
    return Rows(tensor.data_ptr(), batch // _STRIDE_UNIT, head // _STRIDE_UNIT, row // _STRIDE_UNIT)


def pairs(tensor: Tensor | None) -> Pairs:
    return Pairs() if tensor is None else Pairs(tensor.data_ptr(), *byte_strides(tensor))


def describe(problem: AttentionProblem) -> Problem:
    """Rows must be aligned, and a per-key mask contiguous along the keys."""
    p = problem
    length_axis = 0 if is_packed(p) else 2
    queries, keys = p.query.shape[length_axis], p.key.shape[length_axis]
    if max(queries, keys) >= MAX_ROWS:
        raise ValueError(
            f"query has {queries} rows and key {keys}; the CUDA kernels take fewer than {MAX_ROWS}"
        )
    mask = pairs(p.mask)
    is_per_key = not mask.query_stride and (mask.key_stride == 1 or keys == 1)
    # Unscaled scores have their maximum in the right place only under a positive scale.
    has_terms = p.bias is not None or p.alibi_slopes is not None or p.softcap or p.scale < 1e-30
    return Problem(
        query=rows(p.query),
        key=rows(p.key),
        value=rows(p.value),
        key_mask=mask if is_per_key else Pairs(),
        pair_mask=Pairs() if is_per_key else mask,
        bias=pairs(p.bias),
        queries=Side(pointer(p.cu_seqlens_q), queries),
        keys=Side(pointer(p.cu_seqlens_k), keys),
        alibi_slopes=pointer(p.alibi_slopes),
        seed=pointer(p.seed),
        sequences=0 if p.cu_seqlens_q is None else p.cu_seqlens_q.shape[0] - 1,
        group=p.query.shape[1] // p.key.shape[1],
        key_width=p.key.shape[-1],
        value_width=p.value.shape[-1],
        window_left=_window_side(p.window_left),
        window_right=_window_side(p.window_right),
        drop_threshold=drop_threshold(p.dropout_p),
        keep_scale=keep_scale(p.dropout_p),
        scale=p.scale,
        softcap=p.softcap,
        log2_unit=(1 if has_terms else p.scale) / math.log(2),
        has_terms=bool(has_terms),
        top_left=p.top_left,
        wide_offsets=p.cu_seqlens_q is not None and p.cu_seqlens_q.dtype == torch.int64,
        float_bias=p.bias is not None and p.bias.dtype == torch.float32,
    )


def _window_side(side: int) -> int:
    return MAX_ROWS if side == UNBOUNDED else min(side, MAX_ROWS)
