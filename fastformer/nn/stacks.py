"""Stacks of fused layers, and the encoder-decoder made of two of them."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastformer.blocks.examples import descendants, per_example_tool
from fastformer.blocks.layout import Cross, Layout, warn_not_packed
from fastformer.nn.attention import check_mask, is_causal_mask
from fastformer.nn.layers import (
    FUSED_LAYERS,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    has_own_blocks,
    is_fused_attention,
)
from fastformer.nn.restoring import restore_for_scripting
from fastformer.nn.swapping import adopt
from fastformer.ops import fixed_size
from fastformer.ops.arguments import check_shape, check_tensors
from fastformer.ops.errors import BadModuleValue
from fastformer.ops.exporting import is_exporting

# The mildest additive value in use for "masked". Its weight underflows to zero even in float64.
_MASKED = -1e4


class TransformerEncoder(nn.TransformerEncoder):
    """torch's module of this name, fused. Inference takes the same path as training."""

    skip_padding = False

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm, False, mask_check)
        self.enable_nested_tensor = enable_nested_tensor
        adopt(self, FUSED_CLASSES)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        may_pack = self.skip_padding and src_key_padding_mask is not None and not is_exporting()
        if not _all_fused(self.layers, TransformerEncoderLayer, nn.TransformerEncoderLayer):
            if may_pack:
                warn_not_packed("a layer has its own forward")
            return super().forward(src, mask, src_key_padding_mask, is_causal)

        is_causal = is_causal_mask(mask) if is_causal is None else is_causal
        x, padding = src, src_key_padding_mask
        packer = _Packer.of(self.layers, "self_attn") if may_pack else None
        if packer is not None:
            x, padding = packer.pack("src", src, padding)
        for layer in self.layers:
            x = layer(x, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
        x = x if self.norm is None else self.norm(x)
        return x if packer is None else packer.unpack(x, padding, src)


class TransformerDecoder(nn.TransformerDecoder):
    """torch's module of this name, fused."""

    skip_padding = False

    @functools.wraps(nn.TransformerDecoder.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self, FUSED_CLASSES)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        may_pack = self.skip_padding and tgt_key_padding_mask is not None and not is_exporting()
        packer = None
        if _all_fused(self.layers, TransformerDecoderLayer, nn.TransformerDecoderLayer):
            tgt_is_causal = is_causal_mask(tgt_mask) if tgt_is_causal is None else tgt_is_causal
            packer = _Packer.of(self.layers, "self_attn", "multihead_attn") if may_pack else None
        elif may_pack:
            warn_not_packed("a layer has its own forward")
        if packer is None:
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

        x, queries = packer.pack("tgt", tgt, tgt_key_padding_mask)
        memory, keys = packer.pack("memory", memory, memory_key_padding_mask)
        if keys.batch != queries.batch:
            raise BadModuleValue(f"memory has batch size {keys.batch}, but tgt has {queries.batch}")
        for layer in self.layers:
            x = layer(
                x,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=queries,
                memory_key_padding_mask=Cross(queries, keys),
                tgt_is_causal=tgt_is_causal,
                memory_is_causal=memory_is_causal,
            )
        return packer.unpack(x if self.norm is None else self.norm(x), queries, tgt)


class _Packer(NamedTuple):
    """Takes a stack's inputs to [tokens, width], and its output back."""

    batch_first: bool

    @staticmethod
    def of(layers: nn.ModuleList, *attentions: str) -> "_Packer | None":
        modules = [getattr(layer, name) for layer in layers for name in attentions]
        modules = [getattr(m, "base_layer", m) for m in modules]  # peft hands every argument on
        if not modules or not all(map(is_fused_attention, modules)):
            warn_not_packed("a layer has its own attention")
            return None
        if not torch.compiler.is_compiling() and (reason := per_example_tool(descendants(layers))):
            warn_not_packed(reason)
            return None
        return _Packer(modules[0].batch_first)

    def pack(self, name: str, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Any]:
        mask_name = f"{name}_key_padding_mask"
        check_tensors({name: x}, {mask_name: padding})
        if x.dim() not in (2, 3):
            raise BadModuleValue(f"{name} must have 2 or 3 axes, not shape {list(x.shape)}")
        padded = self._by_batch(x)
        slots = padded.shape[:2]
        if padding is None:
            return padded.flatten(0, 1), Layout.full(slots[0], slots[1], x.device)
        check_mask(mask_name, padding)
        shape = slots if x.dim() == 3 else slots[1:]
        check_shape(mask_name, padding, shape, f"an entry for each token of {name}", BadModuleValue)
        padding = padding.reshape(slots)
        real = ~padding if padding.dtype == torch.bool else ~(padding <= _MASKED)
        layout = Layout.packed(real)
        if padding.dtype != torch.bool:  # other entries weigh real tokens, unless they are zero
            can_look = not (padding.requires_grad or torch.compiler.is_compiling())
            if not (
                can_look
                and fixed_size.holds("no weights in its mask", ~padding.where(real, 0).any())
            ):
                layout = layout.restricted(padding[:, None, None].float())
        return layout.pack(padded), layout

    def unpack(self, x: Tensor, layout: Any, like: Tensor) -> Tensor:
        x = layout.unpack(x)
        return x[0] if like.dim() == 2 else self._by_batch(x).contiguous()

    def _by_batch(self, x: Tensor) -> Tensor:
        return x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)


class Transformer(nn.Transformer):
    """torch's module of this name, fused. So are torch's modules in a custom encoder or decoder."""

    @functools.wraps(nn.Transformer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():  # about an inference path that is never taken here
            warnings.filterwarnings("ignore", "enable_nested_tensor is True")
            super().__init__(*args, **kwargs)
        adopt(self, FUSED_CLASSES)


FUSED_CLASSES = FUSED_LAYERS | {
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
    nn.Transformer: Transformer,
}
for _twin in FUSED_CLASSES.values():
    _twin.__prepare_scriptable__ = restore_for_scripting  # type: ignore[union-attr]


def _all_fused(layers: nn.ModuleList, fused: Any, stock: type) -> bool:
    """Any other layer gets its masks and its causal hint exactly as torch's stack passes them."""
    return all(
        type(layer).forward is fused.forward
        and "forward" not in layer.__dict__
        and not has_own_blocks(layer, stock)
        for layer in layers
    )
