"""Attention, beside the plain formula and each of torch's fused kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff
from fastformer.backends.samples import Dropout, Function, Operands
from fastformer.bench.lengths import uniform_lengths
from fastformer.bench.op_workload import PLAIN, OpWorkload

SDPA = "sdpa"  # whichever kernel torch picks
_GPU_KERNELS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
_ORACLE_SCORES = 2**24
_STOCK_CPU_SCORES = 2**28  # a GiB for each of the several copies that torch keeps


@dataclass(frozen=True)
class Attention(OpWorkload):
    op = "attention"

    batch: int
    heads: int
    length: int
    head_size: int
    query_length: int | None = None  # `length` by default
    key_heads: int | None = None  # `heads` by default
    padded: bool = False  # real keys are uniform in length/4..length
    packed: bool = False  # with `padded`: the real tokens go through `packed_attention`
    causal: bool = False
    learned_bias: bool = False  # [1, H, Lq, Lk], with its gradient
    radius: int | None = None  # of a relative bias, with its gradient
    window: tuple[int, int] | None = None
    alibi: bool = False
    softcap: float | None = None
    trains: bool = True

    @property
    def queries(self) -> int:
        return self.query_length or self.length

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.length

    @property
    def size(self) -> str:
        return f"{self.batch}x{self.heads}x{self.length}x{self.head_size}"

    @property
    def flops(self) -> float:
        """14·B·H·Lq·Lk·D, or 4 forward; half when causal, and padded keys do not count."""
        keys = sum(self.key_lengths) * (0.5 if self.causal else 1)
        return (14 if self.trains else 4) * self.heads * self.queries * keys * self.head_size

    @property
    def key_lengths(self) -> tuple[int, ...]:
        if self.padded:
            return uniform_lengths(self.batch, self.length)
        return (self.length,) * self.batch

    def affordable(self) -> "Attention":
        if self.scores <= _ORACLE_SCORES:
            return self
        if self.batch > 1:
            return replace(self, batch=self.batch // 2).affordable()
        if self.heads > 1 and self.key_heads is None:
            return replace(self, heads=self.heads // 2).affordable()
        return replace(self, length=self.length // 2).affordable()

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        if self.remark(device):
            return ()
        if self.softcap or self.packed:
            return (PLAIN,)
        return (*_GPU_KERNELS, PLAIN) if device.type == "cuda" else (SDPA, PLAIN)

    def remark(self, device: torch.device) -> str | None:
        if device.type == "cpu" and self.dropout_p and self.scores > _STOCK_CPU_SCORES:
            gibibytes = self.scores * self.dtype.itemsize / 2**30
            return f"no baseline: torch would hold several score matrices of {gibibytes:.0f} GiB"
        return None

    def operands(self, device: torch.device) -> Operands:
        rows = (self.batch, self.heads, self.queries)
        key_shape = (self.batch, self.key_heads or self.heads, self.length, self.head_size)
        inputs = {
            "query": self.normal(device, *rows, self.head_size),
            "key": self.normal(device, *key_shape),
            "value": self.normal(device, *key_shape),
        }
        if self.learned_bias:
            inputs["bias"] = self.normal(device, 1, self.heads, self.queries, self.length)
        if self.radius is not None:
            inputs["relative_bias"] = self.normal(device, self.heads, 2 * self.radius + 1)
        calls = _Calls(self, device)
        ours = calls.packed if self.packed else calls.dense
        forced = {name: partial(calls.forced_sdpa, kernel) for name, kernel in _GPU_KERNELS.items()}
        return Operands(
            inputs,
            self.normal(device, *rows, self.head_size) if self.trains else None,
            ours,
            calls.formula,
            partial(calls.find_kept, ours, inputs),
            {SDPA: calls.sdpa, **forced},
        )


class _Calls:
    """One workload in each contender's terms. Masks are built once, as layers share them."""

    def __init__(self, workload: Attention, device: torch.device) -> None:
        w = self.workload = workload
        self.device = device
        lengths = torch.tensor(w.key_lengths, device=device)
        self.is_real = torch.arange(w.length, device=device) < lengths[:, None]
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.mask = self.is_real[:, None, None] if w.padded else None
        self.slopes = 2 ** torch.linspace(-2, -8, w.heads, device=device) if w.alibi else None
        self.options: dict[str, Any] = {
            "causal": w.causal,
            "window": w.window,
            "alibi_slopes": self.slopes,
            "softcap": w.softcap,
            "dropout_p": w.dropout_p,
        }
        needs_more = w.padded or w.learned_bias or w.window or w.alibi or w.queries != w.length
        self.is_causal_alone = w.causal and not needs_more and w.radius is None
        self.additive_mask, self.ahead = cache(self._additive_mask), cache(self._ahead)
        self.term = "bias" if w.radius is None else "relative_bias"  # the one that is learned

    def dense(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        options: Any = self.options | {self.term: bias}
        return ff.attention(query, key, value, mask=self.mask, **options)

    def packed(
        self, query: Tensor, key: Tensor, value: Tensor, table: Tensor | None = None
    ) -> Tensor:
        q, k, v = (tensor.transpose(1, 2)[self.is_real] for tensor in (query, key, value))
        out = torch.zeros_like(query.transpose(1, 2))
        out[self.is_real] = ff.packed_attention(
            q, k, v, self.offsets, relative_bias=table, **self.options
        )
        return out.transpose(1, 2)

    def formula(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None = None,
        *,
        dropout: Dropout,
    ) -> Tensor:
        w = self.workload
        if w.key_heads:
            key, value = (t.repeat_interleave(w.heads // w.key_heads, 1) for t in (key, value))
        scores = (query * w.head_size**-0.5) @ key.mT
        if w.softcap:
            scores = w.softcap * torch.tanh(scores / w.softcap)
        for addend in (self._for_each_pair(bias), self.additive_mask(query.dtype)):
            if addend is not None:
                scores += addend
        out = dropout(scores.softmax(-1)) @ value
        return out * self.is_real[:, None, :, None] if w.packed else out

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        mask = None if self.is_causal_alone else self.additive_mask(query.dtype)
        if (bias := self._for_each_pair(bias)) is not None:
            mask = bias if mask is None else bias + mask
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            self.workload.dropout_p,
            self.is_causal_alone,
            enable_gqa=self.workload.key_heads is not None,
        )

    def forced_sdpa(self, kernel: SDPBackend, *inputs: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return self.sdpa(*inputs)

    def find_kept(
        self, ours: Function, inputs: dict[str, Tensor], seed: Callable[[], object]
    ) -> tuple[Tensor, int]:
        """With equal scores and one-hot values, a call shows the weights of `head_size` keys."""
        w = self.workload
        # Needing gradients, as the checked call does, keeps the choice of kernel the same.
        query, key, value, *bias = (torch.zeros_like(t).requires_grad_() for t in inputs.values())
        pieces = []
        for start in range(0, w.length, w.head_size):
            one_hot = value.detach().zero_()
            one_hot[:, :, start:].diagonal(dim1=2, dim2=3).fill_(1)
            seed()
            pieces.append(ours(query, key, value, *bias) != 0)
        kept = torch.cat(pieces, -1)[..., : w.length]

        mask = self.additive_mask(w.dtype)
        eligible = torch.ones_like(kept) if mask is None else mask.isfinite().expand_as(kept)
        if w.packed:
            eligible = eligible & self.is_real[:, None, :, None]
        return kept, int(eligible.sum())

    def _ahead(self) -> Tensor:
        w = self.workload
        positions = torch.arange(w.length - w.queries, w.length, device=self.device)
        return torch.arange(w.length, device=self.device) - positions[:, None]

    def _for_each_pair(self, bias: Tensor | None) -> Tensor | None:
        radius = self.workload.radius
        if bias is None or radius is None:
            return bias
        return F.embedding(radius + self.ahead().clamp(-radius, radius), bias.T).permute(2, 0, 1)

    def _additive_mask(self, dtype: torch.dtype) -> Tensor | None:
        """Padding, causality, the window and ALiBi as one term of the scores."""
        w = self.workload
        mask = torch.zeros((), dtype=torch.float64, device=self.device)
        if w.causal or w.window or w.alibi:
            ahead = self._ahead()
            left, right = w.window or (w.length, w.length)
            mask = mask.where((ahead >= -left) & (ahead <= (0 if w.causal else right)), -math.inf)
            if self.slopes is not None:
                mask = mask - self.slopes.double()[:, None, None] * ahead.abs()
        if self.mask is not None:
            mask = mask.where(self.mask, -math.inf)
        return mask.to(dtype) if mask.dim() else None
