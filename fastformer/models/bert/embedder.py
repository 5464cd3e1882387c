"""Contextual embeddings of text: a vector for each token, word or sentence."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastformer.models.bert.checkpoint import Source, load_weights
from fastformer.models.bert.model import BertModel
from fastformer.models.bert.tokenizer import Row, WordPieces

Text = str | Sequence[str]  # a string, or its words
_COMBINATIONS: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "sum": lambda layers: torch.stack(layers).sum(0),
    "mean": lambda layers: torch.stack(layers).mean(0),
    "concat": lambda layers: torch.cat(layers, -1),
}


class Embedded(NamedTuple):
    units: list[str]  # tokens or words
    vectors: Tensor  # a row for each


class BertEmbedder:
    """Each method takes a list of texts, and a text is a string or a list of words.

    Layer 0 is the embeddings and −1 the last. `combine` joins the chosen layers by "sum", "mean"
    or "concat". Results are on the CPU. Texts past the position limit are cut, with a warning.
    """

    def __init__(self, model: BertModel, tokenizer: WordPieces, batch_size: int = 32) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.model, self._tokenizer, self._batch_size = model, tokenizer, batch_size

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        device: torch.device | str = "cpu",
        batch_size: int = 32,
    ) -> "BertEmbedder":
        source = Source(name_or_path, revision)
        model = BertModel(source.config(), add_pooling_layer=False)
        load_weights(model, source)
        return cls(model.to(device).eval(), WordPieces.load(source), batch_size)

    def tokens(
        self, texts: Iterable[Text], *, layers: int | Sequence[int] = -1, combine: str = "mean"
    ) -> list[Embedded]:
        """A vector for each word piece, with [CLS] and [SEP]."""
        rows = [row for _, row, _ in self._split(texts)]
        vectors = {index: v.clone() for index, v in self._run(rows, layers, combine)}
        spell = self._tokenizer.backend.id_to_token
        return [Embedded(list(map(spell, row.ids)), vectors[i]) for i, row in enumerate(rows)]

    def words(
        self, texts: Iterable[Text], *, layers: int | Sequence[int] = -1, combine: str = "mean"
    ) -> list[Embedded]:
        """The mean of each word's pieces. A word that the tokenizer erases gets zeros."""
        split, results = self._split(texts), {}
        for index, vectors in self._run([row for _, row, _ in split], layers, combine):
            words, _, spans = split[index]
            means = vectors.new_zeros(len(spans), vectors.shape[1])
            for mean, span in zip(means, spans, strict=True):
                if span:
                    torch.mean(vectors[span.start : span.stop], 0, out=mean)
            results[index] = Embedded(words[: len(spans)], means)
        return [results[index] for index in range(len(split))]

    def sentences(
        self,
        texts: Iterable[Text],
        *,
        layers: int | Sequence[int] = -1,
        combine: str = "mean",
        pooling: str = "mean",
    ) -> Tensor:
        """[texts, width]: the "mean" of all of a text's tokens, or its "cls" token."""
        if pooling not in ("mean", "cls"):
            raise ValueError(f'pooling must be "mean" or "cls", not {pooling!r}')
        rows = [row for _, row, _ in self._split(texts)]
        copies = len(self._layers(layers)) if combine == "concat" else 1
        results = torch.empty(len(rows), copies * self.model.config.hidden_size)
        for index, vectors in self._run(rows, layers, combine):
            results[index] = vectors.mean(0) if pooling == "mean" else vectors[0]
        return results

    def _split(self, texts: Iterable[Text]) -> list[tuple[list[str], Row, list[range]]]:
        if isinstance(texts, str):
            raise TypeError("texts must be a list of texts; for one, pass [text]")
        limit, split = self.model.config.max_position_embeddings, []
        for text in texts:
            words = self._tokenizer.words(text)
            split.append(([w.text for w in words], *self._tokenizer.row_of_words(words, limit)))
        if cut := sum(row.truncated for _, row, _ in split):
            warnings.warn(f"{cut} of {len(split)} texts truncated to {limit} tokens", stacklevel=3)
        return split

    def _layers(self, layers: int | Sequence[int]) -> list[int]:
        chosen = [layers] if isinstance(layers, int) else list(layers)
        last = self.model.config.num_hidden_layers
        if not chosen or not all(-last - 1 <= layer <= last for layer in chosen):
            raise ValueError(f"layers must lie in 0..{last} or {-last - 1}..-1, not {layers}")
        return chosen

    @torch.no_grad()
    def _run(
        self, rows: list[Row], layers: int | Sequence[int], combine: str
    ) -> Iterator[tuple[int, Tensor]]:
        """The index of each row, and its [tokens, width]."""
        if combine not in _COMBINATIONS:
            raise ValueError(f"combine must be one of {', '.join(_COMBINATIONS)}, not {combine!r}")
        chosen = self._layers(layers)
        for start in range(0, len(rows), self._batch_size):
            batch = rows[start : start + self._batch_size]
            inputs = self._tokenizer.inputs(batch, self.model.device)
            if chosen == [-1]:
                states = [self.model(**inputs).last_hidden_state]
            else:
                states = self.model(**inputs, output_hidden_states=True).hidden_states
            combined = _COMBINATIONS[combine]([states[layer].float() for layer in chosen]).cpu()
            for index, (row, vectors) in enumerate(zip(batch, combined, strict=True), start):
                yield index, vectors[: len(row.ids)]
