"""The labels that a fine-tuned model gives to texts, and the tags that it gives to words."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee

import torch
from torch import Tensor

from fastformer.models.bert.pretrained import Pretrained
from fastformer.models.bert.tokenizer import Row, WordPieces
from fastformer.recipes.bert.labels import MULTI_LABEL, REGRESSION, SEPARATORS
from fastformer.recipes.bert.metrics import OUTSIDE
from fastformer.recipes.bert.rows import rows_of_words
from fastformer.recipes.blocks import blocks

BATCH_TOKENS = 4096
Prediction = tuple[str, str]  # the answer, and its probability


class Predictor:
    def __init__(
        self, model: Pretrained, tokenizer: WordPieces, batch_tokens: int = BATCH_TOKENS
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.batch_tokens = min(batch_tokens, BATCH_TOKENS)
        self.names = [name for _, name in sorted(model.config.id2label.items())]
        self.separator = next((s for s in SEPARATORS if s not in "".join(self.names)), "\t")
        self.too_long = 0  # the sentences that `tag` has met

    @torch.no_grad()
    def logits(self, rows: Iterable[Row]) -> Iterator[Tensor]:
        """Rows go in their order: without padding, sorting them would gain nothing."""
        for batch in blocks(rows, lambda row: len(row.ids), self.batch_tokens):
            logits = self.model(**self.tokenizer.inputs(batch, self.model.device)).logits
            if not logits.isfinite().all():
                raise FloatingPointError("the model's scores are not finite")
            yield from logits.float().cpu()

    def answer(self, logits: Tensor, task: str) -> Prediction:
        """Of one row."""
        if task == REGRESSION:
            return "\t".join(f"{score:.6g}" for score in logits.tolist()), ""
        if task == MULTI_LABEL:
            scored = zip(self.names, logits.sigmoid().tolist(), strict=True)
            chosen = {name: f"{score:.4f}" for name, score in scored if score > 0.5}
            return self.separator.join(chosen), self.separator.join(chosen.values())
        return self._best(logits[None])[0]

    def tag(self, sentences: Sequence[Sequence[str]], limit: int) -> list[list[Prediction]]:
        """A word's tag is that of its first piece. Words past the limit go on in another row."""
        parts, ahead = tee(
            (index, *part)
            for index, words in enumerate(sentences)
            for part in rows_of_words(self.tokenizer, words, limit)
        )
        results: list[list[Prediction]] = [[] for _ in sentences]
        every_logits = self.logits(row for _, row, _ in ahead)
        for (index, row, spans), logits in zip(parts, every_logits, strict=True):
            self.too_long += row.truncated and not results[index]
            best = self._best(logits)
            results[index] += [best[span.start] if span else (OUTSIDE, "1.0000") for span in spans]
        return results

    def _best(self, logits: Tensor) -> list[Prediction]:
        scores, classes = (values.tolist() for values in logits.softmax(1).max(1))
        return [(self.names[c], f"{score:.4f}") for c, score in zip(classes, scores, strict=True)]
