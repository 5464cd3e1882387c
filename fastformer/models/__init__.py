"""Thin models on the fused ops, which compute on real tokens only."""

from fastformer.models.transformer import Transformer
from fastformer.models.transformer_config import TransformerConfig

__all__ = [
    "Transformer",
    "TransformerConfig",
]
