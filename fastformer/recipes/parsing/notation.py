"""Trees as the decoder's tokens, and the rule that lets it write nothing but a tree.

A target is the tree's brackets and tags, as in "Grammar as a Foreign Language" (Vinyals et al.,
2015), with each word put in right after the tag of the one before:

    Cats (S (NP NNS sleep )NP (VP VBP )VP )S

So the decoder has read the next word when it chooses brackets, and never loses its place.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastformer.models import TransformerConfig, folders
from fastformer.models.transformer.generation import Allowed
from fastformer.recipes.parsing.trees import CLOSE, LEAF, OPEN, Event, Tree, escape
from fastformer.recipes.translation.translator import PARSER
from fastformer.recipes.translation.vocabulary import Vocabulary

Pieces = list[list[int]]  # of each word of a sentence
_PIECE = 3  # a kind of token beside OPEN, LEAF and CLOSE
_END = TransformerConfig.eos_token_id


class Notation:
    """Ids are the vocabulary's, then opening brackets, tags and closing brackets."""

    def __init__(self, vocabulary: Vocabulary, labels: Sequence[str], tags: Sequence[str]) -> None:
        self.vocabulary, self.labels, self.tags = vocabulary, list(labels), list(tags)
        named = ((OPEN, labels), (LEAF, tags), (CLOSE, labels))
        symbols = ((kind, name) for kind, names in named for name in names)
        self.events: dict[int, Event] = dict(enumerate(symbols, len(vocabulary)))
        self.ids = {event: index for index, event in self.events.items()}
        self.kinds = torch.tensor([_PIECE] * len(vocabulary) + [k for k, _ in self.ids])

    def __len__(self) -> int:
        return len(self.kinds)

    @staticmethod
    def train(trees: Sequence[Tree], size: int, lowercase: bool) -> "Notation":
        vocabulary = Vocabulary.train((" ".join(tree.words) for tree in trees), size, lowercase)
        labels = {span.label for tree in trees for span in tree.spans}
        return Notation(
            vocabulary, sorted(labels), sorted({t for tree in trees for t in tree.tags})
        )

    @staticmethod
    def load(folder: Path) -> "Notation":
        path = folders.locate(folder, PARSER)
        if not path.exists():
            raise folders.FolderError(f"{folder} has no {PARSER}, so it is not from train-parser")
        stored = folders.read_json(path)
        if not all(isinstance(stored.get(name), list) for name in ("labels", "tags")):
            raise folders.FolderError(f"{path} is damaged: it must list labels and tags")
        return Notation(Vocabulary.load(folder), stored["labels"], stored["tags"])

    def save(self, folder: Path) -> None:
        self.vocabulary.save(folder)
        folders.write_json(folder / PARSER, {"labels": self.labels, "tags": self.tags})

    def pieces(self, words: Sequence[str]) -> Pieces:
        return [ids[:-1] for ids in self.vocabulary.encode([escape(word) for word in words])]

    def source(self, pieces: Pieces) -> list[int]:
        return [*chain.from_iterable(pieces), _END]

    def target(self, pieces: Pieces, tree: Tree) -> list[int]:
        words = iter(pieces)
        ids = [*next(words)]
        for event in tree.events():
            ids += self.ids[event], *(next(words, ()) if event[0] == LEAF else ())
        return [*ids, _END]

    def tree(self, words: list[str], ids: Iterable[int]) -> Tree:
        """A closing bracket closes the last one opened, whatever its label."""
        return Tree.of(words, (self.events[index] for index in ids if index in self.events))

    def grammar(
        self, sentences: Sequence[Pieces], most_tokens: int, device: torch.device
    ) -> Allowed:
        """The tokens after which a whole tree still fits in `most_tokens`."""

        def table(rows: Iterable[list[int]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)

        sources = table(self.source(pieces) for pieces in sentences)
        # After k tags, the decoder has to have read this many pieces.
        due = table([*accumulate(map(len, [*pieces, []]))] for pieces in sentences)
        words, most_opened = table(
            [
                len(pieces),
                min(_most_constituents(pieces), (most_tokens - fewest_tokens(pieces)) // 2),
            ]
            for pieces in sentences
        ).unbind(1)
        kinds = self.kinds.to(device)
        tokens = torch.arange(len(kinds), device=device)

        def allowed(rows: Tensor, prefixes: Tensor) -> Tensor:
            written = kinds[prefixes]
            opened, tagged, closed, read = ((written == kind).sum(1) for kind in range(4))
            # Beams that have died hold any tokens. The start token counted as a piece.
            tagged, read = tagged.minimum(words[rows]), (read - 1).clamp(max=sources.shape[1] - 1)
            has_words = tagged < words[rows]
            by_kind = (
                has_words & (opened < most_opened[rows]),
                has_words,
                (closed < opened) & (written[:, -1] != OPEN),
                torch.zeros_like(has_words),
            )
            is_forced = (read < due[rows, tagged]) | (~has_words & (closed == opened))
            forced = tokens == sources[rows, read][:, None]  # the next piece, or the end token
            return forced.where(is_forced[:, None], torch.stack(by_kind, 1)[:, kinds])

        return allowed


def fewest_tokens(pieces: Pieces) -> int:
    """Of a tree with no constituent: its pieces, its tags and the end token."""
    return sum(map(len, pieces)) + len(pieces) + 1


def enough_tokens(pieces: Pieces) -> int:
    return fewest_tokens(pieces) + 2 * _most_constituents(pieces)


def _most_constituents(pieces: Pieces) -> int:
    """A treebank has about one for each word. The bound ends a search that would go on opening."""
    return 3 * len(pieces) + 5
