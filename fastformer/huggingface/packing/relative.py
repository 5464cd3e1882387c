"""Attention whose position terms depend on the distance between tokens alone."""

import inspect
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.blocks.layout import Cross, Layout
from fastformer.huggingface.packing.own_attention import OwnAttention


class T5Attention(nn.Module):
    """The stock module would compute a bias for every pair of packed tokens."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def forward(
        self,
        hidden_states: Tensor,
        mask: Any = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if position_bias is None and isinstance(mask, (Layout, Cross)):
            if isinstance(mask, Layout) and self.has_relative_attention_bias:
                reach = mask.length - 1  # one query, with that many keys on either side
                row = self.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)
                position_bias = row[0, :, 0]
            else:
                position_bias = hidden_states.new_empty(0, 0)  # no bias; None would build one
        return super().forward(
            hidden_states, mask, key_value_states, position_bias, *args, **kwargs
        )


def is_t5(module: nn.Module) -> bool:
    names = list(inspect.signature(module.forward).parameters)
    expected = ["hidden_states", "mask", "key_value_states", "position_bias"]
    return names[:4] == expected


class MPNetAttention(OwnAttention):
    takes_relative_bias = True

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_bias: Tensor | None = None,
        output_attentions: bool = False,
        **kwargs: Any,
    ) -> Any:
        if position_bias is None or position_bias.ndim != 2:
            arguments = hidden_states, attention_mask, position_bias, output_attentions
            return super().forward(*arguments, **kwargs)
        projected = leaves.project_each(hidden_states, self.q, self.k, self.v)
        out, weights = attention_mask.layout.attend(
            *(t.unflatten(-1, (-1, self.attention_head_size)) for t in projected),
            return_weights=bool(output_attentions),
            relative_bias=position_bias,
            dropout_p=self.dropout.p if self.dropout.training else 0.0,
        )
        out = leaves.project(out.flatten(-2), self.o)
        return (out, weights) if output_attentions else (out,)


class DebertaAttention(OwnAttention):
    """The stock module projects and scores 512 distances, however short the batch is."""

    def _attend_padded(self, layout: Layout, *args: Any, **kwargs: Any) -> Any:
        table, length = kwargs.get("rel_embeddings"), layout.length
        buckets = self.position_buckets if table is not None else 0
        # Beyond half of the buckets, a bucket is no longer a distance.
        if table is not None and length < (buckets // 2 if buckets > 0 else self.pos_ebd_size):
            middle = self.pos_ebd_size
            kwargs["rel_embeddings"] = table[middle - length : middle + length]
            vars(self)["pos_ebd_size"] = length
        return super()._attend_padded(layout, *args, **kwargs)


_TWINS: dict[str, type] = {
    "mpnet.modeling_mpnet.MPNetSelfAttention": MPNetAttention,
    "deberta_v2.modeling_deberta_v2.DisentangledSelfAttention": DebertaAttention,
}


def twin_of(module: nn.Module) -> type | None:
    """For attention that ignores transformers' interface. A subclass has none."""
    path = f"{type(module).__module__}.{type(module).__qualname__}"
    return _TWINS.get(path.removeprefix("transformers.models."))
