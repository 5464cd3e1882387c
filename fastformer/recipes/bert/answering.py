"""A question beside overlapping windows of its context, and the best span among them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fastformer.models.bert.pretrained import Pretrained
from fastformer.models.bert.tokenizer import Row, WordPieces
from fastformer.recipes.bert.prediction import BATCH_TOKENS
from fastformer.recipes.bert.squad import Question
from fastformer.recipes.blocks import blocks

# In tokens, as in BERT's own recipe (Devlin et al., 2019)
MAX_LENGTH, STRIDE, _LONGEST_QUESTION, LONGEST_ANSWER = 384, 128, 64, 30


class Window(NamedTuple):
    question: Question
    row: Row
    offsets: list[tuple[int, int]]  # the characters of each context token in the row
    characters: tuple[int, int]  # all that lies between the tokens before it and those after it


@dataclass
class Windows:
    tokenizer: WordPieces
    limit: int
    stride: int = STRIDE
    cut_questions: int = 0  # so far

    def of(self, questions: Iterable[Question]) -> Iterator[Window]:
        """At least one for each question. Neighbours share half of their context or more."""
        longest = min(_LONGEST_QUESTION, (self.limit - 3) // 2)
        for context, group in groupby(questions, lambda question: question.context):
            ids, offsets = self.tokenizer.located(context)
            for question in group:
                asked = self.tokenizer.encode([question.text], longest)[0]
                self.cut_questions += len(asked) > longest
                room = self.limit - 3 - len(asked := asked[:longest])
                step = max(1, min(self.stride, room // 2))
                for start in range(0, max(0, len(ids) - room) + step, step):
                    end = start + room
                    row = self.tokenizer.row(asked, ids[start:end], self.limit)
                    before = offsets[start - 1][1] if start else 0
                    after = offsets[end][0] if end < len(ids) else len(context)
                    yield Window(question, row, offsets[start:end], (before, after))


@torch.no_grad()
def answer(
    model: Pretrained,
    windows: Windows,
    questions: Iterable[Question],
    may_abstain: bool,
    longest: int = LONGEST_ANSWER,
    batch_tokens: int = BATCH_TOKENS,
) -> dict[str, str]:
    """By id. The answer is "" where [CLS] outscores the best span in every window."""
    best: dict[str, tuple[float, str]] = {}
    nothing: dict[str, float] = {}
    for batch in blocks(windows.of(questions), lambda window: len(window.row.ids), batch_tokens):
        output = model(**windows.tokenizer.inputs([window.row for window in batch], model.device))
        logits = torch.stack((output.start_logits, output.end_logits), 1).float().cpu()
        if not logits.isfinite().all():
            raise FloatingPointError("the model's scores are not finite")
        for window, own in zip(batch, logits, strict=True):
            name, found = window.question.id, _best_span(window, own, longest)
            best[name] = max(best.get(name, found), found, key=lambda pair: pair[0])
            nothing[name] = min(nothing.get(name, math.inf), float(own[:, 0].sum()))
    return {
        name: "" if may_abstain and nothing[name] > score else text
        for name, (score, text) in best.items()
    }


def _best_span(window: Window, logits: Tensor, longest: int) -> tuple[float, str]:
    """`logits` are [start or end, length]."""
    offsets, first = window.offsets, window.row.second_start
    if not offsets:
        return -math.inf, ""
    starts, ends = logits[:, first : first + len(offsets)]
    longest = min(longest, len(offsets))
    following = torch.cat((ends, ends.new_full((longest - 1,), -math.inf))).unfold(0, longest, 1)
    score, index = (starts[:, None] + following).flatten().max(0)
    start, extra = divmod(int(index), longest)
    return float(score), window.question.context[offsets[start][0] : offsets[start + extra][1]]
