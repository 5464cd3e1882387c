"""Masked-LM and next-sentence prediction as a task of the training loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.config import BertConfig
from fastformer.models.bert.language_heads import BertForPreTraining
from fastformer.models.bert.model import IGNORED
from fastformer.models.bert.tokenizer import WordPieces, padded
from fastformer.recipes.bert import common
from fastformer.recipes.bert.corpus import Corpus, Pair
from fastformer.recipes.blocks import blocks
from fastformer.recipes.digest import Digest
from fastformer.recipes.run import Run
from fastformer.recipes.task import HOST
from fastformer.recipes.text_files import InputError, read_lines

_VALIDATION_TOKENS = 1024  # its logits exist in full


@dataclass(frozen=True)
class Recipe:
    start: str | BertConfig  # a checkpoint's name, or the sizes of a new model
    vocabulary: Path | None  # a vocab.txt; without one, a new model learns its own
    lowercase: bool
    batch_size: int
    max_length: int | None
    encoding: str | None = None


class Pretraining(common.BertTask[Pair]):
    def __init__(self, run: Run, recipe: Recipe, files: Sequence[Path], valid: Path | None) -> None:
        self.seed, self.batch_size, start = run.settings.seed, recipe.batch_size, recipe.start
        facts: dict[str, Any] = (
            {"model": start} if isinstance(start, str) else {"model": "new"} | start.to_dict()
        )
        facts |= {name: getattr(recipe, name) for name in ("lowercase", "batch_size", "max_length")}
        encoding, tokens = recipe.encoding, recipe.vocabulary
        facts["vocabulary"] = tokens and str(Digest(read_lines(tokens, encoding)))
        run.depends_on(facts | {"text": str(Digest(_lines(files, encoding)))})
        self.validation_tokens = min(_VALIDATION_TOKENS, run.settings.micro_batch_tokens)

        if run.checkpoint or isinstance(start, str):
            source = (
                Source(run.checkpoint) if run.checkpoint else common.locate(str(start), run.say)
            )
            self.tokenizer = common.load_tokenizer(source)
            self.model, notes = common.load_model(BertForPreTraining, source)
            run.say(*notes)
        else:
            self.tokenizer = run.once(lambda: _vocabulary(recipe, start.vocab_size, files))
            sizes: Any = {"vocab_size": self.tokenizer.size, "pad_token_id": self.tokenizer.pad_id}
            self.model = BertForPreTraining(replace(start, **sizes))
        usual = min(128, self.model.config.max_position_embeddings)
        limit = common.length_limit(self.model.config, recipe.max_length or usual, pairs=True)
        name = ", ".join(map(str, files))
        self.corpus = Corpus(name, _lines(files, encoding), self.tokenizer, limit)
        run.say(self.corpus.summary)
        self.valid = valid and Corpus(
            str(valid), read_lines(valid, encoding), self.tokenizer, limit
        )
        if self.valid:
            run.say(self.valid.summary)
            self.valid_digest = str(Digest([self.valid.ids]))
            self.metrics = ("masked_lm_loss", "next_sentence_accuracy")

    def batches(self, epoch: int) -> list[list[Pair]]:
        pairs = self.corpus.pairs(f"pairs {self.seed} {epoch}")
        return common.shuffled_batches(pairs, self.batch_size, self.seed, epoch)

    def tokens(self, example: Pair) -> int:
        return example.length

    def inputs(self, part: Sequence[Pair], batch: Sequence[Pair]) -> dict[str, Tensor]:
        inputs, is_random = self._inputs(self.corpus, part, HOST)
        masked = sum(pair.masked for pair in part) / sum(pair.masked for pair in batch)
        return inputs | {"is_random": is_random, "share": torch.tensor([masked, 1 / len(batch)])}

    def loss(self, model: nn.Module, share: Tensor, **inputs: Any) -> Tensor:
        """`share` weighs the mean over masked tokens, and the sum over pairs."""
        is_random = inputs.pop("is_random")
        output = model(**inputs)
        order_loss = F.cross_entropy(output.seq_relationship_logits, is_random, reduction="sum")
        return output.loss * share[0] + order_loss * share[1]

    def validate(self) -> dict[str, float]:
        """Always on the same masks. The unigram loss is that of predicting token frequencies."""
        if not self.valid:
            return {}
        ids = torch.frombuffer(self.corpus.ids, dtype=torch.int32)
        counts = ids.bincount(minlength=self.tokenizer.size) + 1
        surprisal = (counts.sum() / counts).log().to(self.model.device)
        pairs = self.valid.pairs("validation")
        loss = unigram_loss = right = 0.0
        for batch in blocks(pairs, self.tokens, self.validation_tokens):
            inputs, is_random = self._inputs(self.valid, batch, self.model.device)
            output, targets = self.model(**inputs), inputs["labels"][inputs["labels"] != IGNORED]
            loss += output.loss.item() * len(targets)
            unigram_loss += surprisal[targets].sum().item()
            right += (output.seq_relationship_logits.argmax(1) == is_random).sum().item()
        masked = sum(pair.masked for pair in pairs)
        return {
            "masked_lm_loss": loss / masked,
            "unigram_loss": unigram_loss / masked,
            "next_sentence_accuracy": 100 * right / len(pairs),
        }

    def _inputs(
        self, corpus: Corpus, pairs: Sequence[Pair], device: torch.device
    ) -> tuple[dict[str, Tensor], Tensor]:
        rows, labels = zip(*map(corpus.masked_row, pairs), strict=True)
        inputs = self.tokenizer.inputs(rows, device) | {"labels": padded(labels, IGNORED, device)}
        return inputs, torch.tensor([int(pair.is_random) for pair in pairs], device=device)


def _lines(files: Sequence[Path], encoding: str | None) -> Iterator[str]:
    for file in files:
        yield from read_lines(file, encoding)
        yield ""  # a file ends its last document


def _vocabulary(recipe: Recipe, size: int, files: Sequence[Path]) -> WordPieces:
    if recipe.vocabulary is None:
        return WordPieces.train(_lines(files, recipe.encoding), size, recipe.lowercase)
    tokens = [line.strip() for line in read_lines(recipe.vocabulary, recipe.encoding)]
    try:
        return WordPieces.of_vocabulary(tokens, lowercase=recipe.lowercase)
    except ValueError as error:
        raise InputError(f"{recipe.vocabulary}: {error}") from None
