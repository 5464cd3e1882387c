"""Parallel text: checked as files, then held as two flat arrays of token ids."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastformer.recipes.text_files import InputError, read_lines
from fastformer.recipes.translation.vocabulary import Vocabulary, tidy

_ENCODED_AT_ONCE = 10_000
_MOST_VOCABULARY_PAIRS = 500_000
_MOST_CACHED_CHARACTERS = 20_000_000  # about 300 MB
# Batches sorted exactly would teach each step one sentence length. Mixing costs no padding here.
_LENGTH_JITTER = 0.25


class ParallelText:
    """Reads both files through on creation, so that any fault shows before the slow work."""

    def __init__(self, source: Path, target: Path) -> None:
        self.paths = source, target
        lines, last_texts, self.digests = zip(*map(_survey, self.paths), strict=True)
        self.lines = min(lines)
        if lines[0] != lines[1] and last_texts[0] != last_texts[1]:  # blank ends may differ
            raise InputError(
                f"{source} has {lines[0]:,} lines and {target} has {lines[1]:,}; "
                "each line must translate the same line of the other file"
            )

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Those with text on both sides."""
        for source, target in zip(*map(read_lines, self.paths), strict=False):
            if source.strip() and target.strip():
                yield source, target

    def sample(self) -> Iterator[str]:
        """Sentences of both languages from all over the corpus, enough for a vocabulary."""
        stride = -(-self.lines // _MOST_VOCABULARY_PAIRS)
        for pair in islice(self.pairs(), 0, None, stride):
            yield from pair


def _survey(path: Path) -> tuple[int, int, str]:
    """The lines, the last one with text, and a digest that the file's form does not affect."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} must be a regular file, since it is read more than once")
    last, digest = 0, hashlib.sha256()
    for number, line in enumerate(read_lines(path), 1):
        if text := tidy(line):
            last = number
            digest.update(f"{number} {text}\n".encode())
    if not last:
        raise InputError(f"{path} has no text")
    return number, last, f"sha256:{digest.hexdigest()[:16]}"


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


class Corpus:
    def __init__(self, text: ParallelText, vocabulary: Vocabulary, max_length: int) -> None:
        encoder = _WordEncoder(vocabulary)
        sides = [(array(encoder.type_code), array("i")) for _ in text.paths]
        self.too_long, pairs, id_size = 0, text.pairs(), sides[0][0].itemsize
        while chunk := list(islice(pairs, _ENCODED_AT_ONCE)):
            for pair in zip(*map(encoder, zip(*chunk, strict=True)), strict=True):
                if max(map(len, pair)) > max_length * id_size:
                    self.too_long += 1
                    continue
                for (ids, lengths), sentence in zip(sides, pair, strict=True):
                    ids.frombytes(sentence)
                    lengths.append(len(sentence) // id_size)
        self.source, self.target = (Sentences(*side) for side in sides)
        self.sizes = np.maximum(self.source.lengths, self.target.lengths)
        blank = text.lines - len(self.sizes) - self.too_long
        self.summary = (
            f"{text.paths[0]}, {text.paths[1]}: {len(self.sizes):,} pairs; skipped {blank:,} with "
            f"a blank side and {self.too_long:,} longer than {max_length} tokens"
        )
        if not len(self.sizes):
            raise InputError(f"no pair is usable. {self.summary}")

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
