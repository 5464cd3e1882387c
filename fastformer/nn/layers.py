"""torch's encoder and decoder layers on the block."""

import functools
from typing import Any

from torch import Tensor, nn

from fastformer.blocks import composed
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.blocks.run import run
from fastformer.blocks.spec import Attention, Block, FeedForward, Rate, Step, Weights
from fastformer.nn.attention import MultiheadAttention
from fastformer.nn.swapping import TORCH_BLOCKS, adopt
from fastformer.ops.arguments import check_tensors

_Masks = tuple[Any, Tensor | None, bool]  # the padding, the pair mask and the causal hint


def _block(norm_first: bool, *attentions: str) -> Block:
    bodies: list[Attention | FeedForward] = [
        Attention(
            (Weights(name, "in_proj_weight", "in_proj_bias"),),
            f"{name}.out_proj",
            f"{name}.head_dim",
            Rate(f"{name}.dropout", name),
            cross=name != "self_attn",
        )
        for name in attentions
    ]
    bodies.append(FeedForward("linear1", "activation", "linear2", "dropout"))
    place = "pre" if norm_first else "post"
    numbered = enumerate(bodies, 1)
    return Block(tuple(Step(b, dropout=f"dropout{n}", **{place: f"norm{n}"}) for n, b in numbered))


# Post-norm, and pre-norm.
_ENCODER = tuple(_block(first, "self_attn") for first in (False, True))
_DECODER = tuple(_block(first, "self_attn", "multihead_attn") for first in (False, True))


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """torch's module of this name, fused."""

    @functools.wraps(nn.TransformerEncoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self, FUSED_LAYERS)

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
        masks = src_key_padding_mask, src_mask, is_causal
        return _run(self, _ENCODER[1 if self.norm_first else 0], {"src": src}, masks)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """torch's module of this name, fused."""

    @functools.wraps(nn.TransformerDecoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self, FUSED_LAYERS)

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
        own = tgt_key_padding_mask, tgt_mask, tgt_is_causal
        other = memory_key_padding_mask, memory_mask, memory_is_causal
        block = _DECODER[1 if self.norm_first else 0]
        return _run(self, block, {"tgt": tgt, "memory": memory}, own, other)


FUSED_LAYERS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


def has_own_blocks(layer: nn.Module, stock: type) -> bool:
    """Whether it overrides one of the methods that torch's `forward` is made of."""
    for name in TORCH_BLOCKS:
        if name in layer.__dict__ or getattr(type(layer), name, None) is not getattr(
            stock, name, None
        ):
            return True
    return False


def is_fused_attention(module: Any) -> bool:
    """Whether it is our module, and attends to just the keys that it is given."""
    return type(module).forward is MultiheadAttention.forward and not module.adds_keys


def _run(layer: Any, block: Block, inputs: dict[str, Tensor], *masks: _Masks) -> Tensor:
    """`inputs` are the tokens and any memory, and `masks` those of the attention to each."""
    sources = list(inputs.values())
    modules = [layer.self_attn, layer.multihead_attn] if len(masks) == 2 else [layer.self_attn]
    x = sources[0]

    def call(body: Attention, query: Tensor) -> Tensor:
        place = 1 if body.cross else 0  # torch 2.11 cannot trace an index that is a bool
        source, (padding, mask, hint) = sources[-1] if body.cross else query, masks[place]
        options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": hint}
        return modules[place](query, source, source, need_weights=False, **options)[0]

    layouts = []
    for module, source, own in zip(modules, sources, masks, strict=True):
        is_usual = isinstance(source, Tensor) and source.dim() == x.dim() in (2, 3)
        if not (
            is_usual and is_fused_attention(module) and module.batch_first == modules[0].batch_first
        ):
            check_tensors(inputs, {})
            return composed.run(block, layer, x, None, Context(Layout(0, 0), call_attention=call))
        layouts.append(module.layouts(x, source, *own).keys)
    memory, keys = (sources[1], layouts[1]) if len(masks) == 2 else (None, None)
    return run(block, layer, x, Context(layouts[0], memory, keys, call_attention=call))
