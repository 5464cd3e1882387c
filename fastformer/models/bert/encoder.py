"""BERT's embeddings and layers, on packed tokens: the rows of one matrix, with no padding.

Submodules have Hugging Face's names, so state_dicts and LoRA's target names carry over.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.blocks.bert import bert_block
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.blocks.run import run
from fastformer.models.bert.config import ACTIVATIONS, BertConfig
from fastformer.ops.fixed_size import places_of

_WHOLE = bert_block("head_size", "attention.self.dropout")
# Some tokens attend to all, which is cross-attention with the same weights.
_SELECTED = bert_block("head_size", "attention.self.dropout", cross=True)


class Selection(NamedTuple):
    """The packed tokens that a head reads. The last layer need compute no others."""

    rows: Tensor
    layout: Layout

    @staticmethod
    def of_first_tokens(layout: Layout) -> "Selection":
        rows = starts(layout)
        one_each = torch.arange(layout.batch + 1, dtype=rows.dtype, device=rows.device)
        return Selection(rows, Layout.flattened(one_each, 1))

    @staticmethod
    def of(layout: Layout, wanted: Tensor) -> "Selection":
        """`wanted` is boolean [tokens]."""
        before = F.pad(wanted.cumsum(0, dtype=torch.int32), (1, 0))[layout.cu_seqlens]
        return Selection(places_of(wanted), Layout.flattened(before, layout.length))


def starts(layout: Layout) -> Tensor:
    """The row of each sequence's first token."""
    assert layout.cu_seqlens is not None
    return layout.cu_seqlens[:-1]


def group(**modules: nn.Module) -> Any:
    """A level of the checkpoint's names that computes nothing itself."""
    return nn.ModuleDict(modules)


def layer_norm(config: BertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)


class Inputs(NamedTuple):
    """A model's arguments, still padded."""

    input_ids: Tensor | None
    attention_mask: Tensor | None
    token_type_ids: Tensor | None
    position_ids: Tensor | None
    inputs_embeds: Tensor | None

    def shape(self, axes: tuple[str, ...], labels: Tensor | None = None) -> torch.Size:
        """That of the tokens, which every argument is held to."""
        name, tokens = self._tokens()
        embedded = self.input_ids is None
        shape = tokens.shape[: len(axes)]
        if tokens.dim() != len(axes) + embedded or shape[-1] == 0:
            expected = ", ".join((*axes, "width") if embedded else axes)
            raise ValueError(f"{name} must be [{expected}], not {list(tokens.shape)}")
        positions = self.position_ids
        is_for_every_row = positions is not None and positions.shape in (shape[-1:], (1, shape[-1]))
        for other, tensor in (
            ("attention_mask", self.attention_mask),
            ("token_type_ids", self.token_type_ids),
            ("position_ids", None if is_for_every_row else positions),
            ("labels", labels),
        ):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(
                    f"{other} must have the shape of {name}, {list(shape)}, "
                    f"not {list(tensor.shape)}"
                )
        return shape

    def layout(self, labels: Tensor | None = None) -> Layout:
        """`labels`, if there is one for each token, are only checked."""
        batch, length = self.shape(("batch", "length"), labels)
        if self.attention_mask is None:
            return Layout.full(batch, length, self._tokens()[1].device)
        real = self.attention_mask != 0
        real[:, 0] |= ~real.any(1)  # the pooler reads a first token from every row
        return Layout.packed(real)

    def _tokens(self) -> tuple[str, Tensor]:
        if self.input_ids is not None and self.inputs_embeds is None:
            return "input_ids", self.input_ids
        if self.inputs_embeds is not None and self.input_ids is None:
            return "inputs_embeds", self.inputs_embeds
        raise ValueError("pass exactly one of input_ids and inputs_embeds")


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = layer_norm(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.limit = config.max_position_embeddings

    def forward(self, inputs: Inputs, layout: Layout) -> Tensor:
        length = layout.length
        if inputs.position_ids is not None:
            places = layout.pack(inputs.position_ids.expand(layout.batch, length))
            can_look = places.is_cpu and not torch.compiler.is_compiling()  # with no waiting
            if can_look and len(wrong := places[(places < 0) | (places >= self.limit)]):
                raise IndexError(f"position_ids holds {int(wrong[0])}, outside 0..{self.limit - 1}")
        elif length > self.limit:
            raise ValueError(f"the input has {length} positions, and the model only {self.limit}")
        else:
            places = layout.slots()[1] % length
        if inputs.input_ids is not None:
            words = self.word_embeddings(layout.pack(inputs.input_ids))
        else:
            assert inputs.inputs_embeds is not None
            words = layout.pack(inputs.inputs_embeds)
        types = inputs.token_type_ids
        types = torch.zeros_like(places) if types is None else layout.pack(types)
        positions = self.position_embeddings(places)
        if words.shape[1] != positions.shape[1]:
            raise ValueError(f"inputs_embeds must have the model's width, {positions.shape[1]}")
        words = words + self.token_type_embeddings(types)
        embedded = leaves.add_and_normalize(words, None, positions, self.LayerNorm)
        return leaves.add(embedded, self.dropout, None)


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, wide = config.hidden_size, config.intermediate_size

        def output(inputs: int) -> Any:
            dense, dropout = nn.Linear(inputs, width), nn.Dropout(config.hidden_dropout_prob)
            return group(dense=dense, LayerNorm=layer_norm(config), dropout=dropout)

        projections = {name: nn.Linear(width, width) for name in ("query", "key", "value")}
        heads = group(**projections, dropout=nn.Dropout(config.attention_probs_dropout_prob))
        self.attention = group(self=heads, output=output(width))
        activation = ACTIVATIONS[config.hidden_act]()
        self.intermediate = group(dense=nn.Linear(width, wide), intermediate_act_fn=activation)
        self.output = output(wide)
        self.head_size = width // config.num_attention_heads

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        selection: Selection | None = None,
        weights: list[Tensor] | None = None,
    ) -> Tensor:
        """[tokens, width] to the same, or to the selected rows. `weights` gains the attention's."""
        if selection is None:
            return run(_WHOLE, self, x, Context(layout, weights=weights))
        selected = x.index_select(0, selection.rows)
        return run(_SELECTED, self, selected, Context(selection.layout, x, layout))
