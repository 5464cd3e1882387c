"""What a table's labels mean: a class, a score or a set of labels."""

import ast
import json
import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fastformer.recipes.tables import Record, as_class
from fastformer.recipes.text_files import InputError

CLASSIFICATION, REGRESSION, MULTI_LABEL, TAGGING, QUESTION_ANSWERING = TASKS = (
    "classification",
    "regression",
    "multi-label",
    "tagging",
    "question-answering",
)
SEPARATORS = ",;|"
_NO_LABEL = {"-", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#value!", "#ref!"}
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_EXPONENT = re.compile(r"-?\d(\.\d*[eE][-+]?|[eE][-+])\d{1,2}")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


class LabelColumn:
    """A file's labels as they are written. Each distinct cell is held and interpreted once."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        self.cells: dict[str, int] = {}  # with the index of each
        self.first_lines = array("q")  # by index
        self.rows = array("i")  # an index for each
        self.last = Record(0, (), "")
        self.skipped: set[str] = set()

    def add(self, record: Record) -> None:
        if record.label not in self.cells:
            self.cells[record.label] = len(self.cells)
            self.first_lines.append(record.line)
        self.rows.append(self.cells[record.label])
        self.last = record

    @property
    def labels(self) -> list[str]:
        return [cell for cell in self.cells if cell not in self.skipped]

    def line(self, cell: str) -> int:
        return self.first_lines[self.cells[cell]]

    def fault(self, cell: str, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line(cell)}: the label {cell[:60]!r} {cause}")

    def skip_total(self) -> Iterable[str]:
        """Skips a last row that sums up the others, and says so."""
        line, texts, cell = self.last
        if self.line(cell) == line and any(map(_TOTAL.fullmatch, (*texts, cell))):
            self.skipped.add(cell)
            yield f"{self.path}: skipped line {line}, a row of totals"

    def skip(self, cells: Collection[str]) -> Iterable[str]:
        self.skipped.update(cells)
        if cells:
            count = sum(self.rows.count(self.cells[cell]) for cell in cells)
            yield (
                f"{self.path}: skipped {count:,} rows with no label "
                f"({', '.join(map(repr, cells))}); --no-label sets which values mean that"
            )

    def unlabelled(self, markers: Sequence[str] | None, classes: Collection[str]) -> list[str]:
        """The cells that mean "no label", but for the empty one. "-" beside "+" is a class."""
        if markers is not None:
            return [cell for cell in self.labels if cell and {cell, as_class(cell)} & {*markers}]
        found = (cell for cell in self.labels if cell.casefold() in _NO_LABEL)
        return [cell for cell in found if cell != "-" or "+" not in classes]

    def rare(self) -> Iterable[str]:
        """Names the labels of one row each, which may be a header, a slip or a score."""
        counts = Counter(self.rows)
        if found := [cell for cell in self.labels if counts[self.cells[cell]] == 1]:
            some = ", ".join(f"{cell[:40]!r} (line {self.line(cell)})" for cell in found[:5])
            yield f"{self.path}: {len(found):,} labels have only one row: {some}"


def respelt(cell: str) -> str:
    """With accents composed, and NumPy's 1.0e+00 as 1."""
    if _EXPONENT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return unicodedata.normalize("NFC", cell)


def as_list(cell: str) -> list[str] | None:
    """A list as JSON or Python writes it, or else None."""
    for parse in (json.loads, ast.literal_eval) if cell[:1] + cell[-1:] == "[]" else ():
        with suppress(ValueError, SyntaxError, TypeError):
            items = parse(cell)
            if all(isinstance(item, str | int | float) for item in items):
                return [str(item) for item in items]
    return None


def guess_task(column: LabelColumn) -> str:
    cells = list(filter(None, column.labels))
    if any(as_list(cell) is not None for cell in cells):
        return MULTI_LABEL
    fractions = [cell for cell in cells if not re.fullmatch(r"-?\d+", as_class(cell))]
    commas = list(filter(_DECIMAL_COMMA.fullmatch, fractions))
    if commas and not any(re.fullmatch(r"\d+(,\d+){2,}", cell) for cell in cells):
        cause = f"may be a score or several labels; pass --task {REGRESSION} or {MULTI_LABEL}"
        raise column.fault(commas[0], cause)
    numbers = list(filter(_NUMBER.fullmatch, cells))
    if 2 * len(numbers) >= len(cells) and any(map(_NUMBER.fullmatch, fractions)):
        return REGRESSION
    # "anger,fear" joins labels if both occur elsewhere too. "Books, Poetry" is one, if they do not.
    parts = [_split(cell) for cell in cells]
    counts = Counter(part for found in parts for part in set(found))
    joins = any(found[1:] and all(counts[part] > 1 for part in found) for found in parts)
    return MULTI_LABEL if joins else CLASSIFICATION


def other_readings(classes: Sequence[str]) -> str:
    """Advice on classes that may be meant otherwise."""
    if any(_split(name)[1:] for name in classes):
        return f"; --task {MULTI_LABEL} would split them"
    if len(classes) > 2 and all(re.search(r"\d", name) for name in classes):
        return f"; if they are scores, pass --task {REGRESSION}"
    return ""


def scores(column: LabelColumn) -> dict[str, float]:
    commas = list(filter(_DECIMAL_COMMA.fullmatch, column.labels))
    has_points = any("." in cell for cell in column.labels)
    if commas and (has_points or all(map(_THOUSANDS.fullmatch, commas))):
        raise column.fault(
            commas[0], "has a comma that may mark thousands; write it with a point or without"
        )
    found = {}
    for cell in column.labels:
        text = cell.replace(",", ".")
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise column.fault(
                cell, f"is not a plain number; for classes, pass --task {CLASSIFICATION}"
            )
        found[cell] = float(text)
    return found


def label_sets(column: LabelColumn, flags: Sequence[str]) -> dict[str, list[str]]:
    """From lists, from joined names, or from a 0 or 1 for each label, which `flags` may name."""
    lists = {cell: as_list(cell) for cell in column.labels}
    found = {
        cell: _split(cell) if items is None else [as_class(item.strip()) for item in items]
        for cell, items in lists.items()
    }
    if malformed := [cell for cell, items in lists.items() if items is None and cell[:1] == "["]:
        raise column.fault(malformed[0], "is not a list of names or numbers")
    for cell, items in found.items():
        if any(re.fullmatch(r"0\.\d+", item) for item in items):
            raise column.fault(cell, "holds a fraction, where a label is either present or absent")
    if others := [cell for cell, items in found.items() if not {*items} <= {*_FLAGS}]:
        if flags:
            raise column.fault(others[0], f"must be 0 or 1 in each of {', '.join(flags)}")
        return found
    sizes = {len(items) for items in found.values() if items}
    if len(sizes) != 1 or sizes == {1}:
        return found
    names = flags or [str(index) for index in range(sizes.pop())]
    return {c: [n for n, x in zip(names, xs, strict=False) if _FLAGS[x]] for c, xs in found.items()}


def _split(cell: str) -> list[str]:
    return [as_class(part.strip()) for part in re.split(f"[{SEPARATORS}]", cell) if part.strip()]


def in_order(path: Path | str, lines: Mapping[str, int], strict: bool = False) -> list[str]:
    """The labels, given with a line of each. Numbers go by their value.

    Two may not differ in case alone, nor if `strict` in their letters' width or a final stop.
    """
    first: dict[str, str] = {}
    for label, line in lines.items():
        plain = re.sub(r"\b\.$", "", unicodedata.normalize("NFKC", label)) if strict else label
        if (other := first.setdefault(plain.casefold(), label)) != label:
            detail = "case" if other.casefold() == label.casefold() else "form"
            raise InputError(
                f"{path}, line {line}: the label {label!r} differs only in {detail} from {other!r} "
                f"on line {lines[other]}; spell them alike"
            )
    if len(found := sorted(lines)) < 2:
        only = f"only the label {found[0]!r}" if found else "no labels"
        raise InputError(f"{path} has {only}, and training needs two")
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in found)
    return sorted(found, key=float) if are_numbers else found
