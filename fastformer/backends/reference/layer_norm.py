"""LayerNorm(residual + dropout(x)) over the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import interface
from fastformer.backends.reference._arithmetic import dropout, widen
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

OP = "add_layer_norm"
USUAL_FEATURES = ("dropout",)


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of x
    width: int
    dropout_p: float
    eps: float
    in_block: bool = False  # the calls may use what only a block needs; see `Plan`

    def kind(self) -> interface.Kind:
        features = (("dropout",) if self.dropout_p else ()) + ("block",) * self.in_block
        return interface.Kind(OP, self.device, self.dtype, 0, features)


class Plan(interface.Plan):
    """Tensors are contiguous and not empty, have any leading axes, and each has its own dtype.

    Only a block passes `copy` or `grad_x_sums`, or leaves out `stats`.
    """

    request: Request

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        out: Tensor | None,
        total: Tensor | None,
        stats: Tensor | None,
        copy: Tensor | None,
    ) -> None:
        """`stats` is fp32 [rows, 2]: the mean and 1/√(variance + eps).

        `total` takes the sum, and it is then the rounded sum that is normalised, since that is all
        the backward pass gets. Without `out` and `stats`, it is the only result. `copy` takes the
        output again, in the dtype of the product that reads it next.
        """
        raise NotImplementedError

    def backward(
        self,
        x: Tensor | None,
        residual: Tensor | None,
        weight: Tensor | None,
        seed: Tensor | None,
        stats: Tensor | None,
        summed: bool,
        grad_out: Tensor | None,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        grad_residual: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        grad_x_sums: Tensor | None,
    ) -> None:
        """The last five are results, or None if not wanted.

        If `summed`, `x` is the `total` that the forward pass wrote and `residual` is None; dropout
        then applies to `grad_x` alone. Without `stats`, the only input is `grad_total`.
        `grad_x_sums` takes the column sums of `grad_x`, for the bias of the product that made `x`.
        """
        raise NotImplementedError


def add(x: Tensor, residual: Tensor | None, dropout_p: float) -> tuple[Tensor, torch.dtype]:
    """The sum before it is rounded, and the dtype of the results."""
    total = dropout(widen(x), dropout_p)
    if residual is None:
        return total, x.dtype
    return total + residual, torch.promote_types(x.dtype, residual.dtype)


def formula(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The output and the sum."""
    total, dtype = add(x, residual, dropout_p)
    weight, bias = (None if t is None else t.to(total.dtype) for t in (weight, bias))
    width = int(x.shape[-1])  # a constant, even under the tracer
    return F.layer_norm(total, (width,), weight, bias, eps).to(dtype), total.to(dtype)


def trial(t: Trial) -> None:
    in_block = "block" in t.kind.features
    request = Request(t.kind.device, t.kind.dtype, t.width, t.dropout_p, 1e-5, in_block)
    try_norm(t, request, lambda x, r, w, b: formula(x, r, w, b, 0.0, request.eps)[0], has_bias=True)


def try_norm(t: Trial, request: Any, norm: Callable[..., Tensor], has_bias: bool) -> None:
    """`norm` gives the output for x, the residual, the weight and the bias."""
    plan: Plan = t.backend.plan(request)
    in_block = request.in_block
    x, residual, grad_out = (t.noise(t.rows, t.width) for _ in range(3))
    weight, bias = t.noise(t.width), t.noise(t.width)
    copy = unfilled(x) if in_block else None
    if in_block:  # as under autocast
        residual, weight, bias, grad_out = (v.float() for v in (residual, weight, bias, grad_out))
    out, revealed = unfilled(residual), unfilled(residual)
    stats = x.new_empty((t.rows, 2), dtype=torch.float32)
    affine = weight, bias if has_bias else None
    probe = torch.ones_like(x), torch.zeros_like(residual), *affine, t.seed
    plan.forward(*probe, out, revealed, stats, copy)
    plan.forward(x, residual, *affine, t.seed, out, None, stats, copy)
    dx, dr, dw = map(unfilled, (x, residual, weight))
    db = unfilled(bias) if has_bias else None
    sums = unfilled(bias) if in_block else None
    plan.backward(x, residual, weight, t.seed, stats, False, grad_out, None, dx, dr, dw, db, sums)

    leaves = [exact(v) for v in (x, residual, weight, bias, torch.zeros_like(bias))]
    x, residual, weight, bias, shift = leaves
    dropped = (x + shift) * t.dropout_factors(revealed)
    expected = norm(dropped, residual, weight, bias)
    t.compare("the output", out, expected)
    if copy is not None:
        t.compare("the output's copy", copy, expected)
    t.compare_gradients(expected, grad_out, leaves, x=dx, residual=dr, weight=dw, bias=db, row=sums)


def samples(on_gpu: bool) -> Samples:
    # A GPU needs more rows to fill it, and to outgrow its cache.
    quick, full = (8 * 4096, 16 * 4096) if on_gpu else (4096, 4096)
    return Samples(
        check=[sample("dropout", 67, 768, dropout_p=0.1), sample("no-dropout", 67, 203)],
        quick=[sample("dropout", quick, 768, dropout_p=0.1)],
        full=[sample("dropout", full, 768, dropout_p=0.1), sample("no-dropout", full, 768)],
        small=[
            sample(case, *sizes, dropout_p=p)
            for sizes in SMALL_SIZES
            for case, p in (("small", 0.0), ("small+dropout", 0.1))
        ],
    )


def cost(tokens: int, width: int, dropout_p: float = 0.0) -> Cost:
    """Each pass reads both addends. Without dropout, the two share one gradient."""
    return Cost(elements_moved=(8 if dropout_p else 7) * tokens * width)


def operands(op: Function, normal: Function, tokens: int, width: int, **options: Any) -> Operands:
    def stock(total: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(total, (width,), weight, bias)

    return norm_operands(partial(op, **options), stock, normal, tokens, width, "weight", "bias")


def norm_operands(
    ours: Function, stock: Function, normal: Function, tokens: int, width: int, *parameters: str
) -> Operands:
    """`stock` takes the sum and the parameters."""
    x, residual, grad_out = (normal(tokens, width) for _ in range(3))
    affine = {name: normal(width) for name in parameters}

    def plain(x: Tensor, residual: Tensor, *affine: Tensor, dropout: Dropout) -> Tensor:
        return stock(residual + dropout(x), *affine)

    def find_kept(seed: Callable[[], object]) -> tuple[Tensor, int]:
        seed()
        _, total = ours(torch.ones_like(x), torch.zeros_like(x), *affine.values(), return_sum=True)
        return total != 0, x.numel()

    return Operands({"x": x, "residual": residual, **affine}, grad_out, ours, plain, find_kept)
