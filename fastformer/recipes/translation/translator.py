"""Lines of text in, their translations out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fastformer.models import Transformer, folders
from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.vocabulary import Vocabulary

PARSER = "parser.json"  # the brackets and tags of a model that writes trees


def load(folder: Path, **changes: Any) -> tuple[Transformer, Vocabulary]:
    if folders.locate(folder, PARSER).exists():
        raise InputError(f"{folder} holds a parser: use it with `fastformer parse`")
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
    options: Mapping[str, Any] = field(default_factory=dict)  # of `generate`
    batch_tokens: int = 8192  # padded source tokens, times the beams or the samples
    cut_short: int = 0  # how many translations so far have reached the length limit

    def __call__(self, lines: Sequence[str]) -> list[str]:
        """In order. A blank line gives a blank line."""
        return [each[0][0] for each in self.scored(lines)]

    def scored(self, lines: Sequence[str]) -> list[list[tuple[str, float]]]:
        """The same number of translations for each line, best first."""
        model, config = self.model, self.model.config
        each = self.options.get("num_return_sequences", 1)
        sources = self.vocabulary.encode(lines)
        results = [[("", 0.0)] * each] * len(lines)
        lengths = {row: len(ids) for row, ids in enumerate(sources) if len(ids) > 1}
        width = self.options.get("num_beams", each)
        for rows in sorted_batches(lengths, self.batch_tokens // width):
            ids = pad_sequence([torch.tensor(sources[r]) for r in rows], True, config.pad_token_id)
            found = model.generate(
                ids.to(model.device), return_dict_in_generate=True, **self.options
            )
            outputs, scores = found.sequences.tolist(), found.sequences_scores.tolist()
            self.cut_short += sum(config.eos_token_id not in output for output in outputs)
            pairs = list(zip(self.vocabulary.decode(outputs), scores, strict=True))
            for index, row in enumerate(rows):
                results[row] = pairs[index * each : (index + 1) * each]
        return results


def sorted_batches(lengths: Mapping[int, int], padded_tokens: int) -> Iterator[list[int]]:
    """The keys, longest first."""
    rows = sorted(lengths, key=lengths.__getitem__)
    while rows:
        count = max(1, padded_tokens // lengths[rows[-1]])
        yield rows[-count:]
        del rows[-count:]
