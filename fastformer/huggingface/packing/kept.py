"""Which positions a stack computes: the real ones, and padded ones that a head or a loss reads.

A padded position that is kept is a query and no key, as in the stock model, and has stock's value.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.ops import fixed_size

IGNORED = -100


class Reads(NamedTuple):
    """What the arguments of a model's call tell about the positions that its head will read."""

    labelled: Tensor | None = None  # bool [B, L]
    ends_with_labels: bool = False  # with no mask, what follows a row's last label is padding
    last: Tensor | None = None  # bool [B]: a classifier will take the last column for a token
    has_decoder: bool = False  # an encoder-decoder, whose head reads the decoder without a shift


def kept_positions(
    real: Tensor | None, reads: Reads, causal: bool | None, additive: bool
) -> tuple[Tensor, Tensor] | None:
    """[B, L] flags of the positions to compute and of the keys, or None if all may matter.

    `causal` is None if unknown. `additive` tells that the stack adds its mask to the scores.
    """
    labelled = None if reads.has_decoder and causal is False else reads.labelled
    if real is None:
        if labelled is None or not (causal and reads.ends_with_labels):
            return None
        kept = labelled.flip(1).cumsum(1).flip(1) > 0
        kept[:, 0] = True
        return kept, kept

    kept = real.clone()
    if labelled is not None and labelled.shape == real.shape:
        kept |= labelled.to(real.device)
    if (
        causal is not False and not reads.has_decoder
    ):  # a shifted loss predicts each token from the position before it
        kept |= F.pad(kept[:, 1:], (0, 1))
        if reads.last is not None:
            kept[:, -1] |= reads.last.to(real.device)
    if causal is not True and not reads.has_decoder:  # poolers and classifiers
        kept[:, 0] = True
    if additive:  # a query whose keys are all masked then averages its whole row
        kept |= (kept != real).any(1, keepdim=True)
    return kept, real


def count_and_test(kept: Tensor, keys: Tensor) -> tuple[int, bool]:
    """How many are kept, or a bound, and whether each row's are its keys and lie side by side."""
    runs = (kept[:, 1:] > kept[:, :-1]).sum(1) + kept[:, 0]
    plain = (runs <= 1).all() & (kept == keys).all()
    if sizes := fixed_size.sizes_for(kept):
        rows = sizes.rows(kept)
        return rows, fixed_size.holds("padding that nothing reads, around whole sequences", plain)
    both = int(torch.add(plain, kept.sum(), alpha=2))  # in one synchronisation
    return both // 2, both % 2 == 1
