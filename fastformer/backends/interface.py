"""What a back end provides. The caller allocates every result, and the back end fills all of it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from fastformer.backends.problems import (
    ActivationProblem,
    AttentionProblem,
    CrossEntropyProblem,
    LayerNormProblem,
)

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_HEAD_SIZE = 256


class Request(NamedTuple):
    """The facts about a call that decide its back end. Lengths are not among them."""

    op: str  # "attention", "add_layer_norm", "feed_forward" or "linear_cross_entropy"
    device: torch.device
    dtype: torch.dtype  # one of KERNEL_DTYPES
    head_size: int = 0  # the larger of D and Dv, at most MAX_HEAD_SIZE; 0 outside attention
    # "dropout"; for attention "packed", "mask", "bias", "bias_grad", "causal", "window", "alibi",
    # "softcap" and "grouped"; for feed_forward the activation's name.
    features: tuple[str, ...] = ()


class Backend(ABC):
    """A set of kernels. Arithmetic is fp32 or better, and inputs are never written to."""

    # Whether `matmul` takes an fp32 `b` beside a bf16 `a`, and rounds it on the way at no cost.
    rounds_weights = False

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why these kernels cannot run the call, or None if they can."""

    def deferral(self, request: Request) -> str | None:
        """Why `auto` should leave this attention call to torch, given that torch can express it."""
        return None

    @abstractmethod
    def attention_forward(
        self, problem: AttentionProblem, out: Tensor, remainder: Tensor | None, stats: Tensor
    ) -> None:
        """Results have a last stride of 1.

        `remainder`, with the dtype and strides of `out`, takes what rounding `out` lost: the
        backward pass needs rowsum(dO·O) from the unrounded output. `stats` is contiguous fp32
        [*out.shape[:-1], 2], for the back end's own use: a row's maximum and its sum stay apart,
        because a huge maximum would swallow the sum's logarithm.
        """

    @abstractmethod
    def attention_backward(
        self,
        problem: AttentionProblem,
        out: Tensor,
        remainder: Tensor | None,
        stats: Tensor,
        grad_out: Tensor,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_bias: Tensor | None,
    ) -> None:
        """`grad_out` has any strides, and the three gradients a last stride of 1.

        `grad_bias` is contiguous fp32 in the bias's shape, whose last size is then Lk. It alone
        arrives zeroed, and takes the sum over the axes along which the bias is broadcast.
        """

    @abstractmethod
    def layer_norm_forward(
        self, problem: LayerNormProblem, out: Tensor, total: Tensor | None, stats: Tensor
    ) -> None:
        """Results are contiguous; `stats` is fp32 [rows, 2]: the mean and 1/√(variance + eps).

        `total` takes the sum in the dtype of `out`, and it is then the rounded sum that is
        normalised, since that is all the backward pass gets.
        """

    @abstractmethod
    def layer_norm_backward(
        self,
        problem: LayerNormProblem,
        stats: Tensor,
        grad_out: Tensor,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        grad_residual: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """The last four are contiguous results, each with its own dtype; None if not wanted."""

    @abstractmethod
    def activation_forward(self, problem: ActivationProblem, hidden: Tensor) -> None:
        """`hidden` may be `problem.projected` itself."""

    @abstractmethod
    def activation_backward(
        self,
        problem: ActivationProblem,
        grad: Tensor,
        hidden: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Turns `grad` in place from the gradient of `hidden` into that of `projected`.

        `grad_bias` takes its column sums, and `hidden` the forward result again.
        """

    @abstractmethod
    def cross_entropy(
        self, problem: CrossEntropyProblem, losses: Tensor, row_scale: Tensor | None
    ) -> None:
        """Fills fp32 `losses` [rows].

        Given `row_scale` (contiguous fp32 [rows]), also overwrites each row of logits with the
        gradient of its loss times its scale: zeros for an ignored row.
        """

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """out = a @ b, plus `bias` or, to accumulate, plus `out`.

        `a`, `b` and `bias` share a dtype, but see `rounds_weights`. `out` is contiguous, and has
        that dtype or, without a bias, fp32.
        """
        if out.dtype != a.dtype:
            if a.is_cuda and _cublas_can_widen(a):
                product = torch.mm(a, b, out_dtype=out.dtype)
                out.add_(product) if accumulate else out.copy_(product)
                return
            a, b = a.float(), b.float()
        if accumulate:
            torch.addmm(out, a, b, out=out)
        elif bias is not None:
            torch.addmm(bias, a, b, out=out)
        else:
            torch.mm(a, b, out=out)


def _cublas_can_widen(half: Tensor) -> bool:
    """Whether torch gives an fp32 product of such tensors."""
    if half.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(half.device) >= (8, 0)
