"""Dropout, residual and LayerNorm in one pass each way."""

from typing import Literal, overload

import torch
from torch import Tensor

from fastformer.backends.reference.layer_norm import OP, Request, formula
from fastformer.ops.checking import checked
from fastformer.ops.norm import Norm

_check = Norm(OP, Request, formula, ("dropout_p", "eps"), torch.layer_norm).check


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = ...,
    eps: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = ...,
    eps: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm(residual + dropout(x)) over the last axis, in the promoted dtype of the two.

    `residual`, `weight` and `bias` may be None. `return_sum` gives (output, sum), for pre-norm
    stacks.
    """
    tensors = x, residual, weight, bias
    return checked(_check, tensors, (return_sum, dropout_p, eps))(*tensors)
