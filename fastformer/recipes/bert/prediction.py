"""The labels that a fine-tuned model gives to texts, and the tags that it gives to words."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastformer.models.bert.model import Pretrained
from fastformer.models.bert.tokenizer import Row, WordPieces
from fastformer.recipes.bert.common import inference_batches
from fastformer.recipes.bert.conll import OUTSIDE

Prediction = tuple[str, float]  # a label, and its probability


def rows_of_texts(tokenizer: WordPieces, texts: Sequence[Sequence[str]], limit: int) -> list[Row]:
    """Each item is one text or a pair."""
    encoded = iter(tokenizer.encode([text for item in texts for text in item]))
    return [tokenizer.row(next(encoded), next(encoded) if t[1:] else None, limit) for t in texts]


def classify(model: Pretrained, tokenizer: WordPieces, rows: Sequence[Row]) -> list[Prediction]:
    logits = _logits(model, tokenizer, rows)
    return [_best(model, row_logits[None])[0] for row_logits in logits]


def tag(
    model: Pretrained, tokenizer: WordPieces, sentences: Sequence[Sequence[str]], limit: int
) -> tuple[list[list[Prediction]], int]:
    """A word's tag is that of its first piece. Also counts the sentences that were too long.

    Every word needs a tag, so those past the limit go on in another row.
    """
    parts, too_long = [], 0
    for index, sentence in enumerate(sentences):
        words = tokenizer.words(sentence)
        too_long += sum(len(word.ids) for word in words) > limit - 2
        while words:
            row, spans = tokenizer.row_of_words(words, limit)
            parts.append((index, row, spans))
            words = words[len(spans) :]
    results: list[list[Prediction]] = [[] for _ in sentences]
    logits = _logits(model, tokenizer, [row for _, row, _ in parts])
    for (index, _, spans), row_logits in zip(parts, logits, strict=True):
        best = _best(model, row_logits)
        results[index] += [best[span.start] if span else (OUTSIDE, 1.0) for span in spans]
    return results, too_long


@torch.no_grad()
def _logits(model: Pretrained, tokenizer: WordPieces, rows: Sequence[Row]) -> Iterator[Tensor]:
    for batch in inference_batches(len(row.ids) for row in rows):
        yield from model(**tokenizer.inputs(rows[batch], model.device)).logits.float().cpu()


def _best(model: Pretrained, logits: Tensor) -> list[Prediction]:
    scores, classes = (values.tolist() for values in logits.softmax(1).max(1))
    return [(model.config.id2label[c], score) for c, score in zip(classes, scores, strict=True)]
