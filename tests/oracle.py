"""The plain formulas, in the dtype of their inputs. In float64 they are the oracle.

They share no code with the package and call none of torch's fused attention. Where an op draws a
dropout mask, its formula takes that mask as `keep`.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu_squared": lambda x: torch.relu(x) ** 2,
}


def dropout(x, p, keep):
    if p == 0:
        return x
    return x * 0 if p == 1 else x * keep / (1 - p)


def attention(
    query,
    key,
    value,
    *,
    mask=None,
    bias=None,
    causal=False,
    window=None,
    alibi_slopes=None,
    softcap=None,
    dropout_p=0.0,
    scale=None,
    return_weights=False,
    relative_bias=None,
    keep=None,
):
    if query.dim() > 2 and key.dim() > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    if query.dim() > 2 and value.dim() > 2 and 1 < value.shape[-3] < query.shape[-3]:
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    queries, keys = query.shape[-2], key.shape[-2]
    j = torch.arange(keys, device=query.device)
    p = torch.arange(queries, device=query.device)[:, None] + keys - queries

    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    if relative_bias is not None:
        radius = relative_bias.shape[1] // 2
        scores = scores + relative_bias[:, (j - p).clamp(-radius, radius) + radius]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * (p - j).abs()

    left, right = window or (None, None)
    for blocked in (
        None if mask is None else ~mask,
        j > p if causal else None,
        None if left is None else p - j > left,
        None if right is None else j - p > right,
    ):
        if blocked is not None:
            scores = scores.masked_fill(blocked, -math.inf)
    no_key = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(no_key, 0).softmax(-1).masked_fill(no_key, 0).to(value.dtype)
    weights = dropout(weights, dropout_p, keep)
    return (weights @ value, weights) if return_weights else weights @ value


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, enable_gqa=False, **options
):
    mask = None
    if is_causal:
        mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        mask = attn_mask if mask is None else mask & attn_mask
    else:
        options["bias"] = attn_mask
    return attention(query, key, value, mask=mask, dropout_p=dropout_p, **options)


def packed_attention(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k=None,
    *,
    max_seqlen_q=None,
    max_seqlen_k=None,
    keep=None,
    **options,
):
    """`keep` is [H, Tq, Tk]."""
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    out = query.new_zeros(*query.shape[:2], value.shape[2])
    for q, k in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k = slice(*q), slice(*k)
        heads = [t.transpose(0, 1) for t in (query[q], key[k], value[k])]
        kept = None if keep is None else keep[:, q, k]
        piece = attention(*heads, keep=kept, **options).transpose(0, 1)
        out = out.to(piece.dtype)  # autocast's
        out[q] = piece
    return out


def add_layer_norm(
    x, residual, weight, bias, *, dropout_p=0.0, eps=1e-5, return_sum=False, keep=None
):
    total = dropout(x, dropout_p, keep)
    if residual is not None:
        total = total + residual
    weight, bias = (None if t is None else t.to(total.dtype) for t in (weight, bias))
    out = F.layer_norm(total, total.shape[-1:], weight, bias, eps)
    return (out, total) if return_sum else out


def feed_forward(x, w1, b1, w2, b2, *, activation="relu", dropout_p=0.0, keep=None):
    hidden = ACTIVATIONS[activation](F.linear(x, w1, b1))
    return F.linear(dropout(hidden, dropout_p, keep), w2, b2)


def add_rms_norm(x, residual, weight, *, dropout_p=0.0, eps=1e-6, return_sum=False, keep=None):
    total = dropout(x, dropout_p, keep)
    if residual is not None:
        total = total + residual
    weight = None if weight is None else weight.to(total.dtype)
    out = F.rms_norm(total, total.shape[-1:], weight, eps)
    return (out, total) if return_sum else out


def gated_feed_forward(x, w_gate, w_up, w_down, *, activation="silu", dropout_p=0.0, keep=None):
    hidden = ACTIVATIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up)
    return F.linear(dropout(hidden, dropout_p, keep), w_down)


def rotary(x, cos, sin, *, interleaved=False):
    pairs = cos.shape[-1]
    i = torch.arange(pairs, device=x.device)
    first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
    a, b = x[..., first], x[..., second]
    out = x.index_copy(-1, first, (a * cos - b * sin).to(x.dtype))
    return out.index_copy(-1, second, (a * sin + b * cos).to(x.dtype))


def linear_cross_entropy(
    input, linear_weight, target, *, linear_bias=None, weight=None, ignore_index=None, **options
):
    logits = F.linear(input, linear_weight, linear_bias)
    if softcap := options.pop("softcap", None):
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        logits.reshape(-1, len(linear_weight)),
        target.reshape(-1, *target.shape[input.dim() - 1 :]),
        None if weight is None else weight.to(logits.dtype),
        ignore_index=-100 if ignore_index is None else ignore_index,
        **options,
    )
    return loss.reshape(input.shape[:-1]) if options.get("reduction") == "none" else loss
