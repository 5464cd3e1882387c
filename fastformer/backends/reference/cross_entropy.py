"""A projection and its loss. The kernel takes a row of logits z, and gives

(1 − ε)·w[t]·(lse − z[t]) + ε/C · Σ w[c]·(lse − z[c]), or 0 where t is `ignore_index`,

with class weights w, smoothing ε, target t and C classes.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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

OP = "linear_cross_entropy"
USUAL_FEATURES = ()


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    classes: int
    ignore_index: int
    label_smoothing: float

    def kind(self) -> interface.Kind:
        return interface.Kind(OP, self.device, self.dtype)


class Plan(interface.Plan):
    request: Request

    def forward(
        self,
        logits: Tensor,  # [rows, C]; any may be −inf
        target: Tensor,  # int64 [rows]
        class_weight: Tensor | None,  # fp32 [C]
        row_scale: Tensor | None,  # fp32 [rows]
        losses: Tensor,  # fp32 [rows]
    ) -> None:
        """Fills `losses`. Tensors are contiguous and not empty.

        Given `row_scale`, also overwrites each row of logits with the gradient of its loss times
        its scale: zeros for an ignored row. Targets are checked only on the CPU, so on a GPU one
        out of range must stay in bounds, and gives a NaN loss.
        """
        raise NotImplementedError


def formula(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float = 0.0,
) -> Tensor:
    """`input` is [N, D] and `linear_weight` [C, d1, ..., D]. The loss is at least fp32."""
    flat_bias = None if linear_bias is None else linear_bias.flatten()
    logits = widen(F.linear(input, linear_weight.flatten(0, -2), flat_bias))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(
        logits.reshape(logits.shape[0], *linear_weight.shape[:-1]),
        target.to(logits.dtype) if target.is_floating_point() else target,
        None if class_weight is None else class_weight.to(logits.dtype),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )


def trial(t: Trial) -> None:
    classes, ignored, smoothing = 4099, -100, 0.1
    plan: Plan = t.backend.plan(Request(t.kind.device, t.kind.dtype, classes, ignored, smoothing))
    logits, row_scale = t.noise(t.rows, classes) * 3, t.noise(t.rows).float()
    target = torch.randint(classes, (t.rows,), generator=t.generator)
    target[3] = ignored
    leaf = exact(logits)
    expected = F.cross_entropy(leaf, target, reduction="none", label_smoothing=smoothing)
    losses = unfilled(row_scale)
    plan.forward(logits, t.place(target), None, row_scale, losses)
    t.compare("the loss", losses, expected)
    t.compare_gradients(expected, row_scale, [leaf], logits=logits)


def samples(on_gpu: bool) -> Samples:
    quick, full = (8192, 8192) if on_gpu else (1024, 2048)
    return Samples(
        check=[
            sample("unsmoothed", 67, 48, 1003),
            sample("smoothing+ignored", 67, 48, 1003, label_smoothing=0.1, ignored_share=0.3),
        ],
        quick=[sample("smoothing", quick, 256, 8000, label_smoothing=0.1)],
        full=[sample("smoothing", full, 512, 37000, label_smoothing=0.1)],
        small=[sample("small", *sizes, 1000) for sizes in SMALL_SIZES],
    )


def cost(tokens: int, width: int, classes: int, ignored_share: float = 0.0, **_: Any) -> Cost:
    return Cost(flops=6 * tokens * (1 - ignored_share) * width * classes)


def operands(
    op: Function,
    normal: Function,
    tokens: int,
    width: int,
    classes: int,
    label_smoothing: float = 0.0,
    ignored_share: float = 0.0,
) -> Operands:
    x, weight = normal(tokens, width), normal(classes, width, deviation=width**-0.5)
    target = torch.randint(classes, (tokens,), device=x.device)
    target[torch.randperm(tokens)[: round(tokens * ignored_share)]] = -100
    ours = partial(op, target=target, label_smoothing=label_smoothing)

    def plain(x: Tensor, weight: Tensor, dropout: Dropout) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target, label_smoothing=label_smoothing)

    # A loss scale: the gradients of a mean would hide beneath the accuracy rule's floor.
    return Operands({"input": x, "linear_weight": weight}, x.new_tensor(tokens), ours, plain)
