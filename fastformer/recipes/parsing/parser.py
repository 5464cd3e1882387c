"""Words in, their tree out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from fastformer.models import Transformer
from fastformer.recipes.parsing.notation import Notation, enough_tokens, fewest_tokens
from fastformer.recipes.parsing.trees import Tree
from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.translator import sorted_batches


def load(folder: Path) -> tuple[Transformer, Notation]:
    notation, model = Notation.load(folder), Transformer.from_pretrained(folder)
    if len(notation) != model.config.vocab_size:
        raise InputError(
            f"{folder} has {len(notation)} word pieces, brackets and tags, "
            f"but embeddings for {model.config.vocab_size}"
        )
    return model, notation


@dataclass
class Parser:
    model: Transformer
    notation: Notation
    num_beams: int = 1
    batch_tokens: int = 8192  # padded source tokens, times the beams

    def fits(self, words: Sequence[str], most_tokens: int) -> bool:
        """Whether the sentence has at most so many tokens, and learned positions hold a tree."""
        if self.notation.vocabulary.surely_exceeds(" ".join(words), most_tokens):
            return False
        pieces, longest = self.notation.pieces(words), self.model.config.longest
        is_short = len(self.notation.source(pieces)) <= most_tokens
        return is_short and (longest is None or fewest_tokens(pieces) <= longest)

    def __call__(self, sentences: Sequence[list[str]]) -> list[Tree]:
        """In order. No sentence may be empty."""
        model, notation, trees = self.model, self.notation, {}
        pieces = [notation.pieces(words) for words in sentences]
        sources = [notation.source(each) for each in pieces]
        lengths = dict(enumerate(map(len, sources)))
        for rows in sorted_batches(lengths, self.batch_tokens // self.num_beams):
            most = max(enough_tokens(pieces[row]) for row in rows)
            most = min(most, model.config.longest or most)
            ids = pad_sequence([torch.tensor(sources[row]) for row in rows], batch_first=True)
            found = model.generate(
                ids.to(model.device),
                num_beams=self.num_beams,
                length_penalty=0.0,
                max_new_tokens=most,
                allowed_tokens=notation.grammar([pieces[row] for row in rows], most, model.device),
                return_dict_in_generate=True,
            )
            if not found.sequences_scores.isfinite().all():
                raise FloatingPointError("the model's scores are not finite")
            for row, output in zip(rows, found.sequences.tolist(), strict=True):
                trees[row] = notation.tree(sentences[row], output)
        return [trees[row] for row in range(len(sentences))]
