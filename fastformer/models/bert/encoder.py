"""BERT's embeddings and layers, on packed tokens: the rows of one matrix, with no padding.

Submodules have Hugging Face's names, so state_dicts and LoRA's target names carry over.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.models.bert.config import ACTIVATIONS, BertConfig
from fastformer.nn import fusion
from fastformer.nn.packing import Packing
from fastformer.ops.attention import packed_attention


class Selection(NamedTuple):
    """The packed tokens that a head reads. The last layer need compute no others."""

    rows: Tensor
    cu_seqlens: Tensor
    longest: int

    @staticmethod
    def of_first_tokens(packing: Packing) -> "Selection":
        starts = packing.cu_seqlens
        one_each = torch.arange(len(starts), dtype=starts.dtype, device=starts.device)
        return Selection(starts[:-1].long(), one_each, 1)

    @staticmethod
    def of(packing: Packing, wanted: Tensor) -> "Selection":
        """`wanted` is boolean [tokens]."""
        before = F.pad(wanted.cumsum(0, dtype=torch.int32), (1, 0))
        return Selection(wanted.nonzero()[:, 0], before[packing.cu_seqlens], packing.real.shape[1])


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


def find_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Packing:
    if input_ids.dim() != 2 or input_ids.shape[1] == 0:
        raise ValueError(f"input_ids must be [batch, length], not {list(input_ids.shape)}")
    check_per_token("attention_mask", attention_mask, input_ids)
    if attention_mask is None:  # needs no synchronisation, so a CUDA graph can hold it
        (batch, length), device = input_ids.shape, input_ids.device
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
        real = torch.ones_like(input_ids, dtype=torch.bool)
        return Packing(real, torch.arange(batch * length, device=device), starts, None)
    real = attention_mask != 0
    real[:, 0] |= ~real.any(1)  # the pooler reads a first token from every row
    return Packing.of(real)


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

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing) -> Tensor:
        check_per_token("token_type_ids", token_type_ids, input_ids)
        length = input_ids.shape[1]
        if length > self.limit:
            raise ValueError(f"input_ids has {length} positions, and the model only {self.limit}")
        ids = packing.pack(input_ids)
        types = torch.zeros_like(ids) if token_type_ids is None else packing.pack(token_type_ids)
        words = self.word_embeddings(ids) + self.token_type_embeddings(types)
        positions = self.position_embeddings(packing.rows % length)
        embedded = fusion.add_and_normalize(words, None, positions, self.LayerNorm)
        return fusion.add(embedded, self.dropout, None)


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

    def forward(self, x: Tensor, packing: Packing, selection: Selection | None = None) -> Tensor:
        """[tokens, width] to the same, or to the selected rows."""
        heads, output = self.attention.self, self.attention.output
        length = packing.real.shape[1]
        if selection is None:
            query, key, value = fusion.project_each(x, heads.query, heads.key, heads.value)
        else:
            key, value = fusion.project_each(x, heads.key, heads.value)
            x = x.index_select(0, selection.rows)
            query = fusion.project(x, heads.query)
        query, key, value = (t.unflatten(1, (-1, self.head_size)) for t in (query, key, value))
        attended = packed_attention(
            query,
            key,
            value,
            (selection or packing).cu_seqlens,
            packing.cu_seqlens,
            max_seqlen_q=selection.longest if selection else length,
            max_seqlen_k=length,
            dropout_p=heads.dropout.p if heads.dropout.training else 0.0,
        )
        attended = fusion.project(attended.flatten(1), output.dense)
        x = fusion.add_and_normalize(attended, output.dropout, x, output.LayerNorm)

        wide, output = self.intermediate, self.output
        fed = fusion.expand_and_contract(
            x, wide.dense, wide.intermediate_act_fn, None, output.dense
        )
        return fusion.add_and_normalize(fed, output.dropout, x, output.LayerNorm)
