"""Checks a call in the terms of torch's `scaled_dot_product_attention`, and arranges its axes."""

from __future__ import annotations  # torch 2.8 cannot trace those of inner functions

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import Kind
from fastformer.backends.reference.attention import OP, UNBOUNDED, Inputs, Options
from fastformer.ops import arguments, subclasses
from fastformer.ops.attention_checks import (
    check_bias,
    check_broadcasts,
    check_groups,
    check_inputs,
    check_sizes,
    prepare,
    settle_scale,
    with_rank,
)
from fastformer.ops.errors import BadValue, MissingAxis

_DROP_IN = "scaled_dot_product_attention"


def check_drop_in(
    eager: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Callable[..., Tensor]:
    top_left, is_symbolic = True, subclasses.is_causal_bias(type(attn_mask))
    given = (query, key, value) if is_symbolic else (query, key, value, attn_mask)
    is_nested = any(isinstance(t, Tensor) and t.is_nested for t in given)
    if (
        reason := "no kernel takes nested tensors"
        if is_nested
        else subclasses.why_no_kernel(*given)
    ):
        return _leave_to_torch(reason, given, dropout_p, is_causal, scale, enable_gqa)
    symbol, attn_mask = attn_mask, None if is_symbolic else attn_mask

    dtype = check_inputs(query, key, value, {"attn_mask": attn_mask})
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < (3 if enable_gqa else 2):
            layout = "[..., heads, length, size]" if enable_gqa else "[..., length, size]"
            error = MissingAxis if enable_gqa else BadValue
            raise error(f"{name} must be {layout}, not {list(tensor.shape)}")
    check_sizes(query, key, value, length_axis=-2)
    if is_symbolic:
        top_left = _is_top_left(symbol, is_causal, query.shape[-2], key.shape[-2])
    rank = max(query.dim(), key.dim(), value.dim())
    is_usual = rank == 4 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    heads = query, key, value
    if not is_usual:
        heads = _broadcast_batches(query, key, value, max(rank, 4), enable_gqa)
    leading = heads[0].shape[:-2]
    if attn_mask is not None:
        check_broadcasts("attn_mask", attn_mask, (*heads[0].shape[:-1], key.shape[-2])[-rank:])
        if attn_mask.dtype != torch.bool:
            check_bias("attn_mask", attn_mask, dtype)
    options = Options(
        window_right=0 if arguments.flag("is_causal", is_causal) or is_symbolic else UNBOUNDED,
        top_left=top_left,
        scale=settle_scale(scale, query.shape[-1]),
        dropout_p=arguments.probability("dropout_p", dropout_p),
    )

    def arrange(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Inputs:
        if not is_usual:
            query, key, value = _broadcast_batches(query, key, value, max(rank, 4), enable_gqa)
            query, key, value = (t.flatten(0, -4) for t in (query, key, value))
        if mask is None or is_symbolic:
            return Inputs(query, key, value)
        mask = _merge_batches(with_rank(mask, max(rank, 4)), leading[:-1])
        if mask.dtype == torch.bool:
            return Inputs(query, key, value, mask)
        return Inputs(query, key, value, None, mask)

    attend = prepare(eager, _DROP_IN, dtype, arrange, (query, key, value, attn_mask), options)
    if rank == 4:
        return attend
    shape = (*leading, query.shape[-2], value.shape[-1])[-rank:]
    return lambda *tensors: attend(*tensors).reshape(shape)


def _leave_to_torch(
    reason: str,
    given: tuple[Any, ...],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Callable[..., Tensor]:
    first = next(t for t in given if isinstance(t, Tensor))
    choice.select(Kind(OP, first.device, first.dtype), reason)  # a named back end raises

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        choice.trace_fallback(_DROP_IN, choice.Choice("sdpa", reason))
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    return run


def _is_top_left(causal_bias: Any, is_causal: bool, queries: int, keys: int) -> bool:
    """As in torch, only a lower-right bias that is not square has to have the scores' shape."""
    if is_causal:
        raise BadValue("attn_mask is a CausalBias, so is_causal must be False")
    rows, columns = causal_bias.seq_len_q, causal_bias.seq_len_kv
    if rows == columns or causal_bias.variant.name == "UPPER_LEFT":
        return True
    if columns != keys or rows != queries:
        raise BadValue(f"attn_mask is for [{rows}, {columns}] scores, not [{queries}, {keys}]")
    return False


def _broadcast_batches(
    query: Tensor, key: Tensor, value: Tensor, rank: int, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Equal leading sizes, except that key and value keep as few heads as they can share."""
    shapes = query.shape, key.shape, value.shape
    query, key, value = with_rank(query, rank), with_rank(key, rank), with_rank(value, rank)
    if query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return query, key, value

    if enable_gqa:
        check_groups("key", key.shape[-3], query.shape[-3])
        check_groups("value", value.shape[-3], query.shape[-3])
        if key.shape[-3] != value.shape[-3]:
            shared = math.lcm(key.shape[-3], value.shape[-3])
            key, value = (t.repeat_interleave(shared // t.shape[-3], -3) for t in (key, value))
    leading = []
    for axis in range(rank - (3 if enable_gqa else 2)):
        sizes = [t.shape[axis] for t in (query, key, value) if t.shape[axis] != 1] or [1]
        if any(size != sizes[0] for size in sizes):
            raise BadValue(
                f"query {list(shapes[0])}, key {list(shapes[1])} and value {list(shapes[2])} do "
                "not broadcast in their leading sizes; grouped heads need enable_gqa=True"
            )
        leading.append(sizes[0])
    batch = leading[: rank - 3]
    heads = query.shape[-3] if enable_gqa else leading[-1]
    key_heads = key.shape[-3] if value.shape[-3] == 1 else value.shape[-3]
    return (
        query.expand(*batch, heads, -1, -1),
        key.expand(*batch, key_heads, -1, -1),
        value.expand(*batch, key_heads, -1, -1),
    )


def _merge_batches(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Down to four axes, expanding the batch axes only if the mask varies along one."""
    if mask.dim() == 4:
        return mask
    if any(size != 1 for size in mask.shape[:-3]):
        mask = mask.expand(*batch, -1, -1, -1)
    return mask.flatten(0, -4)
