"""Rotary positions: turns pairs of a head's features by the given angles."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends import interface
from fastformer.backends.reference._arithmetic import widen
from fastformer.backends.samples import (
    SMALL_SIZES,
    Cost,
    Dropout,
    Function,
    Operands,
    Samples,
    sample,
)
from fastformer.backends.trials import Trial, exact, unfilled

OP = "rotary"
USUAL_FEATURES = ()


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of x
    size: int  # of a head
    pairs: int
    interleaved: bool

    def kind(self) -> interface.Kind:
        features = ("interleaved",) * self.interleaved
        return interface.Kind(OP, self.device, self.dtype, 0, features)


class Plan(interface.Plan):
    """Tensors are not empty. Their last stride is 1, and the others are free."""

    request: Request

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
        """`x` and `out` are [A, B, C, size]. If they are one, features past the pairs are not read.

        `cos` and `sin` are [A or 1, B or 1, C or 1, pairs], in fp32 or the dtype of `x`.
        `inverse` negates `sin`, which is the backward pass.
        """
        raise NotImplementedError


def leading_strides(tensor: Tensor) -> list[int]:
    """0 along an axis of size 1, which so broadcasts."""
    axes = zip(tensor.shape[:3], tensor.stride(), strict=False)
    return [stride if size > 1 else 0 for size, stride in axes]


def split(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second feature of each pair."""
    if interleaved:
        return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., pairs : 2 * pairs]


def formula(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = int(cos.shape[-1])  # a constant, even under the tracer
    first, second = split(widen(x), pairs, interleaved)
    turned = first * cos - second * sin, second * cos + first * sin
    joined = torch.stack(turned, -1 if interleaved else -2).flatten(-2).to(x.dtype)
    return torch.cat((joined, x[..., 2 * pairs :]), -1)


def trial(t: Trial) -> None:
    interleaved, size, pairs = "interleaved" in t.kind.features, 96, 32
    plan: Plan = t.backend.plan(Request(t.kind.device, t.kind.dtype, size, pairs, interleaved))
    x = t.noise(2, t.rows, 3, size).transpose(1, 2)
    cos, sin = t.noise(1, 1, t.rows, pairs), t.noise(1, 1, t.rows, pairs)
    out, grad_out = unfilled(x), t.noise(*x.shape)
    plan.forward(x, cos, sin, out, False)
    grad = grad_out.clone()
    plan.forward(grad, cos.float(), sin.float(), grad, True)

    leaf = exact(x)
    expected = formula(leaf, exact(cos), exact(sin), interleaved)
    t.compare("the output", out, expected)
    t.compare_gradients(expected, grad_out, [leaf], x=grad)


def samples(on_gpu: bool) -> Samples:
    """The sizes are tokens, heads and a head's features."""
    tokens, heads = 4096 * (16 if on_gpu else 1), (9, 64)  # SmolLM2-135M's
    return Samples(
        check=[
            sample("halves", 67, 3, 64),
            sample("interleaved+partial", 67, 3, 50, interleaved=True, pairs=19),
        ],
        quick=[sample("halves", tokens, *heads)],
        full=[sample("halves", tokens, *heads, has_target=True)],
        small=[sample("small", tokens, width // 32, 32) for tokens, width in SMALL_SIZES],
    )


def cost(tokens: int, heads: int, size: int, **_: Any) -> Cost:
    return Cost(elements_moved=4 * tokens * heads * size)


def operands(
    op: Function,
    normal: Function,
    tokens: int,
    heads: int,
    size: int,
    interleaved: bool = False,
    pairs: int = 0,
) -> Operands:
    """Heads are split off a projection by a view, in sequences of up to 512 tokens."""
    length, pairs = min(tokens, 512), pairs or size // 2
    x, grad_out = (normal(tokens // length, length, heads, size).transpose(1, 2) for _ in range(2))
    angles = normal(length, pairs, deviation=3)
    cos, sin = angles.cos(), angles.sin()
    axis = -1 if interleaved else -2
    by_feature = [torch.stack((t, t), axis).flatten(-2) for t in (cos, sin)]

    def plain(x: Tensor, dropout: Dropout) -> Tensor:
        """The steps of Hugging Face's Llama, and of its GLM for the options."""
        turned = x if 2 * pairs == size else x[..., : 2 * pairs]
        first, second = split(turned, pairs, interleaved)
        if interleaved:
            partners = torch.stack((-second, first), -1).flatten(-2)
        else:
            partners = torch.cat((-second, first), -1)
        out = turned * by_feature[0] + partners * by_feature[1]
        return out if turned is x else torch.cat((out, x[..., 2 * pairs :]), -1)

    ours = partial(op, cos=cos, sin=sin, interleaved=interleaved)
    return Operands({"x": x}, grad_out, ours, plain)
