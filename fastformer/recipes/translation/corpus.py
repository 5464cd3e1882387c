"""Parallel text as two flat arrays of token ids."""

from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.parallel import ParallelText
from fastformer.recipes.translation.vocabulary import Vocabulary

_ENCODED_AT_ONCE = 2_000_000  # characters, of which only new words reach the tokenizer
_MOST_CACHED_CHARACTERS = 20_000_000  # about 300 MB
# Batches sorted exactly would teach each step one sentence length. Mixing costs no padding here.
_LENGTH_JITTER = 0.25


class _WordEncoder:
    """`Vocabulary.encode`, as the bytes of arrays. No token spans a space, so words are cached."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.type_code = vocabulary, "H" if len(vocabulary) <= 2**16 else "i"
        self.end = array(self.type_code, vocabulary.encode([""])[0]).tobytes()
        self.known: dict[str, bytes] = {}
        self.characters = 0

    def __call__(self, sentences: Sequence[str]) -> list[bytes]:
        if self.characters > _MOST_CACHED_CHARACTERS:
            self.known, self.characters = {}, 0
        known, split = self.known, [sentence.split() for sentence in sentences]
        new = list(set(chain.from_iterable(split)).difference(known))
        for word, ids in zip(new, self.vocabulary.encode(new), strict=True):
            known[word] = array(self.type_code, ids[:-1]).tobytes()
        self.characters += sum(map(len, new))
        return [b"".join(map(known.__getitem__, words)) + self.end for words in split]


class Sentences:
    """Sentence i is ids[starts[i]:starts[i] + lengths[i]]."""

    def __init__(self, ids: "array[int]", lengths: "array[int]") -> None:
        self.ids, self.lengths = np.asarray(ids), np.asarray(lengths)
        self.starts = self.lengths.cumsum(dtype=np.int64) - self.lengths

    def padded(self, rows: Sequence[int], padding: int) -> Tensor:
        lengths = self.lengths[rows][:, None]
        columns = np.arange(lengths.max())
        ids = self.ids[self.starts[rows][:, None] + np.minimum(columns, lengths - 1)]
        return torch.from_numpy(np.where(columns < lengths, ids.astype(np.int64), padding))


class Pairs:
    def __init__(self, source: Sentences, target: Sentences) -> None:
        self.source, self.target = source, target
        self.sizes = np.maximum(source.lengths, target.lengths)

    def batches(self, most_tokens: int, seed: Sequence[int]) -> list[np.ndarray]:
        """Pairs of similar length, with at most `most_tokens` a side, in a random order."""
        random = np.random.default_rng(seed)
        jitter = random.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER, len(self.sizes))
        order = np.argsort(self.sizes * jitter, kind="stable")
        totals = [
            np.concatenate(([0], side.lengths[order].cumsum(dtype=np.int64)))
            for side in (self.source, self.target)
        ]
        batches, start = [], 0
        while start < len(order):
            fit = min(int(np.searchsorted(t, t[start] + most_tokens, "right")) - 1 for t in totals)
            end = max(fit, start + 1)
            batches.append(order[start:end])
            start = end
        return [batches[index] for index in random.permutation(len(batches))]


class Corpus(Pairs):
    def __init__(self, text: ParallelText, vocabulary: Vocabulary, max_length: int) -> None:
        encoder = _WordEncoder(vocabulary)
        sides = [(array(encoder.type_code), array("i")) for _ in range(2)]
        self.too_long: set[int] = set()  # places among the text's pairs
        most_bytes = max_length * sides[0][0].itemsize
        for block in text_blocks(
            enumerate(text.pairs()), lambda x: sum(map(len, x[1])), _ENCODED_AT_ONCE
        ):
            hopeless = {
                i
                for i, pair in block
                if any(vocabulary.surely_exceeds(s, max_length) for s in pair)
            }
            self.too_long |= hopeless
            block = [(place, pair) for place, pair in block if place not in hopeless]
            encoded = (encoder([pair[side] for _, pair in block]) for side in range(2))
            for (place, _), *pair in zip(block, *encoded, strict=True):
                if max(map(len, pair)) > most_bytes:
                    self.too_long.add(place)
                    continue
                for (ids, lengths), sentence in zip(sides, pair, strict=True):
                    ids.frombytes(sentence)
                    lengths.append(len(sentence) // ids.itemsize)
        super().__init__(*(Sentences(*side) for side in sides))
        blank = text.lines - len(self.sizes) - len(self.too_long)
        self.summary = (
            f"{text.name}: {len(self.sizes):,} pairs; skipped {blank:,} with "
            f"a blank side and {len(self.too_long):,} longer than {max_length} tokens"
        )
        if not len(self.sizes):
            raise InputError(f"no pair is usable. {self.summary}")
