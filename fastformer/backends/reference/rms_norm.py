"""RMSNorm(residual + dropout(x)) over the last axis: LayerNorm with the mean taken as zero."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastformer.backends import interface
from fastformer.backends.reference import layer_norm
from fastformer.backends.trials import Trial

OP = "add_rms_norm"


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of x
    width: int
    dropout_p: float
    eps: float
    in_block: bool = False
    offset: float = 0.0  # added to the weight in fp32, if there is a weight

    def kind(self) -> interface.Kind:
        features = ("dropout",) * bool(self.dropout_p) + ("block",) * self.in_block
        return interface.Kind(OP, self.device, self.dtype, 0, features)


Plan = layer_norm.Plan  # with None for `bias` and `grad_bias`, and a mean of 0 in `stats`


def formula(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    dropout_p: float,
    eps: float,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The output and the sum."""
    total, dtype = layer_norm.add(x, residual, dropout_p)
    out = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        weight = weight.to(total.dtype)
        out = out * (weight + offset if offset else weight)
    return out.to(dtype), total.to(dtype)


def trial(t: Trial) -> None:
    in_block, eps, offset = "block" in t.kind.features, 1e-6, 0.5
    request = Request(t.kind.device, t.kind.dtype, t.width, t.dropout_p, eps, in_block, offset)
    layer_norm.try_norm(
        t, request, lambda x, r, w, _: formula(x, r, w, 0.0, eps, offset)[0], has_bias=False
    )
