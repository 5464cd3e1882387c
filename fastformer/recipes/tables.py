"""Texts and their labels, streamed from CSV, TSV or JSON Lines as people save them."""

import csv
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from fastformer.recipes.headers import Columns, Header, MissingColumnError, filled, find_header
from fastformer.recipes.text_files import LONGEST_LINE, InputError, Reading, read_lines

_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:\.0+|,00?)?")
_FRACTION = re.compile(r"-?\d+\.\d+")
_QUOTING = 'enclose the field in quotes and write each quote within it as ""'

Lines = Iterable[tuple[int, str]]  # with their numbers
Cells = Iterator[tuple[int, list[str]]]  # with the line that they begin on
Rows = Iterator[tuple[int, list[str] | str]]  # the cells that are wanted, or else the row's fault


class Record(NamedTuple):
    line: int
    texts: tuple[str, ...]  # one or a pair; none for an empty or skipped row without a label
    label: str  # as written, with a list as JSON; empty if none was asked for


def stream_table(path: Path | str, columns: Columns, reading: Reading) -> Iterator[Record]:
    lines = dropwhile(lambda x: not x[1].strip(), enumerate(read_lines(path, reading.encoding), 1))
    number, first = next(lines, (1, ""))
    if re.match(r"\s*\[\s*(\{|$)", first):
        raise InputError(f"{path} is a JSON array; write JSON Lines, one object a line")
    is_json = first.lstrip().startswith("{") or ".jsonl" in Path(path).suffixes
    read = _json_rows if is_json else _delimited_rows
    labels, texts, rows, skipped = (len(columns.labels) or 1) * columns.labelled, 0, 0, []
    for line, cells in read(path, chain([(number, first)], lines), columns, reading):
        found = tuple(cell.strip() for cell in cells[: len(cells) - labels])
        if isinstance(cells, str):
            fault = cells
        elif not any(found):
            fault = "the text is empty" if labels else ""
        else:
            texts = texts or len(found)
            fault = "single texts are mixed with pairs" if len(found) != texts else ""
        if fault and not reading.skip_bad_rows:
            raise InputError(f"{path}, line {line}: {fault}; --skip-bad-rows skips such rows")
        rows += 1
        skipped += [line] if fault else []
        if not fault and any(found):
            label = json.dumps(cells[-labels:]) if labels > 1 else cells[-1].strip() * labels
            yield Record(line, found, label)
        elif not labels:  # so that predictions keep their places
            yield Record(line, (), "")
    if skipped:
        reading.say(f"{path}: skipped {len(skipped):,} bad rows, the first on line {skipped[0]}")
    if rows == len(skipped):
        raise InputError(f"{path} has no rows")


def read_table(path: Path | str, columns: Columns) -> list[Record]:
    """A whole table of classes."""
    return [r._replace(label=as_class(r.label)) for r in stream_table(path, columns, Reading())]


def as_class(label: str) -> str:
    """Spreadsheets and data frames write the class 1 as 1.0 or 1,0, and true as TRUE."""
    if number := _WHOLE_NUMBER.fullmatch(label):
        return number[1]
    return label.lower() if label.lower() in ("true", "false") else label


def _choice(names: Sequence[str], wanted: list[int]) -> str:
    others = [repr(name[:40]) for index, name in enumerate(names) if name and index not in wanted]
    taken = " and ".join(repr(names[index]) for index in wanted)
    return f"reading {taken}" + f", and not {', '.join(others)}" * bool(others)


def _json_rows(path: Path | str, lines: Lines, columns: Columns, reading: Reading) -> Rows:
    @lru_cache(100)
    def keys(*names: str) -> list[str]:
        wanted = columns.find(names, numbered=False)
        if (found := [names[index] for index in wanted]) not in announced:
            announced.append(found)
            reading.say(f"{path}: {_choice(names, wanted)}")
        return found

    announced: list[list[str]] = []
    for number, line in filter(lambda pair: pair[1].strip(), lines):
        try:
            if not isinstance(row := json.loads(line), dict):
                raise ValueError("each line must be a JSON object")
            wanted = keys(*row)
            cells = [_json_cell(key, row[key]) for key in wanted]
            takes_words = isinstance(row[wanted[-1]], list) if columns.labelled else columns.words
            if isinstance(row[wanted[0]], list) and not takes_words:
                raise ValueError(f"{wanted[0]} must be a string, not a list")
            yield number, cells
        except json.JSONDecodeError as error:
            yield number, f"not JSON: {error.msg} (column {error.colno})"
        except (LookupError, ValueError) as error:
            if isinstance(error, LookupError) and not announced:
                raise MissingColumnError(f"{path}, line {number}: {error}") from None
            yield number, str(error)


def _json_cell(key: str, value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError(f"{key} must be a string, a number or a list, not an object")
    if value is None or value != value:
        return ""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    text.encode()  # refuses half of a surrogate pair, as a tweet cut short may hold
    return text


def _delimited_rows(path: Path | str, lines: Lines, columns: Columns, reading: Reading) -> Rows:
    csv.field_size_limit(LONGEST_LINE)
    # A CR ends lines if it ends the first. Elsewhere it is a space, which `csv` would refuse.
    start, first = next(lines := iter(lines))
    meaning, texts = "\n" if "\r" in first else " ", chain([first], (text for _, text in lines))
    parts = enumerate((part for t in texts for part in t.replace("\r", meaning).split("\n")), start)
    head = list(islice(parts, 100))
    header = find_header(path, head, columns)
    wanted, names, delimiter = columns.find(header.names), filled(header.names), header.delimiter
    width = max(index for index, name in enumerate(header.names) if name.strip()) + 1
    where = f"the header on line {header.line}" if header.line else "no header"
    reading.say(f"{path}: {where}; {_choice(header.names, wanted)}")

    body = chain((pair for pair in head if pair[0] >= header.line), parts)
    rows = (
        _tabbed(path, body, header, width) if delimiter == "\t" else _quoted(path, body, delimiter)
    )
    labels, joined, blanks = set(), [], list[int]()
    for line, cells in islice(rows, bool(header.line), None):
        if not (found := filled(cells)) and not (width == 1 and cells):
            if not columns.labelled and (width == 1 or cells[1:]):  # a row, if others follow
                blanks.append(line)
            continue
        yield from ((blank, [""]) for blank in blanks)
        blanks.clear()
        if header.line and width > 1 and sorted(found) == sorted(names):  # as in joined files
            if found != names:
                raise InputError(f"{path}, line {line}: a second header, in another order")
        elif not _fits(cells, width):
            advice = f"; text that holds {delimiter!r} needs quotes" * (len(cells) > width)
            model = "the header" if header.line else "the first row"
            yield line, f"{len(cells)} fields, but {model} has {width}{advice}"
        else:
            yield line, [cells[index] for index in wanted]
            if columns.labelled:  # two stray quotes make one valid field of the rows between them
                labels.add(_kind(cells[wanted[-1]]))
                split = [part.split(delimiter) for part in delimiter.join(cells).split("\n")]
                if split[1:] and min(map(len, split)) >= width:
                    place = -1 if wanted[-1] == width - 1 else wanted[-1]
                    joined.append((line, [_kind(part[place]) for part in split]))
    for line, found_labels in joined:
        if labels.issuperset(found_labels):
            cause = f"a stray quote joins {len(found_labels)} lines that each look like a row"
            raise InputError(f"{path}, line {line}: {cause}; {_QUOTING}")


def _kind(label: str) -> int:
    """The same for one label, and for all scores. A hash, since the cell may be a text."""
    return 0 if _FRACTION.fullmatch(label.strip()) else hash(label.strip()) or 1


def _tabbed(path: Path | str, lines: Lines, header: Header, width: int) -> Cells:
    """Most TSV has no quoting, so a quote is text unless the file shows a writer's quoting.

    Taking a stray quote for the start of a field would swallow the rows up to the next one. Only
    the whole file tells, so it goes to the disk on its way.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:

        def again() -> Iterator[tuple[int, str]]:
            spool.seek(0)
            return enumerate((line[:-1] for line in spool), start)

        start, misfits, unquoted_rows, is_quoted = 0, 0, 0, False
        for number, line in lines:
            start, cells = start or number, line.split("\t")
            spool.write(line + "\n")
            misfits += not _fits(cells, width)
            enclosed = list(filter(_QUOTED.fullmatch, cells))
            unquoted_rows += bool(line.strip() and not enclosed)
            is_quoted |= any(number == header.line or '""' in cell[1:-1] for cell in enclosed)
        try:  # perhaps a quoted field holds a tab or a line break
            trial = _quoted(path, again(), "\t")
            is_csv = misfits and sum(not _fits(cells, width) for _, cells in trial) < misfits
        except InputError:
            is_csv = False
        if is_csv:
            yield from _quoted(path, again(), "\t")
            return
        for number, line in again():
            cells = line.split("\t") if line else []
            if is_quoted or not unquoted_rows:
                cells = [c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in cells]
            yield number, cells


def _quoted(path: Path | str, lines: Lines, delimiter: str) -> Cells:
    first, opening = next(lines := iter(lines))
    start, text = first, (line + "\n" for _, line in chain([(first, opening)], lines))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: a stray quote ({error}); {_QUOTING}") from None


def _fits(cells: list[str], width: int) -> bool:
    """An empty row does too."""
    return not "".join(cells[width if len(cells) >= width else 0 :]).strip()
