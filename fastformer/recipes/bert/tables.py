"""Texts and their labels, from CSV, TSV or JSON Lines as people save them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from fastformer.recipes.text_files import InputError, read_lines

_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
_TEXTS = ("text", "sentence", "review", "tweet", "content", "comment", "message")
_LABELS = ("labels", "class", "category", "target", "sentiment", "gold_label", "is_duplicate")
_IDS = ("id", "idx", "index")
_HEADER_WITHIN = 20  # lines that are not empty
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:\.0+|,00?)?")

Cells = tuple[int, list[str]]  # with the line that they begin on


class Record(NamedTuple):
    line: int
    texts: tuple[str, ...]  # one, or a pair
    label: str  # empty if none was asked for


class Columns(NamedTuple):
    """The columns that the user named. Others are found by their usual names."""

    texts: Sequence[str] = ()
    label: str | None = None
    labelled: bool = True

    def find(self, header: Sequence[str], guess: bool = True) -> list[int]:
        """Where the texts are, then the label. A LookupError says what is missing or ambiguous.

        `guess` takes the only column beside the label for the text, whatever its name.
        """
        names = [name.strip().casefold() for name in header]
        listing = f"among {', '.join(repr(name[:40]) for name in header if name)}"
        labels = [name for name in _LABELS if name in names]
        if self.label or "label" in names:
            labels = [(self.label or "label").casefold()]
        texts: list[Sequence[str]] = [pair for pair in _PAIRS if set(pair) <= set(names)]
        texts = texts or [[name] for name in _TEXTS if name in names]
        others = [name for name in names if name and name not in labels]
        if self.texts:
            texts = [[name.casefold() for name in self.texts]]
        elif guess and not texts and len(others) == 1 and labels and others[0] not in _IDS:
            texts = [others]
        for kind, found in (("text", texts), ("label", labels))[: 1 + self.labelled]:
            if len(found) != 1:
                problem = "more than one" if found else "no"
                raise LookupError(f"{problem} {kind} column {listing}; pass --{kind}-column")
        wanted = [*texts[0], *labels[: self.labelled]]
        for name in wanted:
            if name not in names or names.count(name) > 1:
                problem = "more than one" if name in names else "no"
                raise LookupError(f"{problem} column {name!r} {listing}")
        return [names.index(name) for name in wanted]


def read_table(path: Path | str, columns: Columns) -> list[Record]:
    lines = list(read_lines(path))
    first = next((line.strip() for line in lines if line.strip()), "")
    if re.match(r"\[\s*(\{|$)", first):
        raise InputError(f"{path} is a JSON array; write JSON Lines, one object a line")
    is_json = first.startswith("{") or ".jsonl" in Path(path).suffixes
    read = _json_rows if is_json else _delimited_rows
    records: list[Record] = []
    for line, cells in read(path, lines, columns):
        label = _label(cells.pop()) if columns.labelled else ""
        if columns.labelled and not label:
            raise InputError(f"{path}, line {line}: the label is empty")
        if columns.labelled and _is_empty(cells):  # such as a row of totals
            raise InputError(f"{path}, line {line}: the text is empty")
        if records and len(cells) != len(records[0].texts):
            raise InputError(f"{path}, line {line}: single texts are mixed with pairs")
        records.append(Record(line, tuple(cell.strip() for cell in cells), label))
    if not records:
        raise InputError(f"{path} has no rows")
    return records


def _label(cell: str) -> str:
    """Spreadsheets and data frames write the class 1 as 1.0 or 1,0, and true as TRUE."""
    label = cell.strip()
    if number := _WHOLE_NUMBER.fullmatch(label):
        return number[1]
    return label.lower() if label.lower() in ("true", "false") else label


def _json_rows(path: Path | str, lines: list[str], columns: Columns) -> Iterator[Cells]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            if not isinstance(row, dict):
                raise ValueError("each line must be a JSON object")
            items = list(row.items())
            cells = [_json_cell(*items[index]) for index in columns.find(list(row))]
        except json.JSONDecodeError as error:
            cause = f"not JSON: {error.msg} (column {error.colno})"
            raise InputError(f"{path}, line {number}: {cause}") from None
        except (LookupError, ValueError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        yield number, cells


def _json_cell(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float) or value != value:
        raise ValueError(f"{name} must be a string or a number, not {json.dumps(value)}")
    str(value).encode()  # refuses half of a surrogate pair, as a tweet cut short may hold
    return str(value)


def _delimited_rows(path: Path | str, lines: list[str], columns: Columns) -> Iterator[Cells]:
    # A CR ends lines if it ends the first. Elsewhere it is a space, which `csv` would refuse.
    meaning = "\n" if lines and "\r" in lines[0] else " "
    lines = [part for line in lines for part in line.replace("\r", meaning).split("\n")]
    start, delimiter, header, wanted = _find_header(path, lines, columns)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    body = list(enumerate(lines, 1))[start - 1 :]
    rows = _tabbed(path, body, width) if delimiter == "\t" else _quoted(path, body, delimiter)
    rows, names = list(rows)[1:], _names(header)
    if columns.labelled:
        _check_no_rows_are_quoted(path, lines, rows, delimiter, width, wanted[-1])
    for line, cells in rows:
        is_header = width > 1 and sorted(_names(cells)) == sorted(names)
        if _is_empty(cells) or (is_header and _names(cells) == names):  # as in joined files
            continue
        if is_header:
            raise InputError(
                f"{path}, line {line}: a second header, with its columns in another order"
            )
        if not _fits(cells, width):
            advice = f"; text that holds {delimiter!r} needs quotes" if len(cells) > width else ""
            raise InputError(
                f"{path}, line {line}: {len(cells)} fields, but the header has {width}{advice}"
            )
        yield line, [cells[index] for index in wanted]


def _find_header(
    path: Path | str, lines: list[str], columns: Columns
) -> tuple[int, str, list[str], list[int]]:
    """The line that names the columns: its number, delimiter and cells, and the columns wanted."""
    csv.field_size_limit(2**31 - 1)
    delimiters = ",;\t" if ".csv" in Path(str(path).lower()).suffixes else "\t;,"  # for a tie
    candidates = []
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;"))
    for number, line in islice(filled, _HEADER_WITHIN):
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters
        }
        delimiter = max(splits, key=lambda d: len(splits[d]))
        candidates.append((number, delimiter, splits[delimiter]))
    if not candidates:
        raise InputError(f"{path} has no rows")
    ranked = sorted(candidates, key=lambda c: len(_names(c[2])) < 2)  # a lone cell may be a title
    for guess, (number, delimiter, header) in product((False, True), ranked):
        if guess and number != ranked[0][0] and "label" not in _names(header):
            continue  # "first,class" is likelier a row
        with suppress(LookupError):
            wanted = columns.find(header, guess)
            above = [cells for line, _, cells in candidates if number - 2 <= line < number]
            if columns.texts or columns.labelled or not _may_be_data(header, above):
                return number, delimiter, header, wanted
    number, _, header = ranked[0]
    try:
        columns.find(header)
    except LookupError as error:
        raise InputError(f"{path}, line {number}: expected a header, and found {error}") from None
    raise InputError(f"{path}, line {number}: this may be the header or a row; pass --text-column")


def _may_be_data(header: list[str], above: list[list[str]]) -> bool:
    """One familiar name, right under lines of its own shape, may be a text such as "Review"."""
    names = _names(header)
    familiar = {"label", *_TEXTS, *_LABELS, *_IDS, *chain.from_iterable(_PAIRS)}
    alike = sum(len(_names(cells)) == len(names) for cells in above)
    return len(familiar.intersection(names)) < 2 and alike > (len(names) == 1)


def _check_no_rows_are_quoted(
    path: Path | str, lines: list[str], rows: list[Cells], delimiter: str, width: int, label: int
) -> None:
    """Two stray quotes make one valid field of all the rows between them."""
    labels = {cells[label].strip() for _, cells in rows if len(cells) > label}
    place = -1 if label == width - 1 else label
    for line, cells in rows:
        if breaks := sum(cell.count("\n") for cell in cells):
            parts = (text.split(delimiter) for text in lines[line - 1 : line + breaks])
            if all(len(part) >= width and part[place].strip() in labels for part in parts):
                raise InputError(
                    f"{path}, line {line}: a stray quote joins {breaks + 1} lines that each look "
                    'like a row; enclose the field in quotes and write each quote within it as ""'
                )


def _tabbed(path: Path | str, lines: list[tuple[int, str]], width: int) -> Iterable[Cells]:
    """Most TSV has no quoting, so a quote is text unless the file shows a writer's quoting.

    Taking a stray quote for the start of a field would swallow the rows up to the next one.
    """
    rows = [(number, line.split("\t")) for number, line in lines]
    if not all(_is_empty(cells) or _fits(cells, width) for _, cells in rows):
        try:  # perhaps a quoted field holds a tab or a line break
            quoted = list(_quoted(path, lines, "\t"))
        except InputError:
            return rows
        return quoted if all(_is_empty(c) or _fits(c, width) for _, c in quoted) else rows
    enclosed = {cell for _, cells in rows for cell in cells if _QUOTED.fullmatch(cell)}
    if not enclosed.intersection(rows[0][1]) and not any('""' in cell[1:-1] for cell in enclosed):
        return rows
    plain = {cell: cell[1:-1].replace('""', '"') for cell in enclosed}
    return [(number, [plain.get(cell, cell) for cell in cells]) for number, cells in rows]


def _quoted(path: Path | str, lines: list[tuple[int, str]], delimiter: str) -> Iterator[Cells]:
    text = (line + "\n" for _, line in lines)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    first = start = lines[0][0]
    try:
        for cells in reader:
            yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        advice = 'enclose the field in quotes and write each quote within it as ""'
        raise InputError(f"{path}, line {start}: a stray quote ({error}); {advice}") from None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def _is_empty(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and _is_empty(cells[width:])
