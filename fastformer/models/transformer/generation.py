"""Batched beam search, of which greedy search is the case of one beam."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastformer.models.transformer.config import TransformerConfig


class Decoder(Protocol):
    """Starts with one hypothesis for each sentence. A sentence's hypotheses are adjacent rows."""

    def next_logits(self, prefixes: Tensor) -> Tensor:
        """[hypotheses, length] to [hypotheses, vocabulary]."""

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these rows, in this order. `sentences` is None if they all go on."""


class SearchLimits(NamedTuple):
    beams: int
    length_penalty: float
    least_tokens: int
    most_tokens: Tensor  # [sentences]


def beam_search(decoder: Decoder, limits: SearchLimits, config: TransformerConfig) -> Tensor:
    """A sentence leaves the batch when it is done, and its result does not depend on the others.

    It is done at its limit, or when `beams` hypotheses have ended and no live one scores higher
    than the best of those.
    """
    beams, most_tokens, end = limits.beams, limits.most_tokens, config.eos_token_id
    count, device = len(most_tokens), most_tokens.device
    banned = [token for token in (config.pad_token_id, config.bos_token_id) if token != end]
    results = [torch.tensor([config.bos_token_id], device=device)] * count

    # All below has a row for each sentence that is still live.
    sentences = torch.arange(count, device=device)
    prefixes = torch.full((count, 1, 1), config.bos_token_id, device=device)  # [., beams, length]
    scores = torch.zeros(count, 1, device=device)  # [., beams] log-probabilities
    best, best_scores = prefixes[:, 0], torch.full((count,), -math.inf, device=device)
    ended = torch.zeros_like(sentences)
    while len(sentences):
        live, width, length = prefixes.shape
        log_probs = decoder.next_logits(prefixes.flatten(0, 1)).float().log_softmax(1)
        log_probs[:, banned if length > limits.least_tokens else [*banned, end]] = -math.inf

        # Each beam has one way to end, so twice as many candidates leave enough that go on.
        vocabulary = log_probs.shape[1]
        totals = log_probs.add_(scores.view(-1, 1)).view(live, -1)
        totals, choices = totals.topk(min(2 * beams, totals.shape[1]))
        parents, tokens = choices // vocabulary, choices % vocabulary
        rows = torch.arange(live, device=device)[:, None]
        candidates = torch.cat((prefixes[rows, parents], tokens[..., None]), dim=2)

        at_limit = most_tokens == length
        ends = ((tokens == end) | at_limit[:, None])[:, :beams] & (totals[:, :beams] > -math.inf)
        ended += ends.sum(1)
        penalty = length**limits.length_penalty
        top_scores, top = (totals[:, :beams] / penalty).where(ends, -math.inf).max(1)
        best = torch.cat((best, best.new_full((live, 1), config.pad_token_id)), dim=1)
        best = candidates[rows[:, 0], top].where((top_scores > best_scores)[:, None], best)
        best_scores = best_scores.maximum(top_scores)

        scores, kept = totals.where(tokens != end, -math.inf).topk(min(beams, totals.shape[1]))
        prefixes, hypotheses = candidates[rows, kept], parents[rows, kept] + rows * width
        done = at_limit | ((ended >= beams) & (best_scores >= scores[:, 0] / penalty))
        if done.any():
            for sentence, result in zip(sentences[done].tolist(), best[done], strict=True):
                results[sentence] = result
            going = (~done).nonzero()[:, 0]
            state = sentences, prefixes, scores, best, best_scores, ended, most_tokens
            sentences, prefixes, scores, best, best_scores, ended, most_tokens = (
                tensor[going] for tensor in state
            )
            decoder.select(hypotheses[going].flatten(), going)
        elif beams > 1:
            decoder.select(hypotheses.flatten(), None)
    return _pad(results, config.pad_token_id, device)


def _pad(results: list[Tensor], pad: int, device: torch.device) -> Tensor:
    """No wider than the longest result, although the search may have gone on after it ended."""
    if not results:
        return torch.empty((0, 1), dtype=torch.int64, device=device)
    padded = torch.nn.utils.rnn.pad_sequence(results, batch_first=True, padding_value=pad)
    unused = (padded[:, 1:] == pad).all(0).sum()
    return padded[:, : padded.shape[1] - int(unused)]
