"""The function behind attn_implementation="fastformer"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.huggingface.masks import compact
from fastformer.huggingface.recording import wants_weights
from fastformer.huggingface.support import NAME
from fastformer.nn.packing import attend

# Models pass these to kernels that select keys by themselves, and then leave them out of the mask.
_REFUSED_ARGUMENTS = ("indices", "block_indices", "sinks")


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
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """[B, H, L, D] inputs to a [B, Lq, H, Dv] output, and the weights if they are asked for."""
    for name in _REFUSED_ARGUMENTS:
        if kwargs.get(name) is not None:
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
    if s_aux is not None:
        key, value, mask, bias = _prepend_sink(s_aux, key, value, mask, bias)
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
    if weights is not None and s_aux is not None:
        weights = weights[..., 1:]
    return out.transpose(1, 2).contiguous(), weights


def _prepend_sink(
    logits: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """A sink is one more key, with a learned score for each head and a value of zero."""
    sink = F.pad(logits.view(1, -1, 1, 1), (0, key.shape[2]))
    return (
        F.pad(key, (0, 0, 1, 0)),
        F.pad(value, (0, 0, 1, 0)),
        None if mask is None else F.pad(mask, (1, 0), value=True),
        sink if bias is None else sink + F.pad(bias, (1, 0)),
    )
