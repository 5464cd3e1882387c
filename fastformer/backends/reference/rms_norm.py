"""RMSNorm(residual + dropout(x)) over the last axis: LayerNorm with the mean taken as zero."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends import interface
from fastformer.backends.reference import layer_norm
from fastformer.backends.reference._arithmetic import widen
from fastformer.backends.samples import SMALL_SIZES, Function, Operands, Samples, sample
from fastformer.backends.trials import Trial

OP = "add_rms_norm"
USUAL_FEATURES = ()


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of x
    width: int
    dropout_p: float
    eps: float
    in_block: bool = False
    offset: float = 0.0  # added to the weight in fp32, if there is a weight

    def kind(self) -> interface.Kind:
        features = (("dropout",) if self.dropout_p else ()) + ("block",) * self.in_block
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


def samples(on_gpu: bool) -> Samples:
    tokens, width = 4096 * (16 if on_gpu else 1), 576  # SmolLM2-135M's
    return Samples(
        check=[sample("dropout", 67, 768, dropout_p=0.1), sample("no-dropout", 67, 203)],
        quick=[sample("no-dropout", tokens, width)],
        full=[sample("no-dropout", tokens, width, has_target=True)],
        small=[sample("small", *sizes) for sizes in SMALL_SIZES],
    )


cost = layer_norm.cost


def operands(op: Function, normal: Function, tokens: int, width: int, **options: Any) -> Operands:
    def stock(total: Tensor, weight: Tensor) -> Tensor:
        """The steps of Hugging Face's Llama."""
        wide = widen(total)
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return weight * (wide * scale).to(total.dtype)

    return layer_norm.norm_operands(partial(op, **options), stock, normal, tokens, width, "weight")
