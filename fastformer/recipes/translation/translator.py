"""Lines of text in, their translations out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fastformer.models import Transformer
from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.vocabulary import Vocabulary


def load(folder: Path, **changes: Any) -> tuple[Transformer, Vocabulary]:
    model, vocabulary = Transformer.from_pretrained(folder, **changes), Vocabulary.load(folder)
    if len(vocabulary) > model.config.vocab_size:
        raise InputError(
            f"{folder} has a vocabulary of {len(vocabulary)} tokens, "
            f"but embeddings for {model.config.vocab_size}"
        )
    return model, vocabulary


@dataclass
class Translator:
    model: Transformer
    vocabulary: Vocabulary
    num_beams: int = 1
    length_penalty: float = 1.0
    max_new_tokens: int | None = None
    batch_tokens: int = 8192  # padded source tokens, times the beams
    cut_short: int = 0  # how many translations so far have reached the length limit

    def __call__(self, lines: Sequence[str]) -> list[str]:
        """In order. A blank line gives a blank line."""
        model, config = self.model, self.model.config
        sources = self.vocabulary.encode(lines)
        results = [""] * len(lines)
        for rows in self._batches(sources):
            ids = [torch.tensor(sources[row]) for row in rows]
            outputs = model.generate(
                pad_sequence(ids, True, config.pad_token_id).to(model.device),
                num_beams=self.num_beams,
                length_penalty=self.length_penalty,
                max_new_tokens=self.max_new_tokens,
            ).tolist()
            self.cut_short += sum(config.eos_token_id not in output for output in outputs)
            for row, text in zip(rows, self.vocabulary.decode(outputs), strict=True):
                results[row] = text
        return results

    def _batches(self, sources: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        rows = [row for row, ids in enumerate(sources) if len(ids) > 1]
        rows.sort(key=lambda row: len(sources[row]))
        while rows:
            count = max(1, self.batch_tokens // (self.num_beams * len(sources[rows[-1]])))
            yield rows[-count:]
            del rows[-count:]
