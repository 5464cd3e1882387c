"""`MultiheadAttention` on the fused attention kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.nn import fusion
from fastformer.nn.packing import Packing, attend
from fastformer.ops.arguments import check_shape, check_tensors


class MultiheadAttention(nn.MultiheadAttention):
    """torch's module of this name. Pass `need_weights=False`, or the weights have to be built."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if getattr(query, "is_nested", False):  # as a stock encoder passes in inference
            options = need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, key_padding_mask, *options)
        self._check_inputs(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, so it needs attn_mask too")
        # Where torch takes the hint on trust; elsewhere it obeys the mask.
        trusted = is_causal and key_padding_mask is None and not need_weights
        causal = trusted or (is_causal and is_causal_mask(attn_mask))
        heads = [
            t.unflatten(-1, (self.num_heads, self.head_dim))
            for t in self._project(query, key, value)
        ]
        settings: dict[str, Any] = {
            "return_weights": need_weights,
            "dropout_p": self.dropout * self.training,
        }

        if isinstance(key_padding_mask, Packing):
            batch, length = key_padding_mask.real.shape
            mask, bias = _split(self._pair_mask(attn_mask, batch, length, length), heads[0].dtype)
            masks: dict[str, Any] = {"causal": True} if causal else {"mask": mask, "bias": bias}
            query, key, value = heads
            out, weights = key_padding_mask.attend(query, key, value, **masks, **settings)
        else:
            out, weights = self._attend(
                heads, key_padding_mask, attn_mask, causal, trusted, settings
            )
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return fusion.project(out.flatten(-2), self.out_proj), weights

    @property
    def adds_keys(self) -> bool:
        return self.bias_k is not None or self.add_zero_attn

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        inputs = {"query": query, "key": key, "value": value}
        check_tensors(inputs, {})
        if query.dim() not in (2, 3):
            raise ValueError(f"query must have 2 or 3 axes, not shape {list(query.shape)}")
        widths = self.embed_dim, self.kdim, self.vdim
        for (name, tensor), width in zip(inputs.items(), widths, strict=True):
            if tensor.dim() != query.dim() or tensor.shape[-1] != width:
                raise ValueError(
                    f"{name} must have {query.dim()} axes, the last of size {width}, "
                    f"not shape {list(tensor.shape)}"
                )
        check_shape("value", value, (*key.shape[:-1], self.vdim), "a row for each row of key")

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Inputs that are the same tensor share one product."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is not None and query is key and key is value:
            return list(fusion.apply_weights(query, weight, bias).chunk(3, -1))
        width = self.embed_dim
        shared = weight is not None and key is value
        sizes = [width, 2 * width] if shared else [width] * 3
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if weight is None else weight.split(sizes)
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        inputs = (query, key, value)[: len(sizes)]
        products = [fusion.apply_weights(*a) for a in zip(inputs, weights, biases, strict=True)]
        return [products[0], *products[1].chunk(2, -1)] if shared else products

    def _attend(
        self,
        heads: list[Tensor],
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        causal: bool,
        trusted: bool,
        settings: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        """`heads` and the output are [..., H, D], with the leading axes of the inputs."""
        batched = heads[0].dim() == 4
        order = (0, 2, 1, 3) if self.batch_first or not batched else (1, 2, 0, 3)
        query, key, value = ((t if batched else t[None]).permute(order) for t in heads)
        batch, query_length, key_length = query.shape[0], query.shape[2], key.shape[2]

        pairs = self._pair_mask(attn_mask, batch, query_length, key_length)
        keys = None
        if key_padding_mask is not None:
            check_mask("key_padding_mask", key_padding_mask)
            shape = (batch, key_length) if batched else (key_length,)
            check_shape("key_padding_mask", key_padding_mask, shape, "an entry for each key")
            keys = key_padding_mask.reshape(batch, 1, 1, key_length)
        if self.adds_keys:
            key, value = self._add_key(key, self.bias_k), self._add_key(value, self.bias_v)
            added = (0, key.shape[2] - key_length)
            pairs, keys = (None if m is None else F.pad(m, added) for m in (pairs, keys))
        if causal and key.shape[2] == query_length and not self.adds_keys:
            pairs = None
        else:
            if trusted:  # torch aligns causality top-left
                pairs = query.new_ones((query_length, key.shape[2]), dtype=torch.bool).triu(1)
            causal = False

        (mask, bias), (key_mask, key_bias) = _split(pairs, query.dtype), _split(keys, query.dtype)
        if key_mask is not None:
            mask = key_mask if mask is None else mask & key_mask
        if key_bias is not None:
            bias = key_bias if bias is None else bias + key_bias
        out, weights = attend(query, key, value, mask=mask, bias=bias, causal=causal, **settings)
        if not batched:
            return out[0].transpose(0, 1), None if weights is None else weights[0]
        return out.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)), weights

    def _pair_mask(
        self, attn_mask: Tensor | None, batch: int, query_length: int, key_length: int
    ) -> Tensor | None:
        if attn_mask is None:
            return None
        check_mask("attn_mask", attn_mask)
        if attn_mask.dim() != 3:
            check_shape("attn_mask", attn_mask, (query_length, key_length), "queries, keys")
            return attn_mask
        shape = (batch * self.num_heads, query_length, key_length)
        check_shape("attn_mask", attn_mask, shape, "batch × heads, queries, keys")
        return attn_mask.unflatten(0, (batch, self.num_heads))

    def _add_key(self, rows: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            learned = learned.to(rows.dtype).view(1, self.num_heads, 1, self.head_dim)
            rows = torch.cat([rows, learned.expand(rows.shape[0], -1, -1, -1)], 2)
        return F.pad(rows, (0, 0, 0, 1)) if self.add_zero_attn else rows


def check_mask(name: str, mask: Tensor) -> None:
    check_tensors({name: mask}, {})
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating-point, not {mask.dtype}")


def is_causal_mask(mask: Any) -> bool:
    """False wherever looking would synchronise or break a trace: the mask itself then serves."""
    if type(mask) is not Tensor or not mask.is_cpu or mask.dim() != 2 or mask.requires_grad:
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    blocked = -math.inf if mask.is_floating_point() else True
    return torch.equal(mask, torch.full_like(mask, blocked).triu_(1))


def _split(mask: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """A module's mask, which blocks on True or is added, as `attention`'s mask and bias."""
    if mask is None:
        return None, None
    if mask.dtype == torch.bool:
        return ~mask, None
    return None, mask if mask.dtype == dtype else mask.float()
