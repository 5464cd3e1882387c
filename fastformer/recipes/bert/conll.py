"""Tagged sentences, streamed from CoNLL files."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fastformer.recipes.text_files import InputError, Reading, read_lines

_ENTITY_TAG = re.compile(r"([BIESLU])-(.+)|O", re.IGNORECASE)
_EXTRA_NODE = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes
_HEADER = re.compile(r"(word|token|form)s?\b.*\b(tag|label|ner|ner_tag)s?", re.IGNORECASE)
_CONLLU_WIDTH, _CONLLU_FORM, _CONLLU_UPOS = 10, 1, 3
_SAMPLE = 2000  # sentences, which settle the layout

Block = list[tuple[int, list[str]]]  # the lines of a sentence, by number and as cells


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]  # empty if none were asked for


class Columns(NamedTuple):
    """They count from 0. By default the word is first and the tag last, except in CoNLL-U."""

    word: int | None = None
    tag: int | None = None
    tagged: bool = True


def read_conll(path: Path | str, columns: Columns, reading: Reading) -> Iterator[Sentence]:
    """A word a line, and an empty line between sentences."""
    blocks = _blocks(path, reading.encoding)
    if not (sample := list(islice(blocks, _SAMPLE))):
        raise InputError(f"{path} has no sentences")
    is_numbered = all(re.match(r"[01]\b", block[0][1][0]) for block in sample)
    rows = [cells for block in sample for _, cells in block]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    usual = (_CONLLU_FORM, _CONLLU_UPOS) if is_numbered and width == _CONLLU_WIDTH else (0, -1)
    word = usual[0] if columns.word is None else columns.word
    tag = usual[1] if columns.tag is None else columns.tag
    needed = max(word + 1, max(2, tag + 1) * columns.tagged)
    rows = [cells for cells in rows if len(cells) == width >= needed]
    words, tags = ([cells[column] for cells in rows] for column in (word, tag))
    has_more_tags = columns.tagged and len(set(tags)) > max(20, len(set(words)))
    is_reversed = (
        width > 1 and not _mark_entities(tags) and (has_more_tags or _mark_entities(words))
    )
    for is_so, cause in (
        (is_numbered and width > 2 and not word and columns.word is None, "numbers the words"),
        (is_reversed and columns.word is None, "seems to hold the tags"),
        (rows and columns.tagged and word == tag % width, "would be both the word and the tag"),
    ):
        if is_so:
            raise InputError(
                f"{path}, line {sample[0][0][0]}: column {word + 1} {cause}; "
                "give the columns' numbers with --text-column and --label-column"
            )
    if width > 2:
        reading.say(
            f"{path}: words from column {word + 1}"
            + f", tags from column {tag % width + 1}" * columns.tagged
        )

    are_entities = columns.tagged and _mark_entities(tags)
    for block in chain(sample, blocks):
        block = [r for r in block if not (is_numbered and word and _EXTRA_NODE.fullmatch(r[1][0]))]
        for line, cells in block:
            if len(cells) != width or width < needed:
                raise InputError(
                    f"{path}, line {line}: expected {max(width, needed)} columns, separated by "
                    f"tabs or spaces, and found {len(cells)}"
                )
            if are_entities:  # any other tag is a slip, such as a title or a shifted column
                if not _ENTITY_TAG.fullmatch(name := cells[tag]):
                    raise InputError(f"{path}, line {line}: {name!r} is not a tag like O or B-NAME")
                cells[tag] = name[0].upper() + name[1:]
        if block:
            tags = [cells[tag] for _, cells in block if columns.tagged]
            yield Sentence(block[0][0], [cells[word] for _, cells in block], tags)


def _blocks(path: Path | str, encoding: str | None) -> Iterator[Block]:
    block: Block = []
    is_first = True
    for number, line in enumerate(chain(read_lines(path, encoding), [""]), 1):
        separator = "\t" if "\t" in line.strip(" \t") else " "
        cells = [cell.strip(" \t") for cell in line.split(separator) if cell.strip(" \t")]
        if not line.strip() or cells[0] == "-DOCSTART-":
            yield from [block] if block else []
            block = []
        elif block or not (_is_comment(line) or (is_first and _HEADER.fullmatch(line.strip()))):
            block.append((number, cells))
            is_first = False


def _is_comment(line: str) -> bool:
    """A comment comes before its sentence. "#" is also a word, and then has a tag in capitals."""
    if not re.match(r"# +[^ \t]|# +$", line):
        return False
    last = line.split()[-1]
    return " = " in line or not (_ENTITY_TAG.fullmatch(last) or last.isupper() or last == "#")


def _mark_entities(cells: Sequence[str]) -> bool:
    matches = list(map(_ENTITY_TAG.fullmatch, cells))
    return sum(bool(match and match[1]) for match in matches) >= max(1, matches.count(None))
