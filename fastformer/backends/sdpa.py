"""Attention handed to torch's own fused kernels."""

import torch.nn.functional as F
from torch import Tensor

from fastformer.backends.problems import UNBOUNDED, AttentionProblem, is_packed


def can_express(problem: AttentionProblem) -> bool:
    """Whether torch takes the call as it stands, with no mask built for it."""
    p = problem
    if is_packed(p) or p.softcap or p.alibi_slopes is not None or p.window_left != UNBOUNDED:
        return False
    if p.window_right != UNBOUNDED:
        unmasked = p.mask is None and p.bias is None
        aligned = p.top_left or p.query.shape[2] == p.key.shape[2]
        return bool(p.window_right == 0 and unmasked and aligned)
    return p.bias is None or (p.mask is None and p.bias.dtype == p.query.dtype)


def attention(problem: AttentionProblem) -> Tensor:
    p = problem
    return F.scaled_dot_product_attention(
        p.query,
        p.key,
        p.value,
        attn_mask=p.bias if p.mask is None else p.mask,
        dropout_p=p.dropout_p,
        is_causal=p.window_right == 0,
        scale=p.scale,
        enable_gqa=p.query.shape[1] != p.key.shape[1],
    )
