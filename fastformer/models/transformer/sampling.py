"""Outputs drawn at random, a token at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastformer.models.transformer.config import TransformerConfig
from fastformer.models.transformer.generation import (
    Decoder,
    Results,
    SearchLimits,
    next_log_probs,
    ranked,
)
from fastformer.ops import arguments


@dataclass(frozen=True)
class Sampling:
    """The three filters apply in this order."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        if arguments.finite_number("temperature", self.temperature) <= 0:
            raise ValueError(f"temperature must be positive, not {self.temperature}")
        if self.top_k is not None:
            arguments.count("top_k", self.top_k)
        if not 0 < arguments.finite_number("top_p", self.top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def draw(self, log_probs: Tensor, count: int) -> Tensor:
        """[N, vocabulary] to [N, count]. A row that allows nothing gives any token."""
        tokens = None
        if self.top_k or self.top_p < 1:
            log_probs, tokens = log_probs.topk(min(self.top_k or 2**62, log_probs.shape[1]))
        below_best = (log_probs - log_probs.amax(1, keepdim=True)).nan_to_num(0, 0, -math.inf)
        chances = (below_best / self.temperature).softmax(1)
        if self.top_p < 1:  # the fewest tokens whose chances reach it
            chances = chances.where(chances.cumsum(1) - chances < self.top_p, 0)
        drawn = chances.multinomial(count, replacement=True, generator=self.generator)
        return drawn if tokens is None else tokens.gather(1, drawn)


def sample(
    decoder: Decoder, limits: SearchLimits, config: TransformerConfig, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """Scores are the model's own, as in a search: the filters do not change them."""
    each, most_tokens = limits.results, limits.most_tokens
    count, device = len(most_tokens), most_tokens.device
    results = Results(count, each, config.pad_token_id, device)

    # All below has a row for each sentence with a sample that goes on. Its samples part at once.
    sentences = torch.arange(count, device=device)
    prefixes = torch.full((count, 1, 1), config.bos_token_id, device=device)
    totals, lengths = torch.zeros(2, count, each, device=device)
    is_open = torch.ones(count, each, dtype=torch.bool, device=device)
    while len(sentences):
        live, width, length = prefixes.shape
        log_probs = next_log_probs(decoder, sentences, prefixes, limits, config)
        tokens = sampling.draw(log_probs, each // width)
        gains = log_probs.gather(1, tokens).view(live, each)
        totals, lengths = totals + gains.where(is_open, 0), lengths + is_open
        is_open = is_open & (gains > -math.inf)
        tokens = tokens.view(live, each).where(is_open, config.pad_token_id)
        prefixes = torch.cat((prefixes.expand(-1, each, -1), tokens[..., None]), dim=2)
        is_open &= (tokens != config.eos_token_id) & (most_tokens > length)[:, None]

        hypotheses = torch.arange(live * width, device=device).view(live, width).expand(-1, each)
        if (done := ~is_open.any(1)).any():
            scores = (totals / lengths**limits.length_penalty)[done]
            results.add(sentences[done], *ranked(prefixes[done], scores, each))
            going = (~done).nonzero()[:, 0]
            state = sentences, prefixes, totals, lengths, is_open, most_tokens
            sentences, prefixes, totals, lengths, is_open, most_tokens = (t[going] for t in state)
            decoder.select(hypotheses[going].flatten(), going)
        elif width < each:
            decoder.select(hypotheses.flatten(), None)
    return results.gathered()
