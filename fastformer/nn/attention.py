"""`MultiheadAttention` on the fused attention kernels."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.backends.tuples import replaced
from fastformer.blocks import leaves
from fastformer.blocks.layout import Cross, Layout
from fastformer.nn.swapping import adopt
from fastformer.ops import fixed_size
from fastformer.ops.arguments import check_shape, check_tensors
from fastformer.ops.checking import watcher
from fastformer.ops.errors import BadModuleType, BadModuleValue
from fastformer.ops.linear import linear


class MultiheadAttention(nn.MultiheadAttention):
    """torch's module of this name. Pass `need_weights=False`, or the weights have to be built."""

    @functools.wraps(nn.MultiheadAttention.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self, {nn.MultiheadAttention: MultiheadAttention})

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
        queries, keys = self.layouts(
            query, key, key_padding_mask, attn_mask, is_causal, need_weights
        )
        unbatched = query.dim() == 2 and queries.cu_seqlens is None
        query, key, value = (
            leaves.split_heads(t[None] if unbatched else t, self.head_dim)
            for t in self._project(query, key, value)
        )
        if self.adds_keys:
            key, value = (
                self._add_key(key, self.bias_k, keys),
                self._add_key(value, self.bias_v, keys),
            )
        dropout_p = self.dropout * self.training
        out, weights = queries.attend(query, key, value, keys, need_weights, dropout_p=dropout_p)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if unbatched:
            out, weights = out[0], None if weights is None else weights[0]
        return leaves.project(out.flatten(-2), self.out_proj), weights

    def layouts(
        self,
        query: Tensor,
        key: Tensor,
        padding: Tensor | Layout | Cross | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        need_weights: bool = False,
    ) -> Cross:
        """What a call's masks say. A stack that packs passes layouts in the place of `padding`."""
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, so it needs attn_mask too")
        if isinstance(padding, Layout):
            queries = keys = padding
        elif isinstance(padding, Cross):
            queries, keys = padding
        else:
            queries, keys = self._padded(query), self._padded(key)
            if padding is not None:
                check_mask("key_padding_mask", padding)
                shape = (keys.batch, keys.length) if key.dim() == 3 else (keys.length,)
                check_shape(
                    "key_padding_mask", padding, shape, "an entry for each key", BadModuleValue
                )
                keys = keys.restricted(allowing(padding.reshape(keys.batch, 1, 1, keys.length)))

        added = (self.bias_k is not None) + self.add_zero_attn
        # Where torch takes the hint on trust. Elsewhere it obeys the mask, which only a CPU can
        # compare with the hint for free.
        trusted = is_causal and padding is None and not need_weights
        if attn_mask is not None:
            pairs = self._pair_mask(attn_mask, queries.batch, queries.length, keys.length)
            is_square = queries.length == keys.length and not (added or isinstance(padding, Cross))
            if is_causal and is_square and (trusted or not pairs.is_cpu or is_causal_mask(pairs)):
                keys = replaced(keys, causal=True)
            elif not trusted:
                keys = keys.restricted(allowing(pairs))
        if added:
            mask = None if keys.mask is None else F.pad(keys.mask, (0, added), value=True)
            bias = None if keys.bias is None else F.pad(keys.bias, (0, added))
            keys = replaced(keys, length=keys.length + added, mask=mask, bias=bias)
        if trusted and not keys.causal:  # torch aligns causality top-left
            keys = keys.restricted(
                query.new_ones((queries.length, keys.length), dtype=torch.bool).tril()
            )
        return Cross(queries, keys)

    @property
    def adds_keys(self) -> bool:
        return self.bias_k is not None or self.add_zero_attn

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        inputs = {"query": query, "key": key, "value": value}
        check_tensors(inputs, {})
        if query.dim() not in (2, 3):
            raise BadModuleValue(f"query must have 2 or 3 axes, not shape {list(query.shape)}")
        widths = self.embed_dim, self.kdim, self.vdim
        for (name, tensor), width in zip(inputs.items(), widths, strict=True):
            if tensor.dim() != query.dim() or tensor.shape[-1] != width:
                raise BadModuleValue(
                    f"{name} must have {query.dim()} axes, the last of size {width}, "
                    f"not shape {list(tensor.shape)}"
                )
        check_shape(
            "value",
            value,
            (*key.shape[:-1], self.vdim),
            "a row for each row of key",
            BadModuleValue,
        )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Inputs that are the same tensor share one product."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is not None and query is key and key is value:
            return list(linear(query, weight, bias).chunk(3, -1))
        width = self.embed_dim
        shared = weight is not None and key is value
        sizes = [width, 2 * width] if shared else [width] * 3
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if weight is None else weight.split(sizes)
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        inputs = (query, key, value)[: len(sizes)]
        products = [linear(*a) for a in zip(inputs, weights, biases, strict=True)]
        return [products[0], *products[1].chunk(2, -1)] if shared else products

    def _padded(self, tokens: Tensor) -> Layout:
        if tokens.dim() == 2:
            return Layout(1, tokens.shape[0])
        if self.batch_first:
            return Layout(tokens.shape[0], tokens.shape[1])
        return Layout(tokens.shape[1], tokens.shape[0], time_major=True)

    def _pair_mask(
        self, attn_mask: Tensor, batch: int, query_length: int, key_length: int
    ) -> Tensor:
        check_mask("attn_mask", attn_mask)
        if attn_mask.dim() != 3:
            check_shape(
                "attn_mask", attn_mask, (query_length, key_length), "queries, keys", BadModuleValue
            )
            return attn_mask
        shape = (batch * self.num_heads, query_length, key_length)
        check_shape("attn_mask", attn_mask, shape, "batch × heads, queries, keys", BadModuleValue)
        return attn_mask.view(batch, self.num_heads, query_length, key_length)

    def _add_key(self, rows: Tensor, learned: Tensor | None, layout: Layout) -> Tensor:
        axis = 0 if layout.time_major else 1
        one = (*rows.shape[:axis], 1, *rows.shape[axis + 1 :])
        added = [] if learned is None else [learned.to(rows.dtype).view(rows.shape[2:]).expand(one)]
        return torch.cat([rows, *added, *[rows.new_zeros(one)] * self.add_zero_attn], axis)


def check_mask(name: str, mask: Tensor) -> None:
    check_tensors({name: mask}, {})
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise BadModuleType(f"{name} must be boolean or floating-point, not {mask.dtype}")


def allowing(mask: Tensor) -> Tensor:
    """A module's mask, which blocks on True or is added, as a layout takes it."""
    return ~mask if mask.dtype == torch.bool else mask


def is_causal_mask(mask: Any) -> bool:
    """False wherever looking would break a trace or a capture: the mask itself then serves."""
    if type(mask) is not Tensor or mask.dim() != 2 or mask.requires_grad or mask.is_meta:
        return False
    if watcher() == "transform" or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    blocked = -math.inf if mask.is_floating_point() else True
    is_causal = (mask == torch.full_like(mask, blocked).triu_(1)).all()
    return fixed_size.holds("a causal mask", is_causal)
