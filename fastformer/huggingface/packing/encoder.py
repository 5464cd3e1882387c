"""The BERT family's encoder, which packs by itself where no probe can run.

That is inside a compiled graph, and in pickles of release 0.1.0, whose models have no wrapper. Its
layers are known, so they need no proof.
"""

from typing import Any

from torch import Tensor, nn

from fastformer.blocks.examples import per_example_tool
from fastformer.blocks.layout import Layout, warn_not_packed
from fastformer.huggingface.internals import attention_implementation, recorded_outputs
from fastformer.huggingface.masks import padding_of
from fastformer.huggingface.packing.kept import Reads, kept_positions
from fastformer.huggingface.support import NAME
from fastformer.ops.exporting import is_exporting

READS = "_fastformer_reads"  # the keyword under which a compiled model hands its `Reads` down


class Encoder(nn.Module):
    skip_padding = False  # true only where no wrapper decides

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        reads, layout = kwargs.pop(READS, None), None
        if reads is not None or self.skip_padding:
            layout = self._layout(hidden_states, attention_mask, reads)
        if layout is None:
            return super().forward(hidden_states, attention_mask, *args, **kwargs)

        recorded = recorded_outputs().get("hidden_states", [])
        start = len(recorded)
        outputs = super().forward(layout.pack(hidden_states)[None], layout, *args, **kwargs)
        outputs.last_hidden_state = layout.unpack(outputs.last_hidden_state[0])
        recorded[start:] = [None if h is None else layout.unpack(h[0]) for h in recorded[start:]]
        return outputs

    def _layout(self, x: Tensor, mask: Tensor | None, reads: Reads | None) -> Layout | None:
        if mask is None or is_exporting():
            return None
        layers: Any = self.layer
        if not all(_takes_packed_tokens(layer) for layer in layers):
            warn_not_packed("a layer is a decoder's, is chunked, is eager or has its own forward")
        elif tool := per_example_tool(layers.modules()):
            warn_not_packed(tool)
        elif (found := padding_of(mask)) is None or found[1] or mask.shape[3] != x.shape[1]:
            warn_not_packed("attention_mask does more than remove padding")
        else:
            real = found[0].expand(x.shape[:2])
            kept = None if reads is None else kept_positions(real, reads, False, False)
            if kept is None:
                return Layout.packed(real)
            return Layout.packed(kept[0]).restricted(real[:, None, None])
        return None


def _takes_packed_tokens(layer: Any) -> bool:
    if not _has_stock_forward(layer) or getattr(layer, "is_decoder", False):
        return False
    attention = getattr(layer.attention, "self", layer.attention)
    if not _has_stock_forward(attention) or attention.config.chunk_size_feed_forward:
        return False
    return attention_implementation(attention.config) == NAME


def _has_stock_forward(module: Any) -> bool:
    return type(module).forward.__module__.startswith("transformers.")
