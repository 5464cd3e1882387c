"""Extractive question answering, as a task of the training loop. An example is a window."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from fastformer.models import BertForQuestionAnswering, folders
from fastformer.recipes.bert import answering, common, squad
from fastformer.recipes.bert.classification import TASK
from fastformer.recipes.bert.finetuning import Finetuning, Recipe
from fastformer.recipes.bert.labels import QUESTION_ANSWERING
from fastformer.recipes.bert.prediction import BATCH_TOKENS
from fastformer.recipes.bert.rows import Rows
from fastformer.recipes.digest import Digest
from fastformer.recipes.run import Run
from fastformer.recipes.task import HOST
from fastformer.recipes.text_files import InputError

_NO_ANSWER = (0, 0)  # [CLS]
_NAMED = 20  # ids in a note


class QuestionAnswering(Finetuning):
    def __init__(self, run: Run, recipe: Recipe, stride: int, encoding: str | None) -> None:
        super().__init__(run, recipe, pairs=True)
        questions, self.may_abstain = squad.read_squad(recipe.train, encoding, labelled=True)
        self.valid = squad.read_squad(recipe.valid, encoding, True)[0] if recipe.valid else []
        self.limit = recipe.max_length or min(self.limit, answering.MAX_LENGTH)
        self.windows = answering.Windows(self.tokenizer, self.limit, stride)

        misplaced = [q.id for q in questions if q.answers and not q.place()]
        self.rows, self.positions, unheld = Rows(self.tokenizer), [], []
        placed = (question for question in questions if question.place() or not question.answers)
        for question, group in groupby(self.windows.of(placed), lambda window: window.question):
            found = [(window.row, _positions(window)) for window in group]
            if question.answers and all(place == _NO_ANSWER for _, place in found):
                unheld.append(question.id)
                continue
            for row, place in found:
                self.rows.append(row)
                self.positions.append(place)
        self.examples = array("i", range(len(self.rows)))
        self._name(recipe.train, "skipped", misplaced, "whose answer is not at its answer_start")
        self._name(recipe.train, "skipped", unheld, "whose answer fits no window")
        if all(place == _NO_ANSWER for place in self.positions):
            raise InputError(f"no answer of {recipe.train} is usable")
        run.say(
            f"{recipe.train}: {len(questions) - len(misplaced) - len(unheld):,} questions in "
            f"{len(self.rows):,} windows of at most {self.limit} tokens; "
            f"{sum(not q.answers for q in questions):,} have no answer, "
            f"and {self.windows.cut_questions:,} were truncated"
        )
        if recipe.valid:
            run.say(f"{recipe.valid}: {len(self.valid):,} questions")
            misplaced = [q.id for q in self.valid if q.answers and not q.place()]
            self._name(recipe.valid, "kept", misplaced, "whose answer is not at its answer_start")
            self.valid_digest, self.metrics = str(Digest(self.valid)), ("f1", "exact_match")
        run.depends_on({"doc_stride": stride})
        self._depend_on(QUESTION_ANSWERING, Digest(questions))
        self.model, notes = common.load_model(
            BertForQuestionAnswering, self.source, problem_type=None
        )
        run.say(*notes)

    def inputs(self, part: Sequence[int], batch: Sequence[int]) -> dict[str, Tensor]:
        inputs = self.tokenizer.inputs([self.rows[example] for example in part], HOST)
        starts, ends = torch.tensor([self.positions[example] for example in part]).T.contiguous()
        share = torch.tensor(len(part) / len(batch))
        return inputs | {"start_positions": starts, "end_positions": ends, "share": share}

    def validate(self) -> dict[str, float]:
        if not self.valid:
            return {}
        tokens = min(BATCH_TOKENS, self.run.settings.micro_batch_tokens)
        found = answering.answer(
            self.model, self.windows, self.valid, self.may_abstain, batch_tokens=tokens
        )
        return squad.score(self.valid, found)

    def save(self, folder: Path) -> None:
        super().save(folder)
        windows = {"max_length": self.limit, "doc_stride": self.windows.stride}
        folders.write_json(folder / TASK, {"may_abstain": self.may_abstain, **windows})

    def _name(self, path: Path, verb: str, ids: list[str], why: str) -> None:
        if ids:
            some = ", ".join(ids[:_NAMED]) + ", ..." * (len(ids) > _NAMED)
            self.run.say(f"{path}: {verb} {len(ids):,} questions {why}: {some}")


def _positions(window: answering.Window) -> tuple[int, int]:
    """The answer's first and last token, if the window holds all of it."""
    place, offsets = window.question.place(), window.offsets
    if not (place and offsets):
        return _NO_ANSWER
    start, end = place
    first = bisect_right(offsets, start, key=lambda offset: offset[1])
    last = bisect_left(offsets, end, key=lambda offset: offset[0]) - 1
    if first > last or start < window.characters[0] or end > window.characters[1]:
        return _NO_ANSWER
    return window.row.second_start + first, window.row.second_start + last
