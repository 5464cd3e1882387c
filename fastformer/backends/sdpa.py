"""Attention handed to torch's own fused kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends.reference.attention import UNBOUNDED, Inputs, Options, Request
from fastformer.backends.tuples import replaced


def can_express(request: Request, is_square: bool, bias: Tensor | None) -> bool:
    """Whether torch takes the call as it stands, with no mask built for it."""
    options, terms = request.options, tuple(t for t in request.given if t != "bias_grad")
    if options.softcap or options.window_left != UNBOUNDED:
        return False
    if options.window_right != UNBOUNDED:
        return bool(options.window_right == 0 and not terms and (options.top_left or is_square))
    return terms in ((), ("mask",), ("bias",)) and (bias is None or bias.dtype == request.dtype)


def attention(inputs: Inputs, options: Options) -> Tensor:
    return F.scaled_dot_product_attention(
        inputs.query,
        inputs.key,
        inputs.value,
        attn_mask=inputs.bias if inputs.mask is None else inputs.mask,
        dropout_p=options.dropout_p,
        is_causal=options.window_right == 0,
        scale=options.scale,
        enable_gqa=bool(inputs.query.shape[1] != inputs.key.shape[1]),
    )


def guarded(inputs: Inputs, options: Options, repeats_heads: bool) -> Tensor:
    """In a kernel's place, and so with its promises about masks.

    Of torch's fused kernels, only flash attention on a card is sure to take grouped heads.
    """
    mask, bias = map(_unexpanded, (inputs.mask, inputs.bias))
    inputs = without_padded_keys(replaced(inputs, mask=mask, bias=bias))
    out = attention(with_repeated_heads(inputs) if repeats_heads else inputs, options)
    term = inputs.bias if inputs.mask is None else inputs.mask
    if term is None or out.is_cpu:
        return out
    return out.where(_allowed(term).any(-1, keepdim=True), 0)  # cuDNN's masks are finite


def products_and_softmax(
    scale: float, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> Tensor:
    """The plain formula in the inputs' dtype, with no mask, dropout or groups."""
    out = ((query * scale) @ key.mT).softmax(-1) @ value
    return out if query.is_contiguous() else torch.empty_like(query).copy_(out)


def with_repeated_heads(inputs: Inputs) -> Inputs:
    """Dense or packed, with a key head for each query head."""
    group = inputs.query.shape[1] // max(inputs.key.shape[1], 1)
    if group <= 1:
        return inputs
    key, value = (t.repeat_interleave(group, 1) for t in (inputs.key, inputs.value))
    return replaced(inputs, key=key, value=value)


def can_express_with_mask(request: Request) -> bool:
    return not request.options.softcap and all(
        term in ("mask", "bias", "bias_grad") for term in request.given
    )


def attention_with_mask(inputs: Inputs, options: Options) -> Tensor:
    """Joins the window, the mask and the bias into one term, which is far less than the scores."""
    query, key, value, mask, bias, *_ = inputs
    if options.window_left != UNBOUNDED or options.window_right != UNBOUNDED:
        queries, keys = query.shape[2], key.shape[2]
        shift = 0 if options.top_left else keys - queries
        band = query.new_ones((queries, keys), dtype=torch.bool)
        if options.window_left != UNBOUNDED:
            band = band.triu(shift - options.window_left)
        if options.window_right != UNBOUNDED:
            band = band.tril(shift + options.window_right)
        mask = band if mask is None else mask & band
    if bias is not None:
        bias = bias.to(torch.promote_types(bias.dtype, query.dtype))
        mask, bias = None, bias if mask is None else bias.where(mask, -math.inf)
    joined = Inputs(query, key, value, mask, bias)
    return attention(joined, replaced(options, window_right=UNBOUNDED))


def without_padded_keys(inputs: Inputs) -> Inputs:
    """Zeros in the keys that no head or query sees: torch would spread a NaN from them."""
    key, value = inputs.key, inputs.value
    for term in (inputs.mask, inputs.bias):
        if term is not None and term.shape[1:3] == (1, 1):
            is_seen = _allowed(term).mT
            key, value = key.where(is_seen, 0), value.where(is_seen, 0)
    return replaced(inputs, key=key, value=value)


def _unexpanded(term: Tensor | None) -> Tensor | None:
    """torch would build an expanded mask in full."""
    if term is None or term.requires_grad:
        return term
    return term[tuple([slice(1 if step == 0 else None) for step in term.stride()[:3]])]


def _allowed(term: Tensor) -> Tensor:
    return term if term.dtype == torch.bool else term != -math.inf
