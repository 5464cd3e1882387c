"""Tagged sentences from CoNLL files, and the entities that tags mark."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fastformer.recipes.text_files import InputError, read_lines

OUTSIDE = "O"
_ENTITY_TAG = re.compile(r"([BIESLU])-(.+)|O", re.IGNORECASE)
# B-PER, B_PER, PER-B, or B alone where all entities are of one kind.
_SPELLINGS = (
    re.compile(r"(?P<part>[BIMESLU])(?:[-_](?P<kind>.+))?"),
    re.compile(r"(?P<kind>.+)[-_](?P<part>[BIMESLU])"),
)
_EXTRA_NODE = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes
_HEADER = re.compile(r"(word|token|form)s?\b.*\b(tag|label|ner|ner_tag)s?", re.IGNORECASE)


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]  # empty if none were asked for


class Columns(NamedTuple):
    """They count from 0."""

    word: int | None = None  # None: the first, unless that numbers the words
    tag: int | None = -1  # None: read no tags


def read_conll(path: Path | str, columns: Columns) -> list[Sentence]:
    """A word a line, and an empty line between sentences."""
    word_column, tag_column = columns
    blocks = _blocks(path)
    is_numbered = all(re.match(r"[01]\b", block[0][1][0]) for block in blocks)
    if is_numbered and word_column:
        blocks = [[row for row in b if not _EXTRA_NODE.fullmatch(row[1][0])] for b in blocks]
        blocks = list(filter(None, blocks))
    rows = [row for block in blocks for row in block]
    if not rows:
        raise InputError(f"{path} has no sentences")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    needed = max((word_column or 0) + 1, 1 if tag_column is None else max(2, tag_column + 1))
    for line, cells in rows:
        if len(cells) != width or width < needed:
            raise InputError(
                f"{path}, line {line}: expected {max(width, needed)} columns, separated by tabs "
                f"or spaces, and found {len(cells)}"
            )
    if word_column is None and width > 2 and is_numbered:
        raise InputError(
            f"{path}, line {rows[0][0]}: the first column numbers the words; "
            "give the columns' numbers with --text-column and --label-column"
        )
    tags = {} if tag_column is None else _tags(path, {n: cells[tag_column] for n, cells in rows})
    return [
        Sentence(
            block[0][0],
            [cells[word_column or 0] for _, cells in block],
            [tags[line] for line, _ in block] if tags else [],
        )
        for block in blocks
    ]


def _blocks(path: Path | str) -> list[list[tuple[int, list[str]]]]:
    """The lines of each sentence, by number and as cells."""
    blocks: list[list[tuple[int, list[str]]]] = [[]]
    for number, line in enumerate(read_lines(path), 1):
        separator = "\t" if "\t" in line.strip(" \t") else " "
        cells = [cell.strip(" ") for cell in line.split(separator)]
        cells = [cell.strip("\t") for cell in cells if cell.strip("\t")]
        is_first = not blocks[0]
        if not line.strip() or cells[0] == "-DOCSTART-":
            blocks += [[]] if blocks[-1] else []
        elif not (_is_comment(line, blocks[-1]) or (is_first and _HEADER.fullmatch(line.strip()))):
            blocks[-1].append((number, cells))
    return [block for block in blocks if block]


def _is_comment(line: str, sentence: Sequence[object]) -> bool:
    """A comment comes before its sentence. "#" is also a word, and then has a tag in capitals."""
    if sentence or not line.startswith("# ") or "\t" in line:
        return False
    last = line.split()[-1]
    return " = " in line or not (_ENTITY_TAG.fullmatch(last) or last.isupper() or last == "#")


def _tags(path: Path | str, tags: dict[int, str]) -> dict[int, str]:
    """Where most tags mark entities, any other is a slip, such as a title or a shifted column."""
    matches = {line: _ENTITY_TAG.fullmatch(tag) for line, tag in tags.items()}
    prefixed = sum(bool(match and match[1]) for match in matches.values())
    if prefixed < max(1, list(matches.values()).count(None)):
        return tags
    for line, match in matches.items():
        if not match:
            raise InputError(f"{path}, line {line}: {tags[line]!r} is not a tag like O or B-NAME")
    return {line: tag[0].upper() + tag[1:] for line, tag in tags.items()}


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The kind, first word and last word of each, from IO, IOB1, IOB2, BIOES, BMES or BILOU tags.

    As in the CoNLL shared tasks, an I- tag that continues nothing begins an entity.
    """
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        match = next(filter(None, (spelling.fullmatch(tag) for spelling in _SPELLINGS)), None)
        part, kind = (match["part"], match["kind"] or "entity") if match else ("I", tag)
        if kind == OUTSIDE:
            part = OUTSIDE
        elif kind == open_kind and part in "IMEL":
            found[-1] = (kind, found[-1][1], index)
        else:
            found.append((kind, index, index))
        open_kind = kind if part in "BIM" else None
    return set(found)


def entity_scores(
    true: Iterable[Sequence[str]], given: Iterable[Sequence[str]]
) -> dict[str, float]:
    """Percentages, from the tags of each sentence. An entity counts if its kind and ends match."""
    real, found = (
        {(index, entity) for index, tags in enumerate(side) for entity in entities(tags)}
        for side in (true, given)
    )
    right = len(real & found)
    return {
        "f1": 200 * right / max(1, len(real) + len(found)),
        "precision": 100 * right / max(1, len(found)),
        "recall": 100 * right / max(1, len(real)),
    }
