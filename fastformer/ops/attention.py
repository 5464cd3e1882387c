"""The three attention functions. Each has its arguments checked, and reduced to one op."""

from typing import Literal, overload

from torch import Tensor

from fastformer.ops.attention_checks import check_dense, check_packed
from fastformer.ops.checking import checked
from fastformer.ops.drop_in import check_drop_in
from fastformer.ops.errors import BadType

Window = tuple[int | None, int | None]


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
    return checked(check_drop_in, tensors, (dropout_p, is_causal, scale, enable_gqa))(*tensors)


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
    left, right = (None, None) if window is None else _sides(window)
    options = return_weights, causal, left, right, softcap, dropout_p, scale
    return checked(check_dense, tensors, options)(*tensors)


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
    to `cu_seqlens_q`. Rows outside every sequence give zeros. `max_seqlen_*` are hints that help
    a GPU choose its tiles; the result is right whatever they are.
    """
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
        max_seqlen_k = max_seqlen_q if max_seqlen_k is None else max_seqlen_k
    tensors = query, key, value, relative_bias, alibi_slopes, cu_seqlens_q, cu_seqlens_k
    lengths = max_seqlen_q, max_seqlen_k, cu_seqlens_k is cu_seqlens_q
    options = *lengths, causal, *_sides(window), softcap, dropout_p, scale
    return checked(check_packed, tensors, options)(*tensors)


def _sides(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise BadType(f"window must be a pair (left, right), not {window!r}")
    return window
