"""The function behind attn_implementation="fastformer"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fastformer.backends.choice import named_backend, stands_aside
from fastformer.blocks.layout import Cross, Layout
from fastformer.huggingface.empty_rows import FromEager, additive, band, leaves_a_query_no_key
from fastformer.huggingface.flattening import same_example
from fastformer.huggingface.masks import describe, flattened
from fastformer.huggingface.recording import wants_weights
from fastformer.huggingface.support import NAME, branches_on_sdpa

# The keys that sparse attention has chosen. Most models also write them into the mask.
_SELECTIONS = ("indices", "block_indices")


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Layout | Cross | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """[B, H, L, D] inputs to a [B, Lq, H, Dv] output, and the weights if they are asked for.

    Packed tokens come as one row. Their `position_bias` may be a table of `relative_bias`.
    """
    for name in _SELECTIONS:
        if kwargs.get(name) is None:
            continue
        if not isinstance(attention_mask, Tensor) or branches_on_sdpa(type(module)):
            raise NotImplementedError(
                f'attn_implementation="{NAME}" does not support the `{name}` that '
                f'{type(module).__name__} passes; use "sdpa" or "eager"'
            )
        if attention_mask.is_floating_point() and not _came_from_eager(module):
            # They write eager's kind of mask under any name but "sdpa".
            masked = attention_mask == torch.finfo(attention_mask.dtype).min
            attention_mask = attention_mask.masked_fill(masked, -torch.inf)
    if query.shape[0] != key.shape[0] and not isinstance(attention_mask, Cross):
        query = query.expand(key.shape[0], -1, -1, -1)  # learned queries are shared by the batch
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    sinks = sinks if s_aux is None else s_aux.view(1, -1, 1, 1)
    return_weights = wants_weights(module, kwargs)
    options: dict[str, Any] = {
        "softcap": softcap,
        "dropout_p": dropout if module.training else 0.0,
        "scale": scaling,
    }
    shape = query.shape

    if isinstance(attention_mask, Layout):
        queries = keys = attention_mask
    elif isinstance(attention_mask, Cross):
        queries, keys = attention_mask
    else:
        keys = _layout_of_keys(module, query, key, attention_mask, is_causal, kwargs)
        if keys.cu_seqlens is None:
            extras = position_bias, softcap, sinks
            if (
                stands_aside(named_backend())
                and not return_weights
                and all(each is None for each in extras)
            ):
                heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
                stock = options["dropout_p"], scaling, is_causal
                return sdpa_attention_forward(module, *heads, attention_mask, *stock)
            queries = keys
        elif position_bias is None and sinks is None and not return_weights:
            queries = keys
            query, key, value = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
        else:
            mask = same_example(keys, shape[1])
            queries = keys = keys._replace(length=shape[1], cu_seqlens=None, mask=mask)

    if position_bias is not None:
        rows = shape[1] if keys.rows is None else keys.length
        if keys.causal and keys.mask is not None and leaves_a_query_no_key(keys, rows):
            # With a bias, even "sdpa" adds its mask.
            added = additive(keys.mask & band(keys, rows, key.device), query.dtype)
            keys = keys._replace(mask=None, causal=False, window=None).restricted(added)
        if position_bias.dim() != 2 or queries.rows is None:
            keys = keys.restricted(position_bias)
        elif position_bias.numel():
            options["relative_bias"] = position_bias
    if sinks is None:
        out, weights = queries.attend(query, key, value, keys, return_weights, **options)
    else:
        tensors = query, key, value, sinks
        out, weights = _attend_with_sinks(queries, keys, *tensors, return_weights, options)
    return out.contiguous().view(*shape[:3], out.shape[-1]), weights


def _came_from_eager(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    return not torch.compiler.is_compiling() and id(config) in FromEager.known


def _layout_of_keys(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool | None,
    arguments: dict[str, Any],
) -> Layout:
    batch, query_length, key_length = query.shape[0], query.shape[1], key.shape[1]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if mask is not None:
        layout = describe(mask) if mask.ndim == 4 else Layout(batch, key_length).restricted(mask)
    elif not is_causal or query_length == 1:
        layout = Layout(batch, key_length)
    elif key_length == query_length:
        layout = Layout(batch, key_length, causal=True)
    else:  # aligned top-left: the rest of a static cache is empty
        ones = query.new_ones((1, 1, query_length, key_length), dtype=torch.bool)
        return Layout(batch, key_length, mask=ones.tril())
    if batch == 1 and query_length == key_length and layout.cu_seqlens is None:
        return flattened(layout, arguments)
    return layout


def _attend_with_sinks(
    queries: Layout,
    keys: Layout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    logits: Tensor,
    return_weights: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """A sink is one more key, with a value of zero. Its scores broadcast to [B, H, Lq, 1]."""
    if keys.real is not None:
        key, value = keys.unpack(key[0]), keys.unpack(value[0])
        keys = keys.restricted(keys.real[:, None, None])
    length = key.shape[1]
    if keys.window is not None:  # which would leave the sink behind
        rows = query.shape[1] if queries.real is None else queries.length
        keys = keys.restricted(band(keys, rows, key.device))
    sink = F.pad(logits, (0, length))
    extended = Layout(
        key.shape[0],
        length + 1,
        mask=None if keys.mask is None else F.pad(keys.mask, (1, 0), value=True),
        bias=sink if keys.bias is None else sink + F.pad(keys.bias, (1, 0)),
        causal=keys.causal,
    )
    key, value = (F.pad(t, (0, 0, 0, 0, 1, 0)) for t in (key, value))
    out, weights = queries.attend(query, key, value, extended, return_weights, **options)
    return out, None if weights is None else weights[..., 1:]
