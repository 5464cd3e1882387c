"""Which line of a table is its header, and which columns hold the texts and the label."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from fastformer.recipes.text_files import InputError

# The usual names, with "+" within a pair. The first group that a header has any of decides.
_TEXTS = (
    "sentence1+sentence2|sentence_1+sentence_2|sentence_a+sentence_b|text1+text2|text_1+text_2|"
    "text_a+text_b|text+text_pair|premise+hypothesis|question1+question2|question+sentence",
    "text|sentence|review|tweet|content|comment|message",
    "#1 string+#2 string|tokens|words",
)
_LABELS = (
    "label",
    "labels|class|category|target|sentiment|gold_label|is_duplicate",
    "ner_tags",
    "score|quality|similarity|tags",
)
_IDS = ("id", "idx", "index")
FAMILIAR = {*"|".join(_TEXTS + _LABELS + _IDS).replace("+", "|").split("|")}
_HEADER_WITHIN = 20  # lines that are not empty


class MissingColumnError(InputError):
    pass


class Columns(NamedTuple):
    """Those that the user gave, by name or number. Others are found by their usual names."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = ()  # one, or a column of 0 and 1 for each label
    labelled: bool = True
    words: bool = False  # whether a text without a label may be a JSON list

    def find(self, header: Sequence[str], guess: bool = True, numbered: bool = True) -> list[int]:
        """Where the texts are, then the labels. A LookupError says what is missing or ambiguous.

        `guess` takes the only column beside the label for the text, whatever its name.
        """
        names = [name.strip().casefold() for name in header]
        listing = f"among {', '.join(repr(name[:40]) for name in header if name)}"
        labels = [self.labels] if self.labels else _usual(_LABELS, names)
        texts = [self.texts] if self.texts else _usual(_TEXTS, names)
        others = [name for name in names if name and name not in map(str.casefold, chain(*labels))]
        numbers = {str(index + 1): index for index in range(len(names) * numbered)}
        if numbers.keys() & self.labels and not "".join(others).isdecimal():
            guess = False  # to --label-column 2, "good,2" is a row
        if guess and not texts and len(others) == 1 and labels and others[0] not in _IDS:
            texts = [others]
        for kind, found in (("text", texts), ("label", labels))[: 1 + self.labelled]:
            if len(found) != 1:
                problem = f"{'more than one' if found else 'no'} {kind} column {listing}"
                raise LookupError(f"{problem}; pass --{kind}-column with a name or a number")
        wanted = [name.casefold() for name in chain(texts[0], *labels[: self.labelled])]
        for name in wanted:
            if (names.count(name) or name in numbers) != 1:
                problem = "more than one" if name in names else "no"
                raise LookupError(f"{problem} column {name!r} {listing}")
        return [names.index(name) if name in names else numbers[name] for name in wanted]


def _usual(groups: Sequence[str], names: list[str]) -> list[Sequence[str]]:
    for group in groups:
        choices = (choice.split("+") for choice in group.split("|"))
        if found := [choice for choice in choices if set(choice) <= set(names)]:
            return [*found]
    return []


class Header(NamedTuple):
    line: int  # 0 in a table without one, whose names are then numbers
    delimiter: str
    names: list[str]


def find_header(path: Path | str, lines: list[tuple[int, str]], columns: Columns) -> Header:
    """`lines` are the first of the file, with their numbers."""
    delimiters = ",;\t" if ".csv" in Path(str(path).lower()).suffixes else "\t;,"  # for a tie
    lines = [pair for pair in lines if pair[1].strip(" \t,;")][:_HEADER_WITHIN]
    if not lines:
        raise InputError(f"{path} has no rows")
    candidates = []
    for number, line in lines:
        ways = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters}
        candidates.append(Header(number, *max(ways.items(), key=lambda way: len(way[1]))))
    ranked = sorted(candidates, key=lambda c: len(filled(c.names)) < 2)  # a lone cell: a title?
    given = [*columns.texts, *columns.labels]
    if columns.texts and bool(columns.labels) == columns.labelled and "".join(given).isdecimal():
        (_, delimiter, cells), first = candidates[0], lines[0][1]
        if "\t" in first and delimiters[0] == "\t":  # a row's text may have more commas than tabs
            delimiter, cells = "\t", first.split("\t")
        numbers = Header(0, delimiter, [str(index + 1) for index in range(len(cells))])
        ranked = [c for c in (candidates[0], ranked[0]) if _is_header(c.names, given)] or [numbers]
    for guess, header in product((False, True), ranked):
        names = filled(header.names)
        if guess and header != ranked[0] and "label" not in names:
            continue  # "first,class" is likelier a row
        with suppress(LookupError):
            columns.find(header.names, guess)
            # One familiar name, right under lines of its own shape, may be a text like "Review".
            above = (filled(c.names) for c in candidates if 0 < header.line - c.line <= 2)
            is_alike = sum(len(cells) == len(names) for cells in above) > (len(names) == 1)
            if columns.texts or columns.labelled or not is_alike or len(FAMILIAR & {*names}) > 1:
                return header
    place = f"{path}, line {ranked[0].line or candidates[0].line}"
    try:
        columns.find(ranked[0].names)
    except LookupError as error:
        expected = "expected a header, and " if ranked[0].line else ""
        raise MissingColumnError(f"{place}: {expected}found {error}") from None
    raise InputError(f"{place}: this may be the header or a row; pass --text-column")


def _is_header(cells: list[str], numbers: list[str]) -> bool:
    """For columns given by number. Numbers may also be names, such as 0 and 1, or years."""
    names, text = filled(cells), int(numbers[0]) - 1
    are_names = all(map(str.isdecimal, names)) or not 0 <= text < len(cells)
    is_familiar = len(FAMILIAR & {*names}) > 1 or FAMILIAR & {*filled(cells[text : text + 1])}
    return bool(is_familiar or (are_names and {*numbers} <= {*names}))


def filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]
