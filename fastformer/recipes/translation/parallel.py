"""Parallel text, in two files or in two columns of one."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fastformer.recipes.headers import Columns, MissingColumnError
from fastformer.recipes.tables import Record, stream_table
from fastformer.recipes.text_files import InputError, Reading, read_lines
from fastformer.recipes.translation.vocabulary import tidy

_MOST_VOCABULARY_PAIRS = 500_000
_MOST_VOCABULARY_CHARACTERS = 10_000  # of a line; a longer one is no sentence
_USUAL_COLUMNS = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_PLAIN = Reading()


class ParallelText:
    """Reads both files through on creation, so that any fault shows before the slow work."""

    def __init__(
        self, source: Path, target: Path, reading: Reading = _PLAIN, resuming: bool = False
    ) -> None:
        self.paths, self.name, self.reading = (source, target), f"{source}, {target}", reading
        first, second = surveys = _Survey(source), _Survey(target)
        for survey in surveys:
            for line in read_lines(survey.path, reading.encoding):
                survey.add(line)
        self._conclude(surveys)
        if first.lines != second.lines and first.last != second.last:  # blank ends may differ
            raise InputError(
                f"{source} has {first.lines:,} lines and {target} has {second.lines:,}; "
                "each line must translate the same line of the other file"
            )
        if self.digests[0] == self.digests[1]:
            note = (
                f"{source} and {target} are the same text, so a model learns to copy it; "
                "for two columns in one file, pass --train and --valid"
            )
            if 2 * first.tabbed > first.lines and not resuming:
                raise InputError(note)
            reading.say(note)

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Those with text on both sides."""
        return ((a, b) for a, b in self._rows() if a.strip() and b.strip())

    def sample(self) -> Iterator[str]:
        """Sentences of both languages from all over the corpus, enough for a vocabulary."""
        stride = -(-self.lines // _MOST_VOCABULARY_PAIRS)
        for pair in islice(self.pairs(), 0, None, stride):
            yield from (sentence[:_MOST_VOCABULARY_CHARACTERS] for sentence in pair)

    def _rows(self) -> Iterable[Sequence[str]]:
        return zip(*(read_lines(path, self.reading.encoding) for path in self.paths), strict=False)

    def _conclude(self, surveys: Sequence["_Survey"]) -> None:
        for survey in surveys:
            if not survey.last:
                raise InputError(f"{survey.path} has no text")
        self.lines = min(survey.lines for survey in surveys)
        self.digests = tuple(f"sha256:{survey.digest.hexdigest()[:16]}" for survey in surveys)


class ParallelTable(ParallelText):
    def __init__(self, path: Path, columns: Sequence[str], reading: Reading = _PLAIN) -> None:
        """Without `columns`, they have the usual names or are the only two."""
        self.path, self.name, self.reading = path, str(path), reading._replace(say=_PLAIN.say)
        surveys = _Survey(path), _Survey(path)
        self.columns = Columns(columns or self._usual_columns(), labelled=False)
        for record in stream_table(path, self.columns, reading):
            for survey, text in zip(surveys, record.texts or ("", ""), strict=True):
                survey.add(text)
        self._conclude(surveys)

    def _rows(self) -> Iterable[Sequence[str]]:
        return filter(None, (r.texts for r in stream_table(self.path, self.columns, self.reading)))

    def _usual_columns(self) -> Sequence[str]:
        def first_row(*names: str) -> Record | None:
            reading = self.reading._replace(skip_bad_rows=True)
            with suppress(MissingColumnError):
                return next(stream_table(self.path, Columns(names, labelled=False), reading))
            return None

        if found := next((names for names in _USUAL_COLUMNS if first_row(*names)), None):
            return found
        third = first_row("3")
        if first_row("1", "2") and not (third and third.texts):
            return "1", "2"
        raise InputError(
            f"{self.path} does not have just two columns, separated by tabs or commas; "
            "choose two with --source-column and --target-column"
        )


class _Survey:
    """A side's lines, the last one with text, and a digest that the file's form does not affect."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} must be a regular file, since it is read more than once")
        self.path, self.digest = path, hashlib.sha256()
        self.lines = self.last = self.tabbed = 0

    def add(self, line: str) -> None:
        self.lines += 1
        self.tabbed += "\t" in line
        if text := tidy(line):
            self.last = self.lines
            self.digest.update(f"{self.lines} {text}\n".encode())
