"""The three attention functions. Each checks its arguments, and reduces them to one op."""

import math
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import Kind
from fastformer.backends.reference.attention import OP, UNBOUNDED, Inputs, Options
from fastformer.ops import arguments, subclasses
from fastformer.ops.attention_operator import prepare
from fastformer.ops.checking import checked
from fastformer.ops.errors import BadType, BadValue, MissingAxis

Window = tuple[int | None, int | None]

_DROP_IN = "scaled_dot_product_attention"
_WIDEST_WINDOW = 2**30  # kernels add a position to a window's side in 32 bits


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for torch's function of this name.

    It has the same ranks, broadcasting and mask conventions, and aligns `is_causal` top-left.
    Nested tensors, and subclasses other than torch's causal biases, go to torch's function.
    """
    tensors = query, key, value, attn_mask
    return checked(_check_drop_in, tensors, (dropout_p, is_causal, scale, enable_gqa))(*tensors)


def _check_drop_in(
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

    dtype = _check_inputs(query, key, value, {"attn_mask": attn_mask})
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < (3 if enable_gqa else 2):
            layout = "[..., heads, length, size]" if enable_gqa else "[..., length, size]"
            error = MissingAxis if enable_gqa else BadValue
            raise error(f"{name} must be {layout}, not {list(tensor.shape)}")
    _check_sizes(query, key, value, length_axis=-2)
    if is_symbolic:
        top_left = _is_top_left(symbol, is_causal, query.shape[-2], key.shape[-2])
    rank = max(query.dim(), key.dim(), value.dim())
    is_usual = rank == 4 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    heads = query, key, value
    if not is_usual:
        heads = _broadcast_batches(query, key, value, max(rank, 4), enable_gqa)
    leading = heads[0].shape[:-2]
    if attn_mask is not None:
        _check_broadcasts("attn_mask", attn_mask, (*heads[0].shape[:-1], key.shape[-2])[-rank:])
        if attn_mask.dtype != torch.bool:
            _check_bias("attn_mask", attn_mask, dtype)
    options = Options(
        window_right=0 if arguments.flag("is_causal", is_causal) or is_symbolic else UNBOUNDED,
        top_left=top_left,
        scale=_scale(scale, query.shape[-1]),
        dropout_p=arguments.probability("dropout_p", dropout_p),
    )

    def arrange(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Inputs:
        if not is_usual:
            query, key, value = _broadcast_batches(query, key, value, max(rank, 4), enable_gqa)
            query, key, value = (t.flatten(0, -4) for t in (query, key, value))
        if mask is None or is_symbolic:
            return Inputs(query, key, value)
        mask = _merge_batches(_with_rank(mask, max(rank, 4)), leading[:-1])
        if mask.dtype == torch.bool:
            return Inputs(query, key, value, mask)
        return Inputs(query, key, value, None, mask)

    attend = _prepare(eager, _DROP_IN, dtype, arrange, (query, key, value, attn_mask), options)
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


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = ...,
    bias: Tensor | None = ...,
    causal: bool = ...,
    window: Window | None = ...,
    alibi_slopes: Tensor | None = ...,
    softcap: float | None = ...,
    dropout_p: float = ...,
    scale: float | None = ...,
    return_weights: Literal[False] = ...,
    relative_bias: Tensor | None = ...,
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = ...,
    bias: Tensor | None = ...,
    causal: bool = ...,
    window: Window | None = ...,
    alibi_slopes: Tensor | None = ...,
    softcap: float | None = ...,
    dropout_p: float = ...,
    scale: float | None = ...,
    return_weights: Literal[True],
    relative_bias: Tensor | None = ...,
) -> tuple[Tensor, Tensor]: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    return_weights: bool = False,
    relative_bias: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over [B, H, L, D] tensors with any strides; fewer key heads means grouped queries.

    Query i stands at position p = i + Lk − Lq. A row with no allowed key gives zeros.

    Args:
        mask: boolean, True to attend; broadcasts to [B, H, Lq, Lk].
        bias: added to the scores, in the query's dtype or fp32; broadcasts likewise.
        causal: allow keys j ≤ p.
        window: (left, right) allows p − left ≤ j ≤ p + right; None leaves a side unbounded.
        alibi_slopes: fp32 [H]; adds −slope·|p − j|.
        softcap: turns a scaled score s into softcap·tanh(s / softcap), before any bias.
        scale: 1/√D by default.
        return_weights: also return the probabilities [B, H, Lq, Lk], after dropout.
        relative_bias: [H, 2R + 1], in the query's dtype or fp32; adds its element
            [h, R + clamp(j − p, −R, R)].
    """
    tensors = query, key, value, mask, bias, alibi_slopes, relative_bias
    options = return_weights, causal, *_sides(window), softcap, dropout_p, scale
    return checked(_check_dense, tensors, options)(*tensors)


def _check_dense(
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
    dtype = _check_inputs(query, key, value, optional)
    _check_heads(query, key, value, ("batch", "heads", "length", "size"))
    if key.shape[0] != query.shape[0]:
        raise BadValue(f"key has batch size {key.shape[0]}, but query has {query.shape[0]}")

    scores = (*query.shape[:-1], key.shape[2])
    if mask is not None:
        if mask.dtype != torch.bool:
            raise BadType(f"mask must be boolean, not {mask.dtype}; pass additive masks as bias")
        _check_broadcasts("mask", mask, scores)
    if bias is not None:
        _check_broadcasts("bias", bias, scores)
        _check_bias("bias", bias, dtype)
    example = query, key, value, mask, bias, alibi_slopes, relative_bias
    _check_slopes(alibi_slopes, query)
    _check_table(relative_bias, query, dtype)
    settled = settle_options(query.shape[-1], *options)
    return _prepare(eager, "attention", dtype, _dense, example, settled, bool(return_weights))


def _dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, slopes: Any, table: Any
) -> Inputs:
    mask = mask if mask is None else _with_rank(mask, 4)
    bias = bias if bias is None else _with_rank(bias, 4)
    slopes = slopes if slopes is None else slopes.contiguous()
    table = table if table is None else _widened(table)
    return Inputs(query, key, value, mask, bias, slopes, None, None, None, 0, 0, table)


def _widened(table: Tensor) -> Tensor:
    return arguments.as_dtype(table, torch.promote_types(table.dtype, torch.float32)).contiguous()


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    relative_bias: Tensor | None = None,
) -> Tensor:
    """Attention within each sequence of [tokens, H, D] tensors, with the options of `attention`.

    Sequence i is rows cu_seqlens[i]:cu_seqlens[i + 1] (int32 or int64), and `cu_seqlens_k` defaults
    to `cu_seqlens_q`. Rows outside every sequence give zeros. `max_seqlen_*` are upper bounds that
    help to size a GPU's grid; the result does not depend on them.
    """
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
        max_seqlen_k = max_seqlen_q if max_seqlen_k is None else max_seqlen_k
    tensors = query, key, value, relative_bias, alibi_slopes, cu_seqlens_q, cu_seqlens_k
    options = max_seqlen_q, max_seqlen_k, causal, *_sides(window), softcap, dropout_p, scale
    return checked(_check_packed, tensors, options)(*tensors)


def _check_packed(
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
    *options: Any,
) -> Callable[..., Tensor]:
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    optional = {"alibi_slopes": alibi_slopes, "relative_bias": relative_bias}
    dtype = _check_inputs(query, key, value, optional)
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
    return _prepare(eager, "packed_attention", dtype, arrange, example, settled)


def _prepare(
    eager: bool,
    caller: str,
    dtype: torch.dtype,
    arrange: Callable[..., Inputs],
    example: tuple[Any, ...],
    options: Options,
    return_weights: bool = False,
) -> Callable[..., Any]:
    """`arrange` turns the public function's tensors into the op's, but for autocast."""
    inputs = arrange(*example)
    attend = prepare(eager, caller, dtype, inputs, options, return_weights)
    if arguments.autocast_dtype(inputs.query.device) is None:
        return lambda *tensors: attend(arrange(*tensors))

    def cast_and_attend(*tensors: Any) -> Any:
        inputs = arrange(*[arguments.as_dtype(t, dtype) for t in tensors[:3]], *tensors[3:])
        if inputs.bias is not None and inputs.bias.dtype != dtype:
            inputs = inputs._replace(bias=inputs.bias.float())
        if inputs.relative_bias is not None and dtype != torch.float64:
            inputs = inputs._replace(relative_bias=inputs.relative_bias.float())
        return attend(inputs)

    return cast_and_attend


def _check_inputs(
    query: Tensor, key: Tensor, value: Tensor, optional: dict[str, Any]
) -> torch.dtype:
    arguments.check_tensors({"query": query, "key": key, "value": value}, optional)
    return arguments.product_dtype("query", query, key=key, value=value)


def _check_sizes(query: Tensor, key: Tensor, value: Tensor, length_axis: int) -> None:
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
    _check_sizes(query, key, value, length_axis=2 if len(axes) == 4 else 0)
    if value.shape[:2] != key.shape[:2]:
        raise BadValue(
            f"value has shape {list(value.shape)} and key {list(key.shape)}; "
            "only their last sizes may differ"
        )
    _check_groups("key", key.shape[1], query.shape[1])


def _check_groups(name: str, heads: int, query_heads: int) -> None:
    if heads != query_heads and (heads == 0 or query_heads % heads):
        raise BadValue(f"{name} has {heads} heads, which do not divide query's {query_heads}")


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _broadcast_batches(
    query: Tensor, key: Tensor, value: Tensor, rank: int, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Equal leading sizes, except that key and value keep as few heads as they can share."""
    shapes = query.shape, key.shape, value.shape
    query, key, value = _with_rank(query, rank), _with_rank(key, rank), _with_rank(value, rank)
    if query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return query, key, value

    if enable_gqa:
        _check_groups("key", key.shape[-3], query.shape[-3])
        _check_groups("value", value.shape[-3], query.shape[-3])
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


def _check_broadcasts(name: str, tensor: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(scores), strict=False)
    if tensor.dim() > len(scores) or any(size != 1 and size != full for size, full in sizes):
        raise BadValue(
            f"{name} of shape {list(tensor.shape)} does not broadcast to the scores, {list(scores)}"
        )


def _check_bias(name: str, bias: Tensor, dtype: torch.dtype) -> None:
    is_cast = bias.is_floating_point() and arguments.autocast_dtype(bias.device) is not None
    if not is_cast and bias.dtype not in (dtype, torch.float32):
        raise BadType(f"{name} has dtype {bias.dtype}; to be added it must be {dtype} or fp32")


def _scale(scale: float | None, head_size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(1, head_size))
    return arguments.finite_number("scale", scale)


def _window_side(name: str, side: int | None) -> int:
    if side is None:
        return UNBOUNDED
    side = arguments.count(name, side)
    return side if side < _WIDEST_WINDOW else UNBOUNDED


def _sides(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise BadType(f"window must be a pair (left, right), not {window!r}")
    return window


def _check_slopes(slopes: Tensor | None, query: Tensor) -> None:
    if slopes is not None:
        if slopes.dtype not in (torch.float32, torch.promote_types(query.dtype, torch.float32)):
            raise BadType(f"alibi_slopes must be fp32, not {slopes.dtype}")
        arguments.check_shape("alibi_slopes", slopes, query.shape[1:2], "one per query head")


def _check_table(table: Tensor | None, query: Tensor, dtype: torch.dtype) -> None:
    if table is None:
        return
    _check_bias("relative_bias", table, dtype)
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
        scale=_scale(scale, head_size),
        softcap=arguments.soft_cap(softcap),
        dropout_p=arguments.probability("dropout_p", dropout_p),
    )
