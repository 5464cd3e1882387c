"""Texts and words as a model's rows, in memory that follows the tokens kept and not the text."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

from fastformer.models.bert.tokenizer import SPAN, Row, Word, WordPieces
from fastformer.recipes.blocks import text_blocks


class Rows:
    """Row i is ids[starts[i]:starts[i + 1]]."""

    def __init__(self, tokenizer: WordPieces) -> None:
        self.ids = array("H" if tokenizer.size <= 2**16 else "i")
        self.starts, self.second_starts = array("q", [0]), array("i")
        self.truncated = array("b")

    def __len__(self) -> int:
        return len(self.truncated)

    def __getitem__(self, index: int) -> Row:
        ids = self.ids[self.starts[index] : self.starts[index + 1]].tolist()
        return Row(ids, self.second_starts[index], bool(self.truncated[index]))

    def append(self, row: Row) -> None:
        self.ids.extend(row.ids)
        self.starts.append(len(self.ids))
        self.second_starts.append(row.second_start)
        self.truncated.append(row.truncated)


def rows_of_texts(tokenizer: WordPieces, items: Sequence[Sequence[str]], limit: int) -> list[Row]:
    """Each item is one text or a pair."""
    encoded, rows = iter(tokenizer.encode([text for item in items for text in item], limit)), []
    for item in items:
        ids = [next(encoded) for _ in item]
        if item[1:] and min(map(len, ids)) > limit:  # which is the longer decides the cut
            ids = tokenizer.encode(item)
        rows.append(tokenizer.row(ids[0], ids[1] if item[1:] else None, limit))
    return rows


def rows_of_words(
    tokenizer: WordPieces, words: Iterable[str], limit: int
) -> Iterator[tuple[Row, list[range]]]:
    """As many rows as the words need, each with the positions of its words."""
    pending: list[Word] = []
    count = 0
    for block in text_blocks((word[:SPAN] for word in words), len):
        for word in tokenizer.words(block):
            if word.ids and count >= limit - 2:
                yield tokenizer.row_of_words([*pending, word], limit)
                pending, count = [], 0
            pending.append(word)
            count += len(word.ids)
    if pending:
        yield tokenizer.row_of_words(pending, limit)
