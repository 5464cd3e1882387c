"""Sequence lengths: uniform padding, and typical batches of sentences and of sentence pairs."""

import math
import random
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TypeVar

Batch = tuple[int, ...]
Pair = tuple[int, int]  # the tokens of a source sentence and of its translation
Row = TypeVar("Row", int, Pair)


def uniform_lengths(batch: int, length: int) -> Batch:
    """Evenly spaced over length/4..length and shuffled, so that even one row is typical."""
    lengths = [math.ceil(length * (0.25 + 0.75 * (i + 0.5) / batch)) for i in range(batch)]
    random.Random(0).shuffle(lengths)
    return tuple(lengths)


def fitted_sentence_lengths(count: int = 32768) -> tuple[int, ...]:
    """min(66, 3 + ⌊Weibull(scale 11.5, shape 1.19)⌋), a fit to SST-2's training set.

    Under BERT's tokenizer, that set has 13.3 tokens a sentence, and a random batch of 32 is padded
    to 39.9 on average. The fit matches both to about 1%.
    """
    generator = random.Random(0)
    return tuple(min(66, 3 + int(generator.weibullvariate(11.5, 1.19))) for _ in range(count))


def fitted_pair_lengths(count: int = 29000) -> tuple[Pair, ...]:
    """3 plus two correlated log-normal lengths, a fit to Multi30k's English-German training set.

    Under a joint BPE of 10,000 pieces and with the end token, that set has 15.0 and 15.4 tokens a
    side, and a random batch of 128 is padded to 32.7 and 35.2. The fit matches these to about 1%.
    """
    generator, correlation = random.Random(0), 0.86

    def pair() -> Pair:
        source = generator.gauss(0, 1)
        target = generator.gauss(correlation * source, math.sqrt(1 - correlation**2))
        return 3 + round(11.2 * math.exp(0.37 * source)), 3 + round(
            11.43 * math.exp(0.395 * target)
        )

    return tuple(pair() for _ in range(count))


def typical_batches(lengths: Sequence[int], size: int, count: int, by_length: bool) -> list[Batch]:
    """`count` batches that cost, on average, what an epoch's do; shortest first.

    The epoch is shuffled, or sorted `by_length`. Its batches are ranked by padded length and cut
    into `count` equal parts, and each part gives the batch nearest its mean padded and real length.
    """
    batches = sorted(_epoch(lengths, size, by_length), key=max)
    edges = [len(batches) * i // count for i in range(count + 1)]
    parts = (batches[edges[i] : edges[i + 1]] for i in range(count))
    return [_most_typical(part, lambda batch: [batch]) for part in parts]


def typical_pairs(pairs: Sequence[Pair], size: int, by_length: bool) -> tuple[Batch, Batch]:
    """The sources and targets of the batch nearest an epoch's mean padded and real lengths."""
    return _sides(_most_typical(_epoch(pairs, size, by_length), _sides))


def _sides(batch: Sequence[Pair]) -> tuple[Batch, Batch]:
    sources, targets = zip(*batch, strict=True)
    return sources, targets


def _epoch(rows: Sequence[Row], size: int, by_length: bool) -> list[tuple[Row, ...]]:
    epoch = sorted(rows) if by_length else random.Random(0).sample(rows, len(rows))
    return [tuple(epoch[start : start + size]) for start in range(0, len(epoch) - size + 1, size)]


def _most_typical(
    batches: list[tuple[Row, ...]], sides: Callable[[tuple[Row, ...]], Sequence[Batch]]
) -> tuple[Row, ...]:
    def measures(batch: tuple[Row, ...]) -> list[int]:
        return [measure for side in sides(batch) for measure in (max(side), sum(side))]

    means = [fmean(column) for column in zip(*map(measures, batches), strict=True)]

    def distance(batch: tuple[Row, ...]) -> float:
        return sum(abs(its / mean - 1) for its, mean in zip(measures(batch), means, strict=True))

    return min(batches, key=distance)
