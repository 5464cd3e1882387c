"""Attention handed to torch's own fused kernels."""

import torch.nn.functional as F
from torch import Tensor

from fastformer.backends.reference.attention import UNBOUNDED, Inputs, Options, Request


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
