"""flash-attn 2's attention functions. Tensors are [B, L, H, D], or [tokens, H, D] for varlen.

As there, causality, windows and ALiBi align bottom-right, fewer key heads means grouped queries, a
window's side of −1 is unbounded, a softcap of 0 is off, and a row with no allowed key gives zeros.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastformer as ff
from fastformer.flash_attn.calls import (
    PACKED,
    PADDED,
    Window,
    attend,
    check_axes,
    checked_slopes,
    refuse,
    translated,
)
from fastformer.flash_attn.kv_cache import flash_attn_with_kvcache as flash_attn_with_kvcache


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    refuse(return_attn_probs=return_attn_probs)
    check_axes(PADDED, q=q, k=k, v=v)
    _check_deterministic(deterministic, q, k, v)
    options = translated(dropout_p, softmax_scale, causal, window_size, softcap)
    return attend(q, k, v, checked_slopes(alibi_slopes, len(q), q.shape[2]), options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`kv` is [B, L, 2, H, D]."""
    k, v = _unstack("kv", kv, PADDED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`qkv` is [B, L, 3, H, D]."""
    q, k, v = _unstack("qkv", qkv, PADDED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """Sequence i is rows cu_seqlens[i]:cu_seqlens[i + 1]."""
    refuse(return_attn_probs=return_attn_probs, block_table=block_table is not None)
    check_axes(PACKED, q=q, k=k, v=v)
    check_axes(("sequences + 1",), cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    _check_deterministic(deterministic, q, k, v)
    options = translated(dropout_p, softmax_scale, causal, window_size, softcap)
    slopes = checked_slopes(alibi_slopes, len(cu_seqlens_q) - 1, q.shape[1])
    if slopes is not None and slopes.dim() == 2:
        return _attend_in_turn(q, k, v, cu_seqlens_q, cu_seqlens_k, slopes, options)
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k, "alibi_slopes": slopes}
    return ff.packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options).contiguous()


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`kv` is [tokens, 2, H, D]."""
    k, v = _unstack("kv", kv, PACKED)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    given = *sequences, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *given)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`qkv` is [tokens, 3, H, D]."""
    q, k, v = _unstack("qkv", qkv, PACKED)
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    given = *sequences, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *given)


def _attend_in_turn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    slopes: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Packed sequences that have slopes of their own take a call each."""
    if len(cu_seqlens_k) != len(cu_seqlens_q):
        raise ValueError(f"cu_seqlens_k must have {len(cu_seqlens_q)} entries, as cu_seqlens_q")
    before, *queries, after = _split("cu_seqlens_q", q, cu_seqlens_q)
    keys, values = (_split("cu_seqlens_k", tensor, cu_seqlens_k)[1:-1] for tensor in (k, v))
    outputs = [
        attend(query[None], key[None], value[None], its_slopes, options).squeeze(0)
        for query, key, value, its_slopes in zip(queries, keys, values, slopes, strict=True)
    ]
    return F.pad(torch.cat(outputs), (0, 0, 0, 0, len(before), len(after)))


def _split(name: str, tokens: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    """The rows before the first sequence, each sequence, and the rows after the last."""
    sizes = [end - start for start, end in pairwise((0, *offsets.tolist(), len(tokens)))]
    if min(sizes) < 0:
        raise ValueError(f"{name} must not fall, and must lie in 0..{len(tokens)}")
    return tokens.split(sizes)


def _unstack(name: str, stacked: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    axes = (*axes[:-2], str(len(name)), *axes[-2:])
    check_axes(axes, **{name: stacked})
    if stacked.shape[-3] != len(name):
        raise ValueError(f"{name} must be [{', '.join(axes)}], not {list(stacked.shape)}")
    return stacked.unbind(-3)


def _check_deterministic(deterministic: bool, *inputs: Tensor) -> None:
    """Only a GPU's backward pass can vary, and it follows torch's switch, which is process-wide."""
    if not deterministic or torch.are_deterministic_algorithms_enabled():
        return
    if torch.is_grad_enabled() and any(t.is_cuda and t.requires_grad for t in inputs):
        raise NotImplementedError(
            "deterministic=True needs torch.use_deterministic_algorithms(True) on a GPU"
        )
