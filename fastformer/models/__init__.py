"""Thin models on the fused ops, which compute on real tokens only."""

from fastformer.models.bert import (
    BertForPreTraining,
    BertForSequenceClassification,
    BertForTokenClassification,
    BertModel,
)
from fastformer.models.bert_config import BertConfig
from fastformer.models.bert_embedder import BertEmbedder
from fastformer.models.transformer import Transformer
from fastformer.models.transformer_config import TransformerConfig

__all__ = [
    "BertConfig",
    "BertEmbedder",
    "BertForPreTraining",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertModel",
    "Transformer",
    "TransformerConfig",
]
