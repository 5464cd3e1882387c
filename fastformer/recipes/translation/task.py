"""Translation as a task of the training loop."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastformer.models import Transformer, folders
from fastformer.recipes.run import Run
from fastformer.recipes.task import Task
from fastformer.recipes.translation.corpus import Corpus, ParallelText
from fastformer.recipes.translation.recipe import Recipe
from fastformer.recipes.translation.translator import Translator
from fastformer.recipes.translation.vocabulary import Vocabulary, tidy

_IGNORED = -100
_VALIDATION_TOKENS = 2048  # its logits exist in full


class Translation(Task[int]):
    """An example is the number of a pair."""

    model: Transformer

    def __init__(
        self, run: Run, recipe: Recipe, text: ParallelText, valid_text: ParallelText | None
    ) -> None:
        self.recipe, self.valid_text = recipe, valid_text
        options = asdict(recipe)
        del options["settings"]
        digests = dict(zip(("source text", "target text"), text.digests, strict=True))
        run.depends_on(options.pop("config") | options | digests)
        if valid_text:
            self.bleu = folders.require("sacrebleu").BLEU(lowercase=recipe.lowercase, force=True)

        if run.checkpoint:
            self.vocabulary = Vocabulary.load(run.checkpoint)
            self.model = Transformer.from_pretrained(run.checkpoint)
        else:
            size = recipe.config.vocab_size
            run.say(f"Learning a vocabulary of at most {size:,} tokens")
            self.vocabulary = run.once(
                lambda: Vocabulary.train(text.sample(), size, recipe.lowercase)
            )
            self.model = Transformer(replace(recipe.config, vocab_size=len(self.vocabulary)))
        self.corpus = Corpus(text, self.vocabulary, recipe.max_length)
        run.say(self.corpus.summary)
        if valid_text:
            self.valid_corpus = Corpus(valid_text, self.vocabulary, recipe.max_length)
            run.say(self.valid_corpus.summary)

    def batches(self, epoch: int) -> list[Any]:
        return self.corpus.batches(self.recipe.batch_tokens, (self.recipe.settings.seed, epoch))

    def tokens(self, example: int) -> int:
        return int(self.corpus.source.lengths[example] + self.corpus.target.lengths[example])

    def loss(self, model: nn.Module, part: Sequence[int], batch: Sequence[int]) -> Tensor:
        lengths = self.corpus.target.lengths
        inputs = self._inputs(self.corpus, part)
        mean = model(**inputs, label_smoothing=self.recipe.label_smoothing).loss
        return mean * float(lengths[part].sum() / lengths[batch].sum())

    def validate(self) -> dict[str, float]:
        """The loss per token without smoothing, and sacreBLEU of greedy search."""
        if self.valid_text is None:
            return {}
        corpus, total = self.valid_corpus, 0.0
        batches: list[Any] = corpus.batches(_VALIDATION_TOKENS, [0])
        for batch in batches:
            mean = self.model(**self._inputs(corpus, batch)).loss.item()
            total += mean * int(corpus.target.lengths[batch].sum())
        sources, references = zip(*self.valid_text.pairs(), strict=True)
        outputs = Translator(self.model, self.vocabulary)(sources)
        bleu = self.bleu.corpus_score(outputs, [[tidy(line) for line in references]])
        return {"loss": total / len(corpus.target.ids), "bleu": bleu.score}

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.vocabulary.save(folder)

    def _inputs(self, corpus: Corpus, pairs: Sequence[int]) -> dict[str, Tensor]:
        padding, device = self.model.config.pad_token_id, self.model.device
        source = corpus.source.padded(pairs, padding).to(device)
        labels = corpus.target.padded(pairs, _IGNORED).to(device)
        return {"input_ids": source, "attention_mask": source != padding, "labels": labels}
