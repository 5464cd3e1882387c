"""Running text as pre-training examples: pairs of spans, and the tokens to hide in them."""

import random
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from fastformer.models.bert.model import IGNORED
from fastformer.models.bert.tokenizer import Row, WordPieces
from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.text_files import InputError

_MASKED_SHARE, _AS_MASK, _AS_RANDOM = 0.15, 0.8, 0.1


class Pair(NamedTuple):
    first: range  # of the corpus's tokens
    second: range
    is_random: bool  # the next-sentence label
    seed: int  # of the masking

    @property
    def length(self) -> int:
        return len(self.first) + len(self.second) + 3

    @property
    def masked(self) -> int:
        return max(1, round(_MASKED_SHARE * (self.length - 3)))


class Corpus:
    """A sentence a line, and an empty line between documents.

    The sentences of a document are gathered into passages that fit a row, once. Each epoch splits
    every passage in two at a new place, and replaces half of the second parts with other text.
    """

    def __init__(self, name: str, lines: Iterable[str], tokenizer: WordPieces, limit: int) -> None:
        self.tokenizer, self.limit, self.room = tokenizer, limit, limit - 3
        self.ids = array("i")
        self.starts = array("q", [0])  # sentence s is ids[starts[s]:starts[s + 1]]
        self.documents = array("q", [0])  # likewise, in sentences
        self.passages = array("q", [0])
        self.long_lines = 0
        for block in text_blocks(lines, len):
            for line, ids in zip(block, tokenizer.encode(block), strict=True):
                self._add(ids) if line.strip() else self._end(self.passages, self.documents)
        self._end(self.passages, self.documents)
        if len(self.starts) < 3:
            raise InputError(f"{name} has fewer than two sentences")
        self.words = sorted(set(range(tokenizer.size)) - set(tokenizer.special_ids))
        self.summary = (
            f"{name}: {len(self.ids):,} tokens in {len(self.documents) - 1:,} documents; "
            f"{self.long_lines:,} lines were too long for a row, and were split"
        )

    def _add(self, ids: list[int]) -> None:
        self.long_lines += len(ids) > self.room
        for start in range(0, len(ids), self.room):
            sentence = ids[start : start + self.room]
            if len(self.ids) + len(sentence) - self.starts[self.passages[-1]] > self.room:
                self._end(self.passages)
            self.ids.extend(sentence)
            self.starts.append(len(self.ids))

    def _end(self, *groups: "array[int]") -> None:
        for group in groups:
            if group[-1] < len(self.starts) - 1:
                group.append(len(self.starts) - 1)

    def pairs(self, seed: str) -> list[Pair]:
        draw, starts, pairs = random.Random(seed), self.starts, []
        for first, end in zip(self.passages, self.passages[1:], strict=False):
            low, high = starts[first], starts[end]
            if end - first > 1:
                middle = starts[draw.randrange(first + 1, end)]
            else:
                middle = draw.randrange(low + 1, max(high, low + 2))
            second = range(middle, high)
            is_random = draw.random() < 0.5 or not second
            if is_random:
                second = self._other_text(draw, first, end, max(1, len(second)), middle - low)
            pairs.append(Pair(range(low, middle), second, is_random, draw.getrandbits(63)))
        return pairs

    def _other_text(self, draw: random.Random, first: int, end: int, size: int, used: int) -> range:
        """Whole sentences of about `size` tokens, from another document if there is one."""
        count = len(self.starts) - 1
        own = bisect_right(self.documents, first)
        for low, high in (self.documents[own - 1 : own + 1], (first, end), (1, count)):
            if high - low < count:
                break
        sentence = draw.randrange(count - (high - low))
        sentence += (high - low) * (sentence >= low)
        start = self.starts[sentence]
        last = self.documents[bisect_right(self.documents, sentence)]
        stop = self.starts[
            max(sentence + 1, bisect_right(self.starts, start + size, hi=last + 1) - 1)
        ]
        return range(start, min(stop, start + self.room - used))

    def masked_row(self, pair: Pair) -> tuple[Row, list[int]]:
        """The row as the model sees it, and a label for each position."""
        first, second = (self.ids[span.start : span.stop].tolist() for span in pair[:2])
        row, draw = self.tokenizer.row(first, second, self.limit), random.Random(pair.seed)
        labels = [IGNORED] * len(row.ids)
        places = [*range(1, row.second_start - 1), *range(row.second_start, len(row.ids) - 1)]
        for place in draw.sample(places, pair.masked):
            labels[place], fate = row.ids[place], draw.random()
            if fate < _AS_MASK:
                row.ids[place] = self.tokenizer.mask_id
            elif fate < _AS_MASK + _AS_RANDOM:
                row.ids[place] = draw.choice(self.words)
        return row, labels
