"""The plain formulas in torch ops: any device, any floating dtype, differentiable to any order.

Half-precision inputs are computed in fp32. Dropout is torch's own, so seeds are not used.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends.problems import UNBOUNDED, AttentionProblem, is_packed

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _dropout(tensor: Tensor, dropout_p: float) -> Tensor:
    # torch draws in memory order, and the mask must depend on the position alone.
    return F.dropout(tensor.contiguous(), dropout_p) if dropout_p else tensor


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def attention(problem: AttentionProblem) -> Tensor:
    return _packed_attention(problem) if is_packed(problem) else attention_with_weights(problem)[0]


def attention_with_weights(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    p = problem
    query, key, value = _widen(p.query), _widen(p.key), _widen(p.value)
    if query.shape[1] != key.shape[1]:
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

    query_length, key_length = query.shape[2], key.shape[2]
    position = torch.arange(query_length, device=query.device)[:, None]
    if not p.top_left:
        position = position + (key_length - query_length)
    ahead = torch.arange(key_length, device=query.device) - position
    allowed = torch.ones_like(ahead, dtype=torch.bool)
    if p.window_left != UNBOUNDED:
        allowed = allowed & (ahead >= -p.window_left)
    if p.window_right != UNBOUNDED:
        allowed = allowed & (ahead <= p.window_right)
    if p.mask is not None:
        allowed = allowed & p.mask
    if p.bias is not None:
        allowed = allowed & (p.bias != -math.inf)

    # A weight of zero would not cancel a NaN in a key that nobody attends to.
    key_is_seen = allowed.any(-2)[..., None]
    key, value = key.where(key_is_seen, 0), value.where(key_is_seen, 0)

    with _without_autocast(query.device):
        scores = query @ key.mT * p.scale
        if p.softcap:
            scores = p.softcap * torch.tanh(scores / p.softcap)
        if p.bias is not None:
            scores = scores + p.bias
        if p.alibi_slopes is not None:
            scores = scores - p.alibi_slopes[:, None, None].to(scores.dtype) * ahead.abs()
        row_has_key = allowed.any(-1, keepdim=True)
        scores = scores.where(allowed, -math.inf).where(row_has_key, 0)
        weights = _dropout(scores.softmax(-1).where(row_has_key, 0), p.dropout_p)
        return (weights @ value).to(p.query.dtype), weights.to(p.query.dtype)


def _packed_attention(problem: AttentionProblem) -> Tensor:
    p = problem
    assert p.cu_seqlens_q is not None
    assert p.cu_seqlens_k is not None

    def attend(queries: slice, keys: slice) -> Tensor:
        sequence = p._replace(
            query=p.query[queries].transpose(0, 1)[None],
            key=p.key[keys].transpose(0, 1)[None],
            value=p.value[keys].transpose(0, 1)[None],
        )
        return attention_with_weights(sequence)[0][0].transpose(0, 1)

    query_offsets, key_offsets = p.cu_seqlens_q.tolist(), p.cu_seqlens_k.tolist()
    sequences = zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
    # The empty first piece keeps the result in the graph when there is no sequence.
    pieces = [attend(slice(0), slice(0))] + [attend(slice(*q), slice(*k)) for q, k in sequences]
    return F.pad(
        torch.cat(pieces), (0, 0, 0, 0, query_offsets[0], len(p.query) - query_offsets[-1])
    )


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The output and the sum."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    total = _dropout(_widen(x), dropout_p)
    if residual is not None:
        total = total + residual
    weight, bias = (None if t is None else t.to(total.dtype) for t in (weight, bias))
    return F.layer_norm(total, x.shape[-1:], weight, bias, eps).to(dtype), total.to(dtype)


def feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    dropout_p: float,
) -> Tensor:
    hidden = ACTIVATION_FUNCTIONS[activation](F.linear(x, w1, b1))
    return F.linear(_dropout(hidden, dropout_p), w2, b2)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """`input` is [N, D] and `linear_weight` [C, d1, ..., D]. The loss is at least fp32."""
    flat_bias = None if linear_bias is None else linear_bias.flatten()
    logits = _widen(F.linear(input, linear_weight.flatten(0, -2), flat_bias))
    return F.cross_entropy(
        logits.unflatten(1, linear_weight.shape[:-1]),
        target.to(logits.dtype) if target.is_floating_point() else target,
        None if class_weight is None else class_weight.to(logits.dtype),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
