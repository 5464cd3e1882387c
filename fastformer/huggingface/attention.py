"""The function behind attn_implementation="fastformer"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.huggingface.masks import compact
from fastformer.huggingface.recording import wants_weights
from fastformer.huggingface.support import NAME, branches_on_sdpa
from fastformer.nn.packing import attend

# The keys that sparse attention has chosen. Most models also write them into the mask.
_SELECTIONS = ("indices", "block_indices")


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """[B, H, L, D] inputs to a [B, Lq, H, Dv] output, and the weights if they are asked for."""
    for name in _SELECTIONS:
        if kwargs.get(name) is not None and (
            attention_mask is None or branches_on_sdpa(type(module))
        ):
            raise NotImplementedError(
                f'attn_implementation="{NAME}" does not support the `{name}` that '
                f'{type(module).__name__} passes; use "sdpa" or "eager"'
            )
    if query.shape[0] != key.shape[0]:  # learned queries are shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    query_length, key_length = query.shape[2], key.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)

    mask, bias, causal = None, position_bias, False
    if attention_mask is not None:
        given, causal = compact(attention_mask)
        if given.dtype == torch.bool:
            mask = given
        else:
            bias = given if bias is None else bias + given
    elif is_causal and query_length > 1:
        causal = True
        if key_length != query_length:  # aligned top-left: the rest of a static cache is empty
            ones = query.new_ones((query_length, key_length), dtype=torch.bool)
            mask, causal = ones.tril(), False
    sinks = sinks if s_aux is None else s_aux.view(1, -1, 1, 1)
    if sinks is not None:
        key, value, mask, bias = _prepend_sink(sinks, key, value, mask, bias)
    if bias is not None and bias.dtype != query.dtype:
        bias = bias.float()

    out, weights = attend(
        query,
        key,
        value,
        wants_weights(module, kwargs),
        mask=mask,
        bias=bias,
        causal=causal,
        softcap=softcap,
        dropout_p=dropout if module.training else 0.0,
        scale=scaling,
    )
    if weights is not None and sinks is not None:
        weights = weights[..., 1:]
    return out.transpose(1, 2).contiguous(), weights


def _prepend_sink(
    logits: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """A sink is one more key, with a value of zero. Its scores broadcast to [B, H, Lq, 1]."""
    sink = F.pad(logits, (0, key.shape[2]))
    return (
        F.pad(key, (0, 0, 1, 0)),
        F.pad(value, (0, 0, 1, 0)),
        None if mask is None else F.pad(mask, (1, 0), value=True),
        sink if bias is None else sink + F.pad(bias, (1, 0)),
    )
