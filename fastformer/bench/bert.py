"""Training steps of a randomly initialised BERT, beside Hugging Face's stock model."""

import copy
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from statistics import fmean, median
from typing import Any, ClassVar

import torch
from torch import nn

import fastformer as ff
from fastformer import models
from fastformer.bench import timing
from fastformer.bench.attention import SDPA, Attention
from fastformer.bench.lengths import Batch, typical_batches, uniform_lengths
from fastformer.bench.op_workload import PLAIN
from fastformer.bench.steps import COMPILED, IGNORED, STOCK, Inputs, TrainingStep, random_tokens
from fastformer.bench.workload import OURS

SORTED, ACCELERATED = "stock-sorted", "ff.accelerate"
_SENTENCE_BATCHES = 3
MASKED_SHARE = 0.15


@dataclass(frozen=True)
class BertShape:
    layers: int = 12
    width: int = 768
    heads: int = 12
    vocabulary: int = 30522


@dataclass(frozen=True)
class BertStep(TrainingStep):
    """Hugging Face's classifier under `ff.accelerate`, with AdamW and dropout 0.1."""

    op = "bert_step"
    architecture: ClassVar[str] = "BertForSequenceClassification"

    batch: int
    length: int = 0  # unless `sentences` are given
    padded: bool = False  # real tokens are uniform in length/4..length
    sentences: tuple[int, ...] = field(default=(), repr=False)  # the lengths of a data set
    model: BertShape = BertShape()

    @property
    def size(self) -> str:
        return f"{self.batch}x{self.length}" if self.length else str(self.batch)

    @property
    def flops(self) -> float:
        return fmean(sum(map(self._row_flops, batch)) for batch in self.batches())

    def batches(self, name: str = OURS) -> list[Batch]:
        if self.sentences:
            return typical_batches(self.sentences, self.batch, _SENTENCE_BATCHES, name == SORTED)
        if self.padded:
            return [uniform_lengths(self.batch, self.length)]
        return [(self.length,) * self.batch]

    def obstacle(self) -> str | None:
        if importlib.util.find_spec("transformers") is None:
            return "needs transformers: pip install 'fastformer[huggingface]'"
        return None

    def remark(self, device: torch.device) -> str:
        real = self.real_tokens(OURS) / self.batch
        padded = self.length or fmean(map(max, self.batches()))
        stock = f"stock uses {self._stock_attention(device)} attention"
        return f"{real:.1f} real tokens a row, padded to {padded:.1f}; {stock}"

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK, COMPILED, SORTED) if self.sentences else (STOCK, COMPILED)

    def build(self, name: str, device: torch.device) -> nn.Module:
        model = copy.deepcopy(_initial_model(self.architecture, self.model)).to(device)
        if name in (OURS, ACCELERATED):
            return ff.accelerate(model, skip_padding=self._has_padding)
        model.set_attn_implementation(self._stock_attention(device))
        if name == COMPILED:
            torch.compiler.reset()  # earlier workloads would count against the recompile limit
            # The layers share one graph, which compiles in a fraction of the whole model's time.
            for layer in model.bert.encoder.layer:
                layer.compile(dynamic=bool(self.sentences))
        return model

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr=2e-5, fused=True)

    def inputs(self, name: str) -> list[Inputs]:
        return [self._inputs(batch) for batch in self.batches(name)]

    def real_tokens(self, name: str) -> float:
        return fmean(map(sum, self.batches(name)))

    def _inputs(self, batch: Batch) -> Inputs:
        ids = range(1, self.model.vocabulary)
        tokens, is_real = random_tokens(batch, self.length or max(batch), ids)
        inputs = {"input_ids": tokens, "labels": tokens[:, 0] % 2}
        return inputs | {"attention_mask": is_real.long()} if self._has_padding else inputs

    def _row_flops(self, length: int) -> float:
        return self.model.layers * self._layer_flops(length, length)

    def _layer_flops(self, queries: int, keys: int) -> float:
        width = self.model.width
        return (60 * queries + 12 * keys) * width**2 + 14 * queries * keys * width

    @property
    def _has_padding(self) -> bool:
        return self.padded or bool(self.sentences)

    def _stock_attention(self, device: torch.device) -> str:
        if device.type != "cpu":
            return "sdpa"
        length = self.length or max(self.batches()[_SENTENCE_BATCHES // 2])
        shape = (self.batch, self.model.heads, length, self.model.width // self.model.heads)
        layer = Attention("", self.dtype, *shape, padded=self._has_padding, dropout_p=0.1)
        return _faster_cpu_attention(layer)


@dataclass(frozen=True)
class _OwnBertStep(BertStep):
    """Ours is the namesake in `ff.models`, whose last layer computes only what a head reads."""

    def build(self, name: str, device: torch.device) -> nn.Module:
        if name != OURS:
            return super().build(name, device)
        stock = _initial_model(self.architecture, self.model)
        model = getattr(models, self.architecture)(models.BertConfig(**_sizes(self.model)))
        model.load_state_dict(stock.state_dict())
        return model.to(device)

    def _labelled(self, length: int) -> int:
        """How many of a row's tokens have a label, besides the first."""
        return 0

    def _row_flops(self, length: int) -> float:
        shape, labelled = self.model, self._labelled(length)
        head = 6 * labelled * shape.width * (shape.width + shape.vocabulary)
        last_layer = self._layer_flops(1 + labelled, length)
        return (shape.layers - 1) * self._layer_flops(length, length) + last_layer + head


@dataclass(frozen=True)
class BertFineTuning(_OwnBertStep):
    op = "bert_finetuning"

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return ACCELERATED, STOCK


@dataclass(frozen=True)
class BertPreTraining(_OwnBertStep):
    """Masked-LM and next-sentence prediction."""

    op = "bert_pretraining"
    architecture = "BertForPreTraining"

    def _labelled(self, length: int) -> int:
        return round(MASKED_SHARE * length)

    def _inputs(self, batch: Batch) -> Inputs:
        inputs = super()._inputs(batch)
        tokens, generator = inputs["input_ids"], torch.Generator().manual_seed(0)
        labels, segments = torch.full_like(tokens, IGNORED), torch.zeros_like(tokens)
        for row, length in enumerate(batch):
            chosen = 1 + torch.randperm(length - 1, generator=generator)[: self._labelled(length)]
            labels[row, chosen] = tokens[row, chosen]
            segments[row, length // 2 : length] = 1
        order = inputs["labels"]
        return inputs | {"token_type_ids": segments, "labels": labels, "next_sentence_label": order}


@cache
def _faster_cpu_attention(layer: Attention) -> str:
    """On a CPU, either of transformers' stock implementations can be the faster."""
    cpu = torch.device("cpu")
    runs = {"sdpa": layer.contender(SDPA, cpu).run, "eager": layer.contender(PLAIN, cpu).run}
    samples = timing.time_in_turn(runs, cpu, seconds=0, least_rounds=3)
    return min(samples, key=lambda name: median(samples[name]))


def _sizes(shape: BertShape) -> dict[str, Any]:
    return {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "intermediate_size": 4 * shape.width,
    }


@lru_cache(maxsize=1)
def _initial_model(architecture: str, shape: BertShape) -> Any:
    import transformers

    torch.manual_seed(0)
    return getattr(transformers, architecture)(transformers.BertConfig(**_sizes(shape)))
