"""What flash-attn's documentation says that its functions compute."""

from itertools import pairwise

import torch


def attention(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """[..., L, H, D] inputs, and slopes of [H] or [..., H]."""
    k, v = (t.repeat_interleave(q.shape[-2] // t.shape[-2], -2) for t in (k, v))
    scores = torch.einsum("...ihd,...jhd->...hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    seqlen_q, seqlen_k = scores.shape[-2:]
    behind = torch.arange(seqlen_q)[:, None] + seqlen_k - seqlen_q - torch.arange(seqlen_k)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * behind.abs()).to(scores.dtype)
    left, right = (torch.inf if side == -1 else side for side in window_size)
    allowed = (behind <= left) & (-behind <= (0 if causal else right))
    weights = scores.masked_fill(~allowed, -1e4).softmax(-1) * allowed
    return torch.einsum("...hij,...jhd->...ihd", weights, v)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, _q, _k, alibi_slopes=None, **options):
    out = torch.zeros_like(q)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for index, ((a, b), (c, d)) in enumerate(spans):
        own = alibi_slopes is not None and alibi_slopes.dim() == 2
        slopes = alibi_slopes[index] if own else alibi_slopes
        out[a:b] = attention(q[a:b], k[c:d], v[c:d], alibi_slopes=slopes, **options)
    return out
