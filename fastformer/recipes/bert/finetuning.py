"""Classifying texts and tagging words, as tasks of the training loop."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from fastformer.models import folders
from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.model import (
    IGNORED,
    BertForSequenceClassification,
    BertForTokenClassification,
    Pretrained,
)
from fastformer.models.bert.tokenizer import Row, padded
from fastformer.recipes.bert import common, conll, prediction
from fastformer.recipes.bert.tables import Columns, Record, read_table
from fastformer.recipes.run import Run
from fastformer.recipes.text_files import InputError

TASK = "task.json"  # says whether a classifier reads pairs


@dataclass(frozen=True)
class Recipe:
    model: str
    batch_size: int
    max_length: int | None


class Labelled(NamedTuple):
    row: Row
    labels: list[int]  # one, or one for each position
    counted: int  # those that are not ignored


class Finetuning(common.BertTask[Labelled]):
    examples: list[Labelled]

    def __init__(
        self, run: Run, recipe: Recipe, kind: type[Pretrained], labels: list[str], data: str
    ) -> None:
        run.depends_on(asdict(recipe) | {"data": data})
        self.seed, self.batch_size = run.settings.seed, recipe.batch_size
        names = Source(run.checkpoint or common.locate(recipe.model)).config().id2label
        known = [names[index] for index in range(len(names))]
        labels = known if sorted(known) == sorted(labels) else labels  # a head keeps its order
        self.model, self.tokenizer = common.start_from(
            run,
            kind,
            recipe.model,
            id2label=dict(enumerate(labels)),
            problem_type=None,
            ignore_mismatched_sizes=True,  # the start may be a classifier of other labels
        )
        if known != labels and len(known) == len(labels) and known[0] != "LABEL_0":
            self.model._initialize(self.model.get_submodule("classifier"))
            run.say(f"{recipe.model} has other labels, so the classifier starts afresh")
        run.say(f"{len(labels)} labels: {', '.join(labels[:20])}{', ...' * (len(labels) > 20)}")

    def batches(self, epoch: int) -> list[list[Labelled]]:
        return common.shuffled_batches(self.examples, self.batch_size, self.seed, epoch)

    def tokens(self, example: Labelled) -> int:
        return len(example.row.ids)

    def loss(self, model: nn.Module, part: Sequence[Labelled], batch: Sequence[Labelled]) -> Tensor:
        rows, labels, counts = zip(*part, strict=True)
        device = self.model.device
        inputs = self.tokenizer.inputs(rows, device) | {"labels": padded(labels, IGNORED, device)}
        return model(**inputs).loss * (sum(counts) / sum(example.counted for example in batch))


class Classification(Finetuning):
    def __init__(
        self, run: Run, recipe: Recipe, train: Path, valid: Path | None, columns: Columns
    ) -> None:
        records = read_table(train, columns)
        self.valid = read_table(valid, columns) if valid else []
        labels = _label_set(train, ((record.line, record.label) for record in records))
        self.texts = len(records[0].texts)
        for line, texts, label in self.valid:
            if len(texts) != self.texts:
                raise InputError(f"only one of {train} and {valid} holds pairs of texts")
            if label not in labels:
                raise InputError(f"{valid}, line {line}: the label {label!r} is not in {train}")
        data = common.digest(record[1:] for record in records)
        super().__init__(run, recipe, BertForSequenceClassification, labels, data)
        limit = common.length_limit(self.model, recipe.max_length, pairs=self.texts == 2)

        def encode(path: Path, records: list[Record]) -> list[Row]:
            rows = prediction.rows_of_texts(self.tokenizer, [r.texts for r in records], limit)
            run.say(_summary(path, "rows", rows, limit))
            return rows

        ids, rows = self.model.config.label2id, encode(train, records)
        self.examples = [Labelled(x, [ids[r.label]], 1) for x, r in zip(rows, records, strict=True)]
        self.valid_rows = encode(valid, self.valid) if valid else []

    def validate(self) -> dict[str, float]:
        found = prediction.classify(self.model, self.tokenizer, self.valid_rows)
        return _accuracy([record.label for record in self.valid], [label for label, _ in found])

    def save(self, folder: Path) -> None:
        super().save(folder)
        folders.write_json(folder / TASK, {"texts": self.texts})


class Tagging(Finetuning):
    """A word's tag goes on its first piece."""

    def __init__(
        self, run: Run, recipe: Recipe, train: Path, valid: Path | None, columns: conll.Columns
    ) -> None:
        sentences = conll.read_conll(train, columns)
        self.valid = conll.read_conll(valid, columns) if valid else []
        tags = _label_set(train, (pair for s in sentences for pair in enumerate(s.tags, s.line)))
        data = common.digest(sentence[1:] for sentence in sentences)
        super().__init__(run, recipe, BertForTokenClassification, tags, data)
        self.limit = common.length_limit(self.model, recipe.max_length)
        self.examples = [self._align(sentence) for sentence in sentences]
        run.say(_summary(train, "sentences", [e.row for e in self.examples], self.limit))
        if erased := sum(not example.counted for example in self.examples):
            run.say(f"{train}: left out {erased:,} sentences that the tokenizer erases")
            self.examples = [example for example in self.examples if example.counted]
        if valid:
            run.say(
                _summary(valid, "sentences", [self._align(s).row for s in self.valid], self.limit)
            )
        if unseen := {tag for sentence in self.valid for tag in sentence.tags} - set(tags):
            run.say(f"{valid} has tags that {train} lacks: {', '.join(sorted(unseen))}")

    def _align(self, sentence: conll.Sentence) -> Labelled:
        row, spans = self.tokenizer.row_of_words(self.tokenizer.words(sentence.words), self.limit)
        ids, labels = self.model.config.label2id, [IGNORED] * len(row.ids)
        for span, tag in zip(spans, sentence.tags, strict=False):
            if span:
                labels[span.start] = ids.get(tag, IGNORED)
        return Labelled(row, labels, len(labels) - labels.count(IGNORED))

    def validate(self) -> dict[str, float]:
        words = [sentence.words for sentence in self.valid]
        found, _ = prediction.tag(self.model, self.tokenizer, words, self.limit)
        true, given = [s.tags for s in self.valid], [[tag for tag, _ in tags] for tags in found]
        metrics = _accuracy(*([tag for tags in side for tag in tags] for side in (true, given)))
        marks_entities = metrics and conll.OUTSIDE in self.model.config.label2id
        return conll.entity_scores(true, given) | metrics if marks_entities else metrics


def _label_set(path: Path, labels: Iterable[tuple[int, str]]) -> list[str]:
    """In order, with numbers by their value."""
    first: dict[str, tuple[int, str]] = {}
    for line, label in labels:
        other_line, other = first.setdefault(label.casefold(), (line, label))
        if other != label:
            raise InputError(
                f"{path}, line {line}: the label {label!r} differs only in case from {other!r} "
                f"on line {other_line}; spell them alike"
            )
    found = sorted(label for _, label in first.values())
    if len(found) < 2:
        raise InputError(f"{path} has only the label {found[0]!r}, and training needs two")
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in found)
    return sorted(found, key=float) if are_numbers else found


def _summary(path: Path, unit: str, rows: Sequence[Row], limit: int) -> str:
    cut = sum(row.truncated for row in rows)
    return f"{path}: {len(rows):,} {unit}, {cut:,} truncated to {limit} tokens"


def _accuracy(true: Sequence[str], given: Sequence[str]) -> dict[str, float]:
    right = sum(a == b for a, b in zip(true, given, strict=True))
    return {"accuracy": 100 * right / len(true)} if true else {}
