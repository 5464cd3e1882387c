"""Encoder and decoder layers whose residuals, norms and feed-forward nets are fused."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastformer.nn import fusion
from fastformer.nn.attention import MultiheadAttention
from fastformer.nn.swapping import TORCH_BLOCKS
from fastformer.ops.arguments import check_tensors

# A function of the stream, the dropout on its result, and the norm that belongs to it.
Block = tuple[Callable[[Tensor], Tensor], nn.Module, nn.Module]


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """torch's module of this name, fused."""

    @functools.wraps(nn.TransformerEncoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attn.__class__ = MultiheadAttention

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Tensor:
        # A stock encoder passes nested tensors in inference.
        if getattr(src, "is_nested", False) or has_own_blocks(self, nn.TransformerEncoderLayer):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        check_tensors({"src": src}, {})
        attend = _attention(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        blocks: list[Block] = [
            (attend, self.dropout1, self.norm1),
            (_feed_forward(self), self.dropout2, self.norm2),
        ]
        return _run(src, blocks, self.norm_first)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """torch's module of this name, fused."""

    @functools.wraps(nn.TransformerDecoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attn.__class__ = self.multihead_attn.__class__ = MultiheadAttention

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if has_own_blocks(self, nn.TransformerDecoderLayer):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        check_tensors({"tgt": tgt, "memory": memory}, {})
        attend = _attention(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attention(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        blocks: list[Block] = [
            (attend, self.dropout1, self.norm1),
            (recall, self.dropout2, self.norm2),
            (_feed_forward(self), self.dropout3, self.norm3),
        ]
        return _run(tgt, blocks, self.norm_first)


def has_own_blocks(layer: nn.Module, stock: type) -> bool:
    """Whether it overrides one of the methods that torch's `forward` is made of."""
    return any(
        name in layer.__dict__ or getattr(type(layer), name, None) is not getattr(stock, name, None)
        for name in TORCH_BLOCKS
    )


def _attention(
    module: nn.Module, memory: Tensor | None, mask: Tensor | None, padding: Any, is_causal: bool
) -> Callable[[Tensor], Tensor]:
    options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}

    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return module(x, source, source, need_weights=False, **options)[0]

    return attend


def _feed_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    parts = layer.linear1, layer.activation, layer.dropout, layer.linear2
    return lambda x: fusion.expand_and_contract(x, *parts)


def _run(x: Tensor, blocks: list[Block], norm_first: bool) -> Tensor:
    if not norm_first:
        for function, dropout, norm in blocks:
            x = fusion.add_and_normalize(function(x), dropout, x, norm)
        return x
    # Each block's residual is fused with the norm of the next.
    functions, dropouts, norms = zip(*blocks, strict=True)
    normalized = norms[0](x)
    for function, dropout, norm in zip(functions[:-1], dropouts[:-1], norms[1:], strict=True):
        normalized, x = fusion.add_and_normalize(function(normalized), dropout, x, norm, True)
    return fusion.add(functions[-1](normalized), dropouts[-1], x)
