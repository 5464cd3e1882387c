"""A tiny BERT, and a vocabulary for it."""

import torch

from fastformer import models
from fastformer.models.bert.tokenizer import SPECIAL_TOKENS, WordPieces
from tests.nn.twins import randomized

WORDS = "the a cat dog sat ran good bad not very in paris anna new york ##s ##ing , . !"
VOCABULARY = [*SPECIAL_TOKENS, *WORDS.split()]
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 16,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def build(kind="BertModel", **changes):
    torch.manual_seed(0)
    return randomized(getattr(models, kind)(models.BertConfig(**SIZES | changes)))


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    WordPieces.of_vocabulary(VOCABULARY).save(folder, model.config.max_position_embeddings)
    return folder
