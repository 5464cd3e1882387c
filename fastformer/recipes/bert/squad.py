"""SQuAD's JSON, versions 1.1 and 2.0, and its two metrics."""

import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fastformer.recipes.text_files import InputError, read_text

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_HALF = re.compile("[\ud800-\udfff]")
_KINDS = {list: "a list", str: "text", int: "a whole number"}


class Answer(NamedTuple):
    text: str
    start: int  # in characters


class Question(NamedTuple):
    id: str
    text: str
    context: str
    answers: list[Answer]  # empty if there is none, or if they are withheld

    def place(self) -> tuple[int, int] | None:
        """The characters of the first answer that is where it says, without space around it."""
        for text, start in self.answers:
            if text.strip() and start >= 0 and self.context.startswith(text, start):
                return start + len(text) - len(text.lstrip()), start + len(text.rstrip())
        return None


class Squad(NamedTuple):
    questions: list[Question]
    has_unanswerable: bool  # version 2.0


def looks_like_squad(path: Path, encoding: str | None) -> bool:
    with closing(read_text(path, encoding)) as pieces:
        head = "".join(piece[:10_000] for piece in islice(pieces, 20))
    return bool(re.search(r'(?s)"data"\s*:\s*\[.*"paragraphs"\s*:\s*\[', head))


def read_squad(path: Path | str, encoding: str | None, labelled: bool) -> Squad:
    try:
        top = json.loads("".join(read_text(path, encoding)).lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not SQuAD's JSON, which is one object: "
            f"{error.msg} at column {error.colno}"
        ) from None

    def field(entry: Any, where: str, name: str, kind: type) -> Any:
        value = entry.get(name) if isinstance(entry, dict) else None
        if (name, type(value)) == ("id", int):
            return str(value)
        if type(value) is not kind:
            raise InputError(f"{path}: {where} must have {name!r}, as {_KINDS[kind]}")
        # JSON may spell half of a surrogate pair, which no tokenizer takes.
        return _HALF.sub("\ufffd", str(value)) if kind is str and name != "id" else value

    def entries(entry: Any, where: str, name: str) -> Iterator[tuple[Any, str]]:
        items = enumerate(field(entry, where or "the top level", name, list))
        return ((item, f"{where}.{name}[{index}]".lstrip(".")) for index, item in items)

    questions: dict[str, Question] = {}
    is_second = isinstance(top, dict) and str(top.get("version")).lstrip("vV").startswith("2")
    for article in entries(top, "", "data"):
        for paragraph in entries(*article, "paragraphs"):
            context = field(*paragraph, "context", str)
            for entry, where in entries(*paragraph, "qas"):
                name, text = (field(entry, where, key, str) for key in ("id", "question"))
                if name in questions:
                    raise InputError(f"{path}: {where} repeats the id {name!r}")
                is_second |= "is_impossible" in entry
                is_given = labelled and entry.get("is_impossible") is not True
                answers = [
                    Answer(field(*answer, "text", str), field(*answer, "answer_start", int))
                    for answer in (entries(entry, where, "answers") if is_given else ())
                ]
                questions[name] = Question(name, text, context, answers)
    if not questions:
        raise InputError(f"{path} holds no question")
    if labelled and not any(question.answers for question in questions.values()):
        raise InputError(f"no question of {path} has an answer")
    lacks_answers = labelled and not all(question.answers for question in questions.values())
    return Squad(list(questions.values()), lacks_answers or (is_second and not labelled))


def score(questions: Sequence[Question], given: Mapping[str, str]) -> dict[str, float]:
    """In per cent, each against the closest true answer (Rajpurkar et al., 2016 and 2018)."""
    exact, overlap = [], []
    for question in questions:
        found = _words(given[question.id])
        true = [words for answer in question.answers if (words := _words(answer.text))] or [[]]
        exact.append(found in true)
        overlap.append(max(_f1(words, found) for words in true))
    return {"f1": 100 * fmean(overlap), "exact_match": 100 * fmean(exact)}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(true: list[str], found: list[str]) -> float:
    shared = (Counter(true) & Counter(found)).total()
    return 2 * shared / (len(true) + len(found)) if true or found else 1.0
