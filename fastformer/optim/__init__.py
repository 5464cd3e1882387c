"""torch's optimizers, with all their tensors in one pass."""

from fastformer.optim.adam import Adam, AdamW

__all__ = ["Adam", "AdamW"]
