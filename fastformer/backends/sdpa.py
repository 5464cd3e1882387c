"""Attention handed to torch's own fused kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends.reference.attention import UNBOUNDED, Inputs, Options


def can_express(inputs: Inputs, options: Options, dtype: torch.dtype) -> bool:
    """Whether torch takes the call as it stands, with no mask built for it."""
    mask, bias = inputs.mask, inputs.bias
    if inputs.cu_seqlens_q is not None or inputs.alibi_slopes is not None:
        return False
    if options.softcap or options.window_left != UNBOUNDED:
        return False
    if options.window_right != UNBOUNDED:
        aligned = options.top_left or inputs.query.shape[2] == inputs.key.shape[2]
        return bool(options.window_right == 0 and mask is None and bias is None and aligned)
    return bias is None or (mask is None and bias.dtype == dtype)


def attention(inputs: Inputs, options: Options) -> Tensor:
    return F.scaled_dot_product_attention(
        inputs.query,
        inputs.key,
        inputs.value,
        attn_mask=inputs.bias if inputs.mask is None else inputs.mask,
        dropout_p=options.dropout_p,
        is_causal=options.window_right == 0,
        scale=options.scale,
        enable_gqa=inputs.query.shape[1] != inputs.key.shape[1],
    )
