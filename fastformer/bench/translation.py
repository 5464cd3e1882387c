"""Training and searching with a randomly initialised encoder-decoder, beside its stock twin."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.bench import steps
from fastformer.bench.accuracy import Comparison
from fastformer.bench.lengths import Batch, Pair, typical_pairs
from fastformer.bench.steps import IGNORED, STOCK, Inputs, TrainingStep
from fastformer.bench.stock_transformer import StockDecoder, StockTransformer, counterparts
from fastformer.bench.workload import OURS, Contender, Verdict, Workload
from fastformer.blocks.layout import Layout
from fastformer.models import Transformer, TransformerConfig
from fastformer.models.transformer.cache import CachedDecoder
from fastformer.models.transformer.generation import Decoder, SearchLimits, beam_search

UNCACHED = "stock-uncached"
VOCABULARY = 10_000  # the joint BPE under which `pairs` are counted
_BASE = TransformerConfig.preset("base", vocab_size=VOCABULARY)
_FIRST_WORD = 3  # after the padding, start and end tokens
_PAPER = "paper"
_CHECKED_SENTENCES = 2


@dataclass(frozen=True)
class _Translation(Workload):
    batch: int
    pairs: tuple[Pair, ...] = field(repr=False)  # the lengths of a data set
    by_length: bool = False
    config: TransformerConfig = _BASE

    @cached_property
    def lengths(self) -> tuple[Batch, Batch]:
        """Of the sources and of the targets, in the one batch that every contender gets."""
        return typical_pairs(self.pairs, self.batch, self.by_length)

    def build(self, name: str, device: torch.device) -> Any:
        model = _initial_model(self.config)
        return (copy.deepcopy(model) if name == OURS else StockTransformer(model)).to(device)

    def _tokens(self, side: int) -> tuple[Tensor, Tensor]:
        lengths, ids = self.lengths[side], range(_FIRST_WORD, self.config.vocab_size)
        return steps.random_tokens(lengths, max(lengths), ids, seed=side)

    def _products(self, source: int, target: int, beams: int = 1) -> tuple[float, float]:
        """For one pair: the weights that its tokens meet, and attention's Lq·Lk·width."""
        config, width = self.config, self.config.d_model
        layer = 4 * width**2 + 2 * width * config.dim_feedforward
        encoders, decoders = config.num_encoder_layers, config.num_decoder_layers
        cross = decoders * 2 * width**2  # a half for each side
        per_target = decoders * layer + cross + config.vocab_size * width
        weights = source * (encoders * layer + cross) + beams * target * per_target
        scores = encoders * source**2 + decoders * beams * target * (target / 2 + source)
        return weights, scores * width


@dataclass(frozen=True)
class TransformerStep(_Translation, TrainingStep):
    """With Adam and label smoothing 0.1. Real tokens are those of both sides."""

    op = "transformer_step"
    least_rounds = 3
    # Rounding carries a few of the millions of hidden units across ReLU's kink, in any two
    # implementations, and each of those moves the gradient by up to a part in a thousand.
    gradient_floor = 5e-3

    @classmethod
    def of_the_paper(cls, dtype: torch.dtype) -> "TransformerStep":
        """One card's eighth of 25,000 tokens a side, in sentences of one length."""
        return cls(_PAPER, dtype, 125, ((25, 25),) * 125, config=TransformerConfig.preset("base"))

    @property
    def size(self) -> str:
        return str(self.batch)

    @property
    def flops(self) -> float:
        products = map(self._products, *self.lengths)
        return sum(6 * weights + 14 * scores for weights, scores in products)

    def remark(self, device: torch.device) -> str:
        real = " + ".join(f"{fmean(side):.1f}" for side in self.lengths)
        padded = " + ".join(str(max(side)) for side in self.lengths)
        remark = f"{real} real tokens a pair, padded to {padded}; {self.config.vocab_size} classes"
        paper = "; the paper took 400 ms with such a batch on each of eight P100s"
        return remark + paper if self.case == _PAPER else remark

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK,)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr=1e-5, betas=(0.9, 0.98), eps=1e-9, fused=True)

    def inputs(self, name: str) -> list[Inputs]:
        (source, is_source), (target, is_target) = self._tokens(0), self._tokens(1)
        shifted = F.pad(target[:, :-1], (1, 0), value=self.config.bos_token_id)
        labels = target.where(is_target, IGNORED)
        inputs = {"input_ids": source, "decoder_input_ids": shifted, "labels": labels}
        masks = {"attention_mask": is_source, "decoder_attention_mask": is_target}
        return [inputs | {key: mask.long() for key, mask in masks.items() if not mask.all()}]

    def real_tokens(self, name: str) -> float:
        return sum(map(sum, self.lengths))

    def loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(**inputs, label_smoothing=0.1).loss

    def in_stock_order(self, ours: Any, stock: nn.Module) -> list[Tensor]:
        return [part for parts in counterparts(ours) for part in parts]


@dataclass(frozen=True)
class BeamSearch(_Translation):
    """Random weights would never end a sentence, so every output has the same length."""

    op = "beam_search"
    unit = "sentences"
    least_rounds = 2

    beams: int = 4
    new_tokens: int = 16

    @property
    def size(self) -> str:
        return f"{self.batch}x{self.beams}x{self.new_tokens}"

    @property
    def flops(self) -> float:
        products = (self._products(n, self.new_tokens, self.beams) for n in self.lengths[0])
        return sum(2 * weights + 4 * scores for weights, scores in products)

    def remark(self, device: torch.device) -> str:
        return f"{fmean(self.lengths[0]):.1f} real tokens a source; stock has no key-value cache"

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (UNCACHED,)

    def contender(self, name: str, device: torch.device) -> Contender:
        model = self.build(name, device).eval()
        ids, mask = (tensor.to(device) for tensor in self._tokens(0))

        @torch.no_grad()
        def search(rows: int = self.batch) -> list[Tensor]:
            with steps.precision(device, self.dtype):
                if name == OURS:
                    return [self._generate(model, ids[:rows], mask[:rows])]
                return [self._search(StockDecoder(model, ids[:rows], mask[:rows]), ids[:rows])]

        weights = steps.weight_bytes(model)
        return Contender(
            search, lambda: search(1), search, resident_bytes=weights, items=self.batch
        )

    @torch.no_grad()
    def check(self, device: torch.device) -> Verdict:
        """Every logit on the path of our search, against stock's for the same prefix in fp32."""
        ids, mask = (tensor[:_CHECKED_SENTENCES].to(device) for tensor in self._tokens(0))
        ours, stock = (self.build(name, device).eval() for name in (OURS, UNCACHED))
        source = Layout.packed(mask)
        with steps.precision(device, self.dtype):
            generated = self._generate(ours, ids, mask)
            path = _Recording(CachedDecoder(ours, ours._encode(ids, source), source))
            strayed = self._search(path, ids) != generated

        def stock_logits(dtype: torch.dtype) -> Tensor:
            with steps.precision(device, dtype):
                return path.replay(StockDecoder(stock, ids, mask))

        exact = stock_logits(torch.float32)
        plain = exact if self.dtype == torch.float32 else stock_logits(self.dtype)
        error, slack = ((t - exact).abs().max().item() for t in (torch.cat(path.logits), plain))
        comparisons = [
            Comparison("logits", error, 2 * slack + steps.floor(self.dtype)),
            Comparison("tokens off the checked path", int(strayed.sum()), 0.5),
        ]
        return Verdict(comparisons, f"{len(ids)}x{self.beams}x{self.new_tokens}")

    def _generate(self, model: Transformer, ids: Tensor, mask: Tensor) -> Tensor:
        count = self.new_tokens
        return model.generate(
            ids, mask, num_beams=self.beams, min_new_tokens=count, max_new_tokens=count
        )

    def _search(self, decoder: Decoder, ids: Tensor) -> Tensor:
        most = ids.new_full((len(ids),), self.new_tokens)
        limits = SearchLimits(self.beams, 1, self.new_tokens, most)
        return beam_search(decoder, limits, self.config)[0]


class _Recording:
    """Notes a search's path, for another decoder to follow. Two searches could part at a tie."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.logits: list[Tensor] = []
        self.calls: list[tuple[str, Sequence[Tensor | None]]] = []

    def next_logits(self, prefixes: Tensor) -> Tensor:
        self.calls.append(("next_logits", (prefixes,)))
        self.logits.append(self.decoder.next_logits(prefixes))
        return self.logits[-1].clone()

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self.calls.append(("select", (hypotheses, sentences)))
        self.decoder.select(hypotheses, sentences)

    def replay(self, other: Decoder) -> Tensor:
        results = [getattr(other, method)(*arguments) for method, arguments in self.calls]
        return torch.cat([logits for logits in results if logits is not None])


@lru_cache(maxsize=1)
def _initial_model(config: TransformerConfig) -> Transformer:
    torch.manual_seed(0)
    return Transformer(config)
