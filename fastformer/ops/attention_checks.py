"""Checks the arguments of `attention` and `packed_attention`, and turns them into the op's."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.reference.attention import UNBOUNDED, Inputs, Options
from fastformer.backends.tuples import replaced
from fastformer.ops import arguments
from fastformer.ops.attention_routes import route
from fastformer.ops.errors import BadType, BadValue

_WIDEST_WINDOW = 2**30  # kernels add a position to a window's side in 32 bits


def check_dense(
    eager: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    relative_bias: Tensor | None,
    return_weights: bool,
    *options: Any,
) -> Callable[..., Any]:
    optional = {"mask": mask, "bias": bias}
    optional |= {"alibi_slopes": alibi_slopes, "relative_bias": relative_bias}
    dtype = check_inputs(query, key, value, optional)
    _check_heads(query, key, value, ("batch", "heads", "length", "size"))
    if key.shape[0] != query.shape[0]:
        raise BadValue(f"key has batch size {key.shape[0]}, but query has {query.shape[0]}")

    scores = (*query.shape[:-1], key.shape[2])
    if mask is not None:
        if mask.dtype != torch.bool:
            raise BadType(f"mask must be boolean, not {mask.dtype}; pass additive masks as bias")
        check_broadcasts("mask", mask, scores)
    if bias is not None:
        check_broadcasts("bias", bias, scores)
        check_bias("bias", bias, dtype)
    example = query, key, value, mask, bias, alibi_slopes, relative_bias
    _check_slopes(alibi_slopes, query)
    _check_table(relative_bias, query, dtype)
    settled = settle_options(query.shape[-1], *options)
    return prepare(eager, "attention", dtype, _dense, example, settled, bool(return_weights))


def _dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, slopes: Any, table: Any
) -> Inputs:
    mask = mask if mask is None else with_rank(mask, 4)
    bias = bias if bias is None else with_rank(bias, 4)
    slopes = slopes if slopes is None else slopes.contiguous()
    table = table if table is None else _widened(table)
    return Inputs(query, key, value, mask, bias, slopes, None, None, None, 0, 0, table)


def _widened(table: Tensor) -> Tensor:
    return arguments.as_dtype(table, torch.promote_types(table.dtype, torch.float32)).contiguous()


def check_packed(
    eager: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    relative_bias: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    shares_offsets: bool,
    *options: Any,
) -> Callable[..., Tensor]:
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    optional = {"alibi_slopes": alibi_slopes, "relative_bias": relative_bias}
    dtype = check_inputs(query, key, value, optional)
    arguments.check_tensors({"query": query} | offsets, {})
    _check_heads(query, key, value, ("tokens", "heads", "size"))
    for name, tensor in offsets.items():
        if tensor.dtype not in (torch.int32, torch.int64):
            raise BadType(f"{name} must be int32 or int64, not {tensor.dtype}")
        if tensor.dim() != 1 or tensor.shape[0] == 0:
            raise BadValue(f"{name} must have shape [sequences + 1], not {list(tensor.shape)}")
    arguments.check_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, "as cu_seqlens_q")
    longest_q = 0 if max_seqlen_q is None else arguments.count("max_seqlen_q", max_seqlen_q)
    longest_k = 0 if max_seqlen_k is None else arguments.count("max_seqlen_k", max_seqlen_k)

    def arrange(query: Tensor, key: Tensor, value: Tensor, table: Any, *vectors: Any) -> Inputs:
        slopes, queries, keys = arguments.contiguous(*vectors)
        if queries.dtype != keys.dtype:
            queries, keys = queries.long(), keys.long()
        table = table if table is None else _widened(table)
        return Inputs(
            query, key, value, None, None, slopes, queries, keys, None, longest_q, longest_k, table
        )

    example = query, key, value, relative_bias, alibi_slopes, cu_seqlens_q, cu_seqlens_k
    _check_slopes(alibi_slopes, query)
    _check_table(relative_bias, query, dtype)
    settled = settle_options(query.shape[-1], *options)
    return prepare(
        eager, "packed_attention", dtype, arrange, example, settled, False, shares_offsets
    )


def prepare(
    eager: bool,
    caller: str,
    dtype: torch.dtype,
    arrange: Callable[..., Inputs],
    example: tuple[Any, ...],
    options: Options,
    return_weights: bool = False,
    shares_offsets: bool = False,
) -> Callable[..., Any]:
    """`arrange` turns the public function's tensors into the op's, but for autocast."""
    inputs = arrange(*example)
    attend = route(eager, caller, dtype, inputs, options, return_weights, shares_offsets)
    if arguments.autocast_dtype(inputs.query.device) is None:
        is_bare = eager and all(t is None for t in example[3:])
        if is_bare and all(map(operator.is_, example[:3], inputs)):
            return attend  # there is nothing to arrange
        return lambda *tensors: attend(*arrange(*tensors))

    def cast_and_attend(*tensors: Any) -> Any:
        inputs = arrange(*[arguments.as_dtype(t, dtype) for t in tensors[:3]], *tensors[3:])
        if inputs.bias is not None and inputs.bias.dtype != dtype:
            inputs = replaced(inputs, bias=inputs.bias.float())
        if inputs.relative_bias is not None and dtype != torch.float64:
            inputs = replaced(inputs, relative_bias=inputs.relative_bias.float())
        return attend(*inputs)

    return cast_and_attend


def check_inputs(
    query: Tensor, key: Tensor, value: Tensor, optional: dict[str, Any]
) -> torch.dtype:
    arguments.check_tensors({"query": query, "key": key, "value": value}, optional)
    return arguments.product_dtype("query", query, key=key, value=value)


def check_sizes(query: Tensor, key: Tensor, value: Tensor, length_axis: int) -> None:
    if key.shape[-1] != query.shape[-1]:
        raise BadValue(f"key has head size {key.shape[-1]}, but query has {query.shape[-1]}")
    if value.shape[length_axis] != key.shape[length_axis]:
        raise BadValue(
            f"value has length {value.shape[length_axis]}, but key has {key.shape[length_axis]}"
        )


def _check_heads(query: Tensor, key: Tensor, value: Tensor, axes: tuple[str, ...]) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != len(axes):
            raise BadValue(f"{name} must be [{', '.join(axes)}], not {list(tensor.shape)}")
    check_sizes(query, key, value, length_axis=2 if len(axes) == 4 else 0)
    if value.shape[:2] != key.shape[:2]:
        raise BadValue(
            f"value has shape {list(value.shape)} and key {list(key.shape)}; "
            "only their last sizes may differ"
        )
    check_groups("key", key.shape[1], query.shape[1])


def check_groups(name: str, heads: int, query_heads: int) -> None:
    if heads != query_heads and (heads == 0 or query_heads % heads):
        raise BadValue(f"{name} has {heads} heads, which do not divide query's {query_heads}")


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def check_broadcasts(name: str, tensor: Tensor, scores: tuple[int, ...]) -> None:
    # Of equal lengths, for torch 2.8's compiler
    sizes = zip(tensor.shape[::-1], scores[::-1][: tensor.dim()], strict=False)
    if tensor.dim() > len(scores) or any(size != 1 and size != full for size, full in sizes):
        raise BadValue(
            f"{name} of shape {list(tensor.shape)} does not broadcast to the scores, {list(scores)}"
        )


def check_bias(name: str, bias: Tensor, dtype: torch.dtype) -> None:
    is_cast = bias.is_floating_point() and arguments.autocast_dtype(bias.device) is not None
    if not is_cast and bias.dtype not in (dtype, torch.float32):
        raise BadType(f"{name} has dtype {bias.dtype}; to be added it must be {dtype} or fp32")


def settle_scale(scale: float | None, head_size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(1, head_size))
    return arguments.finite_number("scale", scale)


def _window_side(name: str, side: int | None) -> int:
    if side is None:
        return UNBOUNDED
    side = arguments.count(name, side)
    return side if side < _WIDEST_WINDOW else UNBOUNDED


def _check_slopes(slopes: Tensor | None, query: Tensor) -> None:
    if slopes is not None:
        if slopes.dtype not in (torch.float32, torch.promote_types(query.dtype, torch.float32)):
            raise BadType(f"alibi_slopes must be fp32, not {slopes.dtype}")
        arguments.check_shape("alibi_slopes", slopes, query.shape[1:2], "one per query head")


def _check_table(table: Tensor | None, query: Tensor, dtype: torch.dtype) -> None:
    if table is None:
        return
    check_bias("relative_bias", table, dtype)
    if table.dim() != 2 or table.shape[0] != query.shape[1] or table.shape[1] % 2 == 0:
        raise BadValue(
            f"relative_bias must have shape [{query.shape[1]}, 2R + 1] (for each query head, the "
            f"distances −R to R), not {list(table.shape)}"
        )


def settle_options(
    head_size: int,
    causal: bool,
    left: int | None,
    right: int | None,
    softcap: float | None,
    dropout_p: float,
    scale: float | None,
) -> Options:
    """Checks what `attention` and `packed_attention` have in common."""
    left = _window_side("window's left side (None for unbounded)", left)
    right = _window_side("window's right side (None for unbounded)", right)
    return Options(
        window_left=left,
        window_right=0 if arguments.flag("causal", causal) else right,
        scale=settle_scale(scale, head_size),
        softcap=arguments.soft_cap(softcap),
        dropout_p=arguments.probability("dropout_p", dropout_p),
    )
