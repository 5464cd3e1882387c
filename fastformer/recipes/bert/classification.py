"""A class, a score or a set of labels for each text or pair, as a task of the training loop."""

import statistics
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastformer.models import folders
from fastformer.models.bert.task_heads import BertForSequenceClassification
from fastformer.recipes.bert import labels, metrics
from fastformer.recipes.bert.finetuning import Finetuning, Recipe, listing, predates_tasks
from fastformer.recipes.bert.labels import CLASSIFICATION, MULTI_LABEL, REGRESSION, LabelColumn
from fastformer.recipes.bert.rows import Rows, rows_of_texts
from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.digest import Digest
from fastformer.recipes.run import Run
from fastformer.recipes.tables import Record, as_class
from fastformer.recipes.task import HOST
from fastformer.recipes.text_files import InputError

TASK = "task.json"  # says whether a classifier reads pairs
PROBLEM_TYPES = {REGRESSION: "regression", MULTI_LABEL: "multi_label_classification"}


class _Table:
    def __init__(self, task: "Classification", path: Path, records: Iterable[Record]) -> None:
        self.rows, self.column, self.digest = (
            Rows(task.tokenizer),
            LabelColumn(path),
            Digest(),
        )
        self.values: list[Any] = []  # what each distinct label means: a name, a score or names
        halves = 0
        for block in text_blocks(records, lambda record: sum(map(len, record.texts))):
            if len(block[0].texts) != task.texts:
                raise InputError(f"only one of {task.recipe.train} and {path} holds pairs of texts")
            for row in rows_of_texts(task.tokenizer, [r.texts for r in block], task.limit):
                self.rows.append(row)
            for record in block:
                line, texts, label = record
                self.column.add(
                    Record(line, texts, labels.respelt(label)) if task.tidies_labels else record
                )
                halves += not all(texts)
                self.digest.add((texts, as_class(label)))
        if halves:
            task.run.say(f"{path}: {halves:,} pairs have an empty text")

    def examples(self) -> "array[int]":
        rows = enumerate(self.column.rows)
        return array("i", (row for row, cell in rows if self.values[cell] is not None))

    def labels(self, examples: Iterable[int]) -> Iterator[Any]:
        return (self.values[self.column.rows[example]] for example in examples)


class Classification(Finetuning):
    def __init__(
        self,
        run: Run,
        recipe: Recipe,
        records: Iterator[Record],
        valid_records: Iterator[Record] | None,
        flags: Sequence[str] = (),
    ) -> None:
        """`flags` names the labels, if each has a column of its own."""
        first = next(records)
        self.texts, self.flags = len(first.texts), flags
        self.tidies_labels = not predates_tasks(run)
        super().__init__(run, recipe, pairs=self.texts == 2)
        self.train = _Table(self, recipe.train, chain([first], records))
        self._skip_unlabelled(self.train.column)
        self.task = recipe.task or self._guess_task()
        if not self.tidies_labels and self.task != CLASSIFICATION:
            raise InputError(f"cannot resume {run.folder}: it was started as a {CLASSIFICATION}")
        lines = self._interpret(self.train)
        names = (
            ["score"]
            if self.task == REGRESSION
            else labels.in_order(recipe.train, lines, self.tidies_labels)
        )
        self.rows, self.examples = self.train.rows, self.train.examples()
        self._describe(names)
        self._summarize(recipe.train, "rows", self.rows, self.examples)

        self.valid = None
        if recipe.valid and valid_records:
            self.valid = _Table(self, recipe.valid, valid_records)
            self._skip_unlabelled(self.valid.column)
            for name, line in self._interpret(self.valid).items():
                if name not in lines:
                    cause = f"the label {name!r} is not in {recipe.train}"
                    raise InputError(f"{recipe.valid}, line {line}: {cause}")
            self._summarize(recipe.valid, "rows", self.valid.rows, self.valid.examples())
            self.valid_digest = str(self.valid.digest)
            self.metrics = {
                CLASSIFICATION: ("accuracy", *["f1"] * (len(names) == 2), "macro_f1", "matthews"),
                REGRESSION: ("pearson", "spearman"),
                MULTI_LABEL: ("micro_f1", "macro_f1", "accuracy"),
            }[self.task]

        self._depend_on(self.task, self.train.digest)
        self._load(BertForSequenceClassification, names, PROBLEM_TYPES.get(self.task))
        self.ids = self.model.config.label2id
        self.positive = self.ids[names[-1]]
        if self.task == REGRESSION and self.source.config().num_labels > 1:
            # At a fine-tuning rate, a new head would spend the run on reaching the mean.
            mean = statistics.fmean(self.train.labels(self.examples))
            nn.init.constant_(self.model.get_parameter("classifier.bias"), mean)

    def inputs(self, part: Sequence[int], batch: Sequence[int]) -> dict[str, Tensor]:
        inputs = self.tokenizer.inputs([self.rows[example] for example in part], HOST)
        share = torch.tensor(len(part) / len(batch))
        return inputs | {"labels": self._targets(self.train, part), "share": share}

    def validate(self) -> dict[str, float]:
        if not self.valid:
            return {}
        examples = self.valid.examples()
        given = torch.stack([*self.predictor.logits(map(self.valid.rows.__getitem__, examples))])
        if self.task == CLASSIFICATION:
            given = given.argmax(1)
        else:
            given = given[:, 0] if self.task == REGRESSION else (given > 0).float()
        true = self._targets(self.valid, examples)
        return metrics.score(self.metrics, true.numpy(), given.numpy(), positive=self.positive)

    def save(self, folder: Path) -> None:
        super().save(folder)
        folders.write_json(folder / TASK, {"texts": self.texts})

    def _targets(self, table: _Table, examples: Sequence[int]) -> Tensor:
        found = table.labels(examples)
        if self.task == MULTI_LABEL:
            targets = torch.zeros(len(examples), len(self.ids))
            for target, names in zip(targets, found, strict=True):
                target[[self.ids[name] for name in names]] = 1
            return targets
        return torch.tensor([x if self.task == REGRESSION else self.ids[x] for x in found])

    def _skip_unlabelled(self, column: LabelColumn) -> None:
        if self.tidies_labels:
            markers = column.unlabelled(self.recipe.no_label, self.train.column.cells)
            self.run.say(*column.skip(markers), *column.skip_total())

    def _guess_task(self) -> str:
        if self.run.checkpoint:
            return self.run.state["identity"].get("task", CLASSIFICATION)
        return labels.guess_task(self.train.column)

    def _interpret(self, table: _Table) -> dict[str, int]:
        """Sets the table's values, and returns the labels that they name, with a line of each."""
        column = table.column
        if "" in column.cells:  # among joined names it is the empty set, which lists write as []
            if self.task == MULTI_LABEL and not any(cell[:1] == "[" for cell in column.cells):
                self.run.say(f"{column.path}: an empty cell counts as having none of the labels")
            else:
                self.run.say(*column.skip([""]))
        if not column.labels:
            raise InputError(f"{column.path} has no row with a label")
        found: dict[str, Any]
        if self.task == REGRESSION:
            found = labels.scores(column)
        elif self.task == MULTI_LABEL:
            found = labels.label_sets(column, self.flags)
        else:
            found = {cell: as_class(cell) for cell in column.labels}
        table.values = [found.get(cell) for cell in column.cells]
        lines: dict[str, int] = {}
        if self.task == REGRESSION:
            return lines
        for cell in column.labels:
            value = table.values[column.cells[cell]]
            for name in value if self.task == MULTI_LABEL else [value]:
                lines.setdefault(name, column.line(cell))
        return lines

    def _describe(self, names: list[str]) -> None:
        advice = "" if self.recipe.task else "; --task chooses another task"
        if self.task == REGRESSION:
            scores = [score for score in self.train.values if score is not None]
            about = f"scores from {min(scores):g} to {max(scores):g}"
        else:
            about = listing(names)
        if self.task == CLASSIFICATION:
            advice = advice and labels.other_readings(names)
            self.run.say(*self.train.column.rare())
        self.run.say(f"{self.task.capitalize()}, with {about}{advice}")
