"""What a kernel is asked to compute. The op layer has checked every field.

Dropout is the same in all problems. `seed` is one int64 on the inputs' device, or None for no
draw. An element is dropped when 16 random bits, a function of the seed and the element's position,
are below `drop_threshold(dropout_p)`; the rest are multiplied by `keep_scale(dropout_p)`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


def drop_threshold(dropout_p: float) -> int:
    """From 0 (keep all) to 65536 (drop all)."""
    return round(dropout_p * 65536)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


class AttentionProblem(NamedTuple):
    """softmax(cap(scale·Q·Kᵀ) + bias + alibi, over the allowed keys), dropout, times V.

    Query i stands at position p = i if `top_left`, else i + Lk − Lq. Key j is allowed when the mask
    is True, the bias is not −inf, and p − window_left ≤ j ≤ p + window_right. A row with no allowed
    key gives zeros, and a key that a per-key mask or bias removes has no effect even if it is NaN.
    Tensors have any strides, zero included, and any size may be zero.
    """

    query: Tensor  # [B, H, Lq, D], or packed [Tq, H, D]
    key: Tensor  # [B, Hkv, Lk, D], or packed [Tk, Hkv, D]; head h reads h // (H / Hkv)
    value: Tensor  # as key, with Dv for D
    mask: Tensor | None = None  # bool [B or 1, H or 1, Lq or 1, Lk or 1]; never when packed
    bias: Tensor | None = None  # shaped as the mask; the query's dtype or fp32
    alibi_slopes: Tensor | None = None  # fp32 [H], contiguous; adds −slope·|p − j|
    # Contiguous [B + 1], both int32 or both int64. Rows outside every sequence get zeros. Values
    # are checked only on the CPU, so a GPU kernel clamps them to its buffers.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seed: Tensor | None = None
    # Hints for sizing a grid, 0 when unknown. The result must be right when they are too small.
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    window_left: int = UNBOUNDED  # below 2³⁰
    window_right: int = UNBOUNDED  # 0 is causal
    top_left: bool = False
    scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    dropout_p: float = 0.0

    def empty_outputs(self, keep_remainder: bool) -> tuple[Tensor, Tensor | None, Tensor]:
        """`out`, `remainder` and `stats`, as `Backend.attention_forward` describes them."""
        out = empty_like_heads(self.query, self.value.shape[-1])
        remainder = torch.empty_like(out) if keep_remainder else None
        return out, remainder, out.new_empty(*out.shape[:-1], 2, dtype=torch.float32)


def is_packed(problem: AttentionProblem) -> bool:
    """Not a property, which torch 2.8's compiler cannot trace on a named tuple."""
    return problem.cu_seqlens_q is not None


def empty_like_heads(tensor: Tensor, width: int) -> Tensor:
    """A dense tensor with the rows of `tensor`, token-major in memory if `tensor` is.

    Merging the heads of the result, or of a gradient, then needs no copy.
    """
    if tensor.dim() == 4 and tensor.stride(1) < tensor.stride(2):
        batch, heads, length, _ = tensor.shape
        strides = (length * heads * width, width, heads * width, 1)
        return tensor.new_empty_strided((batch, heads, length, width), strides)
    return tensor.new_empty(*tensor.shape[:-1], width)


class LayerNormProblem(NamedTuple):
    """LayerNorm(residual + dropout(x)) over rows. Each tensor has its own dtype.

    Matrices, gradients included, have a column stride of 1 and any row stride, and are not empty.
    """

    x: Tensor  # [rows, width]
    residual: Tensor | None  # [rows, width]
    weight: Tensor | None  # [width], contiguous
    bias: Tensor | None  # [width], contiguous
    seed: Tensor | None
    dropout_p: float
    eps: float
    # Backward only: `x` is the `total` that the forward pass wrote, and `residual` is None.
    # Dropout then applies to `grad_x` alone.
    summed: bool = False


class ActivationProblem(NamedTuple):
    """dropout(activation(projected + bias)). Tensors are contiguous, of one dtype and not empty.

    With no seed nothing is dropped, but `keep_scale(dropout_p)` still applies: ReLU's backward pass
    reads the mask off its own output.
    """

    projected: Tensor  # [rows, width]
    bias: Tensor | None  # [width]
    activation: str  # one of ACTIVATIONS
    seed: Tensor | None
    dropout_p: float


class CrossEntropyProblem(NamedTuple):
    """Per row, with class weights w, smoothing ε, target t and C classes:

    (1 − ε)·w[t]·(lse − z[t]) + ε/C · Σ w[c]·(lse − z[c]), or 0 where t is `ignore_index`.

    Tensors are contiguous and not empty. A logit may be −inf. Targets are checked only on the CPU,
    so on a GPU one out of range must stay in bounds, and gives a NaN loss.
    """

    logits: Tensor  # [rows, C]
    target: Tensor  # int64 [rows]
    class_weight: Tensor | None  # fp32 [C]
    ignore_index: int
    label_smoothing: float
