"""Thin models on the fused ops, which compute on real tokens only."""

from fastformer.models.bert.config import BertConfig
from fastformer.models.bert.embedder import BertEmbedder
from fastformer.models.bert.model import (
    BertForPreTraining,
    BertForSequenceClassification,
    BertForTokenClassification,
    BertModel,
)
from fastformer.models.transformer.config import TransformerConfig
from fastformer.models.transformer.model import Transformer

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
