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
        return Selection(wanted.nonzero()[:, 0], Layout.flattened(before, layout.length))


def starts(layout: Layout) -> Tensor:
    """The row of each sequence's first token."""
    assert layout.cu_seqlens is not None
    return layout.cu_seqlens[:-1]


def group(**modules: nn.Module) -> Any:
    """A level of the checkpoint's names that computes nothing itself."""
    return nn.ModuleDict(modules)


def layer_norm(config: BertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)


def check_per_token(name: str, tensor: Tensor | None, input_ids: Tensor) -> None:
    if tensor is not None and tensor.shape != input_ids.shape:
        raise ValueError(
            f"{name} must have the shape of input_ids, {list(input_ids.shape)}, "
            f"not {list(tensor.shape)}"
        )


def find_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Layout:
    if input_ids.dim() != 2 or input_ids.shape[1] == 0:
        raise ValueError(f"input_ids must be [batch, length], not {list(input_ids.shape)}")
    check_per_token("attention_mask", attention_mask, input_ids)
    if attention_mask is None:
        return Layout.full(input_ids.shape[0], input_ids.shape[1], input_ids.device)
    real = attention_mask != 0
    real[:, 0] |= ~real.any(1)  # the pooler reads a first token from every row
    return Layout.packed(real)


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

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None, layout: Layout) -> Tensor:
        check_per_token("token_type_ids", token_type_ids, input_ids)
        length = input_ids.shape[1]
        if length > self.limit:
            raise ValueError(f"input_ids has {length} positions, and the model only {self.limit}")
        ids = layout.pack(input_ids)
        types = torch.zeros_like(ids) if token_type_ids is None else layout.pack(token_type_ids)
        words = self.word_embeddings(ids) + self.token_type_embeddings(types)
        positions = self.position_embeddings(layout.slots()[1] % length)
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

    def forward(self, x: Tensor, layout: Layout, selection: Selection | None = None) -> Tensor:
        """[tokens, width] to the same, or to the selected rows."""
        if selection is None:
            return run(_WHOLE, self, x, Context(layout))
        selected = x.index_select(0, selection.rows)
        return run(_SELECTED, self, selected, Context(selection.layout, x, layout))
