"""Dropout, residual and RMSNorm in one pass each way."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from fastformer.backends.reference.rms_norm import OP, Request, formula
from fastformer.ops.checking import checked
from fastformer.ops.norm import Norm


def _formula(x: Tensor, residual: Any, weight: Any, _: None, *options: float) -> Any:
    return formula(x, residual, weight, *options)


def _torchs(total: Tensor, row: tuple[int], weight: Any, _: None, eps: float) -> Tensor:
    return torch.rms_norm(total, row, weight, eps)


_check = Norm(OP, Request, _formula, ("dropout_p", "eps", "offset"), _torchs).check


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    dropout_p: float = ...,
    eps: float = ...,
    return_sum: Literal[False] = ...,
) -> Tensor: ...


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    dropout_p: float = ...,
    eps: float = ...,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    dropout_p: float = 0.0,
    eps: float = 1e-6,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMSNorm(residual + dropout(x)) over the last axis, in the promoted dtype of the two.

    `residual` and `weight` may be None. `return_sum` gives (output, sum), for pre-norm stacks.
    """
    tensors = x, residual, weight, None
    return checked(_check, tensors, (return_sum, dropout_p, eps, 0.0))(*tensors)


def add_offset_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    offset: float,
    *,
    dropout_p: float = 0.0,
    eps: float = 1e-6,
    return_sum: bool = False,
) -> Any:
    """`add_rms_norm` with `offset + weight`, formed in fp32, for its weight, as Gemma has it."""
    tensors = x, residual, weight, None
    return checked(_check, tensors, (return_sum, dropout_p, eps, offset))(*tensors)
