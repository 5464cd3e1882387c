"""Batched beam search, of which greedy search is the case of one beam."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.models.transformer.config import TransformerConfig

# From each hypothesis's row of the batch [N] and its tokens [N, length], to bool [N, vocabulary]
Allowed = Callable[[Tensor, Tensor], Tensor]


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
    results: int = 1  # for each sentence
    allowed: Allowed | None = None


def next_log_probs(
    decoder: Decoder,
    sentences: Tensor,
    prefixes: Tensor,
    limits: SearchLimits,
    config: TransformerConfig,
) -> Tensor:
    """[sentences, width, length] to [hypotheses, vocabulary], with −inf for what may not follow."""
    _, width, length = prefixes.shape
    prefixes, end = prefixes.flatten(0, 1), config.eos_token_id
    logits = decoder.next_logits(prefixes).float()
    if limits.allowed is None:
        log_probs = logits.log_softmax(1)
    else:
        allowed = limits.allowed(sentences.repeat_interleave(width), prefixes)
        if allowed.shape != logits.shape or allowed.dtype != torch.bool:
            raise ValueError(f"allowed_tokens must return booleans of shape {list(logits.shape)}")
        # Normalised over the choices that there are, so a forced token costs nothing.
        log_probs = logits.where(allowed, -math.inf).log_softmax(1).where(allowed, -math.inf)
    banned = [token for token in (config.pad_token_id, config.bos_token_id) if token != end]
    log_probs[:, banned if length > limits.least_tokens else [*banned, end]] = -math.inf
    return log_probs


def beam_search(
    decoder: Decoder, limits: SearchLimits, config: TransformerConfig
) -> tuple[Tensor, Tensor]:
    """A sentence leaves the batch when it is done, and its results do not depend on the others.

    It is done at its limit, or when `beams` hypotheses have ended and no live one scores higher
    than any of its results.
    """
    beams, most_tokens, end = limits.beams, limits.most_tokens, config.eos_token_id
    count, device = len(most_tokens), most_tokens.device
    results = Results(count, limits.results, config.pad_token_id, device)

    # All below has a row for each sentence that is still live.
    sentences = torch.arange(count, device=device)
    prefixes = torch.full((count, 1, 1), config.bos_token_id, device=device)  # [., beams, length]
    scores = torch.zeros(count, 1, device=device)  # [., beams] log-probabilities
    best = prefixes.expand(-1, limits.results, -1)
    best_scores = torch.full((count, limits.results), -math.inf, device=device)
    ended = torch.zeros_like(sentences)
    while len(sentences):
        live, width, length = prefixes.shape
        log_probs = next_log_probs(decoder, sentences, prefixes, limits, config)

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
        best = torch.cat((F.pad(best, (0, 1), value=config.pad_token_id), candidates[:, :beams]), 1)
        new_scores = (totals[:, :beams] / penalty).where(ends, -math.inf)
        best, best_scores = ranked(best, torch.cat((best_scores, new_scores), 1), limits.results)

        scores, kept = totals.where(tokens != end, -math.inf).topk(min(beams, totals.shape[1]))
        prefixes, hypotheses = candidates[rows, kept], parents[rows, kept] + rows * width
        is_settled = (ended >= beams) & (best_scores[:, -1] >= scores[:, 0] / penalty)
        done = at_limit | is_settled | (scores[:, 0] == -math.inf)
        if done.any():
            results.add(sentences[done], best[done], best_scores[done])
            going = (~done).nonzero()[:, 0]
            state = sentences, prefixes, scores, best, best_scores, ended, most_tokens
            sentences, prefixes, scores, best, best_scores, ended, most_tokens = (
                tensor[going] for tensor in state
            )
            decoder.select(hypotheses[going].flatten(), going)
        elif beams > 1:
            decoder.select(hypotheses.flatten(), None)
    return results.gathered()


def ranked(sequences: Tensor, scores: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The best of each sentence's [., n, length] and [., n]. Of equals, the first stays ahead."""
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :most]
    return sequences.take_along_dim(order[..., None], 1), scores.gather(1, order)


class Results:
    """Collects the sentences in whatever order they are done."""

    def __init__(self, count: int, each: int, pad: int, device: torch.device) -> None:
        self.sequences = torch.full((count, each, 1), pad, device=device)
        self.scores, self.pad = torch.empty(count, each, device=device), pad

    def add(self, sentences: Tensor, sequences: Tensor, scores: Tensor) -> None:
        """`sequences` are as long as any before."""
        growth = sequences.shape[2] - self.sequences.shape[2]
        self.sequences = F.pad(self.sequences, (0, growth), value=self.pad)
        self.sequences[sentences], self.scores[sentences] = sequences, scores

    def gathered(self) -> tuple[Tensor, Tensor]:
        """No wider than the longest, although the search may have gone on after it ended."""
        rows = self.sequences.flatten(0, 1)
        unused = (rows[:, 1:] == self.pad).all(0).sum()
        return rows[:, : rows.shape[1] - int(unused)], self.scores.flatten()
