"""Parsing as a task of the training loop."""

from array import array
from dataclasses import asdict, replace
from pathlib import Path

from fastformer.models import Transformer, TransformerConfig
from fastformer.recipes.digest import Digest
from fastformer.recipes.parsing import parser, scoring
from fastformer.recipes.parsing.notation import Notation
from fastformer.recipes.parsing.trees import Tree, read_trees
from fastformer.recipes.run import Run
from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.corpus import Pairs, Sentences
from fastformer.recipes.translation.recipe import Recipe
from fastformer.recipes.translation.task import PairTask


class Parsing(PairTask):
    def __init__(
        self, run: Run, recipe: Recipe, train: Path, valid: Path | None, encoding: str | None
    ) -> None:
        self.recipe, config = recipe, recipe.config
        assert isinstance(config, TransformerConfig)
        trees, held_out = _read(train, encoding), _read(valid, encoding) if valid else []
        run.depends_on(recipe.options() | asdict(config) | {"trees": str(Digest(trees))})
        if run.checkpoint:
            self.model, self.notation = parser.load(run.checkpoint)
        else:
            self.notation = run.once(
                lambda: Notation.train(trees, config.vocab_size, recipe.lowercase)
            )
            self.model = Transformer(replace(config, vocab_size=len(self.notation)))
        self.parser = parser.Parser(
            self.model, self.notation, 1, recipe.settings.micro_batch_tokens
        )

        self.corpus = self._pairs(trees)
        self._summarize(run, train, len(self.corpus.sizes), len(trees))
        run.say(f"{len(self.notation.labels)} labels and {len(self.notation.tags)} tags")
        self.valid = [
            t for t in held_out if t.words and self.parser.fits(t.words, recipe.max_length)
        ]
        if valid:
            self._summarize(run, valid, len(self.valid), len(held_out))
            self.valid_digest = str(Digest(self.valid))
            self.metrics = ("f1", "precision", "recall", "exact_match", "tag_accuracy")
            baseline = scoring.right_branching(self.valid, like=trees)
            self.baseline = scoring.score(self.valid, baseline)["f1"]

    def validate(self) -> dict[str, float]:
        """Of greedy search."""
        if not self.valid:
            return {}
        found = self.parser([tree.words for tree in self.valid])
        return scoring.score(self.valid, found) | {"right_branching_f1": self.baseline}

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.notation.save(folder)

    def _pairs(self, trees: list[Tree]) -> Pairs:
        notation, longest = self.notation, self.model.config.longest
        sides = [(array("i"), array("i")) for _ in range(2)]
        for tree in trees:
            if not (tree.words and self.parser.fits(tree.words, self.recipe.max_length)):
                continue
            pieces = notation.pieces(tree.words)
            pair = notation.source(pieces), notation.target(pieces, tree)
            if longest is None or len(pair[1]) <= longest:
                for (ids, lengths), sentence in zip(sides, pair, strict=True):
                    ids.extend(sentence)
                    lengths.append(len(sentence))
        return Pairs(*(Sentences(*side) for side in sides))

    def _summarize(self, run: Run, path: Path, kept: int, total: int) -> None:
        summary = (
            f"{path}: {kept:,} trees; skipped {total - kept:,} that have no words or are too long "
            f"(--max-length is {self.recipe.max_length})"
        )
        if not kept:
            raise InputError(f"no tree is usable. {summary}")
        run.say(summary)


def _read(path: Path, encoding: str | None) -> list[Tree]:
    if not (trees := list(read_trees(path, encoding))):
        raise InputError(f"{path} holds no tree")
    return trees
