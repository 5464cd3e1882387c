"""A tag for each word, as a task of the training loop. It is learnt on the word's first piece."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fastformer.models.bert.model import IGNORED
from fastformer.models.bert.task_heads import BertForTokenClassification
from fastformer.models.bert.tokenizer import padded
from fastformer.recipes.bert import labels, metrics
from fastformer.recipes.bert.conll import Sentence
from fastformer.recipes.bert.finetuning import Finetuning, Recipe, listing
from fastformer.recipes.bert.rows import Rows, rows_of_words
from fastformer.recipes.digest import Digest
from fastformer.recipes.run import Run
from fastformer.recipes.tables import Record
from fastformer.recipes.task import HOST
from fastformer.recipes.text_files import InputError


def words_of(cell: str) -> list[str]:
    words = labels.as_list(cell)
    return cell.split() if words is None else words


def tagged_sentences(path: Path, records: Iterable[Record]) -> Iterator[Sentence]:
    """From a table with a list of words and a list of tags in each row."""
    for line, texts, label in records:
        words, tags = words_of(texts[0]), words_of(label)
        if len(words) != len(tags) or texts[1:]:
            raise InputError(
                f"{path}, line {line}: expected a tag for each word of one text, and found "
                f"{len(tags)} for {len(words)}; see --text-column, --label-column and --task"
            )
        if words:
            yield Sentence(line, words, tags)


class Tagging(Finetuning):
    def __init__(
        self,
        run: Run,
        recipe: Recipe,
        sentences: Iterable[Sentence],
        valid_sentences: Iterable[Sentence] | None,
    ) -> None:
        super().__init__(run, recipe)
        self.rows, self.counted, data = Rows(self.tokenizer), array("i"), Digest()
        self.tags = array("i")  # beside each of the rows' ids, numbered as they first occur
        numbers: dict[str, int] = {}
        lines: dict[str, int] = {}
        for sentence in sentences:
            data.add(sentence[1:])
            for tag in sentence.tags:
                numbers.setdefault(tag, len(numbers))
                lines.setdefault(tag, sentence.line)
            row, spans = next(rows_of_words(self.tokenizer, sentence.words, self.limit))
            tags = [IGNORED] * len(row.ids)
            for span, tag in zip(spans, sentence.tags, strict=False):
                if span:
                    tags[span.start] = numbers[tag]
            self.rows.append(row)
            self.tags.extend(tags)
            self.counted.append(len(tags) - tags.count(IGNORED))
        names = labels.in_order(recipe.train, lines)
        run.say(f"Tagging, with {listing(names)}")
        self.examples = array("i", (row for row, count in enumerate(self.counted) if count))
        self._summarize(recipe.train, "sentences", self.rows, range(len(self.rows)))
        if erased := len(self.rows) - len(self.examples):
            run.say(f"{recipe.train}: left out {erased:,} sentences that the tokenizer erases")

        self.valid = list(valid_sentences or ())
        if self.valid:
            run.say(f"{recipe.valid}: {len(self.valid):,} sentences")
            self.valid_digest = str(Digest(sentence[1:] for sentence in self.valid))
            self.metrics = (*["f1", "precision", "recall"] * (metrics.OUTSIDE in names), "accuracy")
        if unseen := {tag for sentence in self.valid for tag in sentence.tags} - set(names):
            run.say(
                f"{recipe.valid} has tags that {recipe.train} lacks: {', '.join(sorted(unseen))}"
            )
        self._depend_on(labels.TAGGING, data)
        self._load(BertForTokenClassification, names)
        self.ids = {numbers[name]: index for name, index in self.model.config.label2id.items()}

    def inputs(self, part: Sequence[int], batch: Sequence[int]) -> dict[str, Tensor]:
        starts = self.rows.starts
        inputs = self.tokenizer.inputs([self.rows[example] for example in part], HOST)
        tags = [[self.ids.get(t, t) for t in self.tags[starts[e] : starts[e + 1]]] for e in part]
        share = sum(self.counted[e] for e in part) / sum(self.counted[e] for e in batch)
        return inputs | {"labels": padded(tags, IGNORED, HOST), "share": torch.tensor(share)}

    def validate(self) -> dict[str, float]:
        if not self.valid:
            return {}
        found = self.predictor.tag([sentence.words for sentence in self.valid], self.limit)
        true, given = [s.tags for s in self.valid], [[tag for tag, _ in tags] for tags in found]
        words = ([tag for tags in side for tag in tags] for side in (true, given))
        accuracy = metrics.score(["accuracy"], *words)
        return metrics.entity_scores(true, given) | accuracy if "f1" in self.metrics else accuracy
