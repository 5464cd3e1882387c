"""Thin models on the fused ops, which compute on real tokens only."""

from fastformer.models.bert.config import BertConfig
from fastformer.models.bert.embedder import BertEmbedder
from fastformer.models.bert.language_heads import BertForMaskedLM, BertForPreTraining
from fastformer.models.bert.model import BertModel
from fastformer.models.bert.task_heads import (
    BertForMultipleChoice,
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
)
from fastformer.models.transformer.config import TransformerConfig
from fastformer.models.transformer.model import Transformer
from fastformer.models.transformer.positions import sinusoids_2d

__all__ = [
    "BertConfig",
    "BertEmbedder",
    "BertForMaskedLM",
    "BertForMultipleChoice",
    "BertForPreTraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertModel",
    "Transformer",
    "TransformerConfig",
    "sinusoids_2d",
]
