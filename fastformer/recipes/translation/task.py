"""Translation as a task of the training loop."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastformer.models import Transformer, TransformerConfig, folders
from fastformer.recipes import checkpoints
from fastformer.recipes.run import Run
from fastformer.recipes.task import HOST, Task
from fastformer.recipes.translation import translator
from fastformer.recipes.translation.corpus import Corpus, Pairs
from fastformer.recipes.translation.parallel import ParallelText
from fastformer.recipes.translation.recipe import Recipe, Start
from fastformer.recipes.translation.vocabulary import Vocabulary, tidy

_IGNORED = -100
_VALIDATION_TOKENS = 2048  # its logits exist in full


class PairTask(Task[int]):
    """Learns to write a target for a source. An example is the number of a pair."""

    model: Transformer
    recipe: Recipe
    corpus: Pairs

    def batches(self, epoch: int) -> list[Any]:
        return self.corpus.batches(self.recipe.batch_tokens, (self.recipe.settings.seed, epoch))

    def tokens(self, example: int) -> int:
        return int(self.corpus.source.lengths[example] + self.corpus.target.lengths[example])

    def inputs(self, part: Sequence[int], batch: Sequence[int]) -> dict[str, Any]:
        lengths = self.corpus.target.lengths
        share = torch.tensor(float(lengths[part].sum() / lengths[batch].sum()))
        options = {"label_smoothing": self.recipe.label_smoothing, "share": share}
        return self._inputs(self.corpus, part, HOST) | options

    def _inputs(
        self, corpus: Pairs, pairs: Sequence[int], device: torch.device
    ) -> dict[str, Tensor]:
        padding = self.model.config.pad_token_id
        source = corpus.source.padded(pairs, padding).to(device)
        labels = corpus.target.padded(pairs, _IGNORED).to(device)
        return {"input_ids": source, "attention_mask": source != padding, "labels": labels}


class Translation(PairTask):
    corpus: Corpus

    def __init__(
        self, run: Run, recipe: Recipe, text: ParallelText, valid_text: ParallelText | None
    ) -> None:
        self.recipe, self.valid_text = recipe, valid_text
        self.validation_tokens = min(_VALIDATION_TOKENS, recipe.settings.micro_batch_tokens)
        start, options = recipe.config, recipe.options()
        digests = dict(zip(("source text", "target text"), text.digests, strict=True))
        if isinstance(start, Start):
            options |= {"model": str(start.folder), "dropout": start.dropout}
        else:
            options |= {"model": "new", **asdict(start)}
            if run.checkpoint:  # a run from before an option has that option's default
                run.state["identity"] = asdict(TransformerConfig()) | run.state["identity"]
        run.depends_on(options | digests)

        if run.checkpoint:
            self.model, self.vocabulary = translator.load(run.checkpoint)
        elif isinstance(start, Start):
            changes = {} if start.dropout is None else {"dropout": start.dropout}
            folder = checkpoints.newest_model(start.folder, run.say)
            self.model, self.vocabulary = translator.load(folder, **changes)
        else:
            run.say(f"Learning a vocabulary of at most {start.vocab_size:,} tokens")
            self.vocabulary = run.once(
                lambda: Vocabulary.train(text.sample(), start.vocab_size, recipe.lowercase)
            )
            self.model = Transformer(replace(start, vocab_size=len(self.vocabulary)))
        longest = min(recipe.max_length, self.model.config.longest or recipe.max_length)
        self.corpus = Corpus(text, self.vocabulary, longest)
        run.say(self.corpus.summary)
        if valid_text:
            self.valid_corpus = Corpus(valid_text, self.vocabulary, longest)
            run.say(self.valid_corpus.summary)
            self.valid_digest = " ".join(valid_text.digests)
            self.metrics, lowercase = ("bleu", "loss"), self.vocabulary.is_lowercase
            self.bleu = folders.require("sacrebleu").BLEU(lowercase=lowercase, force=True)

    def validate(self) -> dict[str, float]:
        """The loss per token without smoothing, and sacreBLEU of greedy search."""
        if self.valid_text is None:
            return {}
        corpus, total = self.valid_corpus, 0.0
        batches: list[Any] = corpus.batches(self.validation_tokens, [0])
        for batch in batches:
            mean = self.model(**self._inputs(corpus, batch, self.model.device)).loss.item()
            total += mean * int(corpus.target.lengths[batch].sum())
        pairs = enumerate(self.valid_text.pairs())
        sources, references = zip(*(p for i, p in pairs if i not in corpus.too_long), strict=True)
        tokens = self.recipe.settings.micro_batch_tokens
        outputs = translator.Translator(self.model, self.vocabulary, batch_tokens=tokens)(sources)
        bleu = self.bleu.corpus_score(outputs, [[tidy(line) for line in references]])
        return {"loss": total / len(corpus.target.ids), "bleu": bleu.score}

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.vocabulary.save(folder)
