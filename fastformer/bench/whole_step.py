"""The optimizer alone, and the whole of a step as `ff.TrainingStep` runs it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import fastformer as ff
from fastformer.bench import steps
from fastformer.bench.accuracy import Comparison
from fastformer.bench.bert import BertFineTuning, BertShape, BertStep
from fastformer.bench.steps import STOCK, Inputs
from fastformer.bench.workload import OURS, Contender, Verdict, Workload

PLAIN_LOOP = "ff-layers-only"  # our model, in stock's loop and with stock's optimizer
_MAX_NORM, _RATE = 1.0, 2e-5
_CHECKED_STEPS, _CHECKED_SHAPE = 100, BertShape(1, 16, 1, 1100)
CAPTURING_ROUNDS = 12  # fp16's first steps overflow, and those are not captured


@dataclass(frozen=True)
class OptimizerStep(Workload):
    """Clipping and AdamW on tensors of BERT's shapes, beside torch's fused AdamW."""

    op = "optim"
    model: BertShape = field(default_factory=BertShape)

    @property
    def size(self) -> str:
        return f"{self._elements / 1e6:.0f}M"

    @property
    def bytes_moved(self) -> int:
        return 32 * self._elements  # the gradients twice; weights and moments in and out

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK,)

    def contender(self, name: str, device: torch.device) -> Contender:
        weights = _weights(self.model, device, torch.float32)
        update = _updater(name, weights, _RATE)

        def run() -> list[Tensor]:
            update()
            return []

        return Contender(run, run, run, resident_bytes=16 * self._elements)

    def check(self, device: torch.device) -> Verdict:
        def trained(name: str, dtype: torch.dtype) -> Tensor:
            weights: Any = _weights(_CHECKED_SHAPE, device, dtype)
            update, grads = _updater(name, weights, 0.01), [weight.grad for weight in weights]
            for step in range(_CHECKED_STEPS):
                for weight, grad in zip(weights, grads, strict=True):
                    weight.grad = grad.roll(step)
                update()
            return torch.cat([weight.flatten() for weight in weights]).double()

        exact = trained(STOCK, torch.float64)
        error, slack = ((trained(n, torch.float32) - exact).abs().max() for n in (OURS, STOCK))
        comparison = Comparison("weights", float(error), 2 * float(slack) + 4e-6)
        return Verdict([comparison], f"{_CHECKED_STEPS} steps", {"stock's error": float(slack)})

    @property
    def _elements(self) -> int:
        return sum(map(math.prod, _shapes(self.model)))


def _shapes(model: BertShape) -> list[tuple[int, ...]]:
    width, wide = model.width, 4 * model.width
    layer = [*[(width, width)] * 4, (wide, width), (width, wide), (wide,), *[(width,)] * 9]
    ends = [(model.vocabulary, width), (512, width), (2, width), (width, width), *[(width,)] * 3]
    return [*ends, *layer * model.layers]


def _weights(model: BertShape, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    noise = torch.randn(4099, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    weights = []
    for shape in _shapes(model):
        values = noise.repeat(math.prod(shape) // len(noise) + 1)[: math.prod(shape)].view(shape)
        weights.append(0.02 * values)
        weights[-1].grad = values.flip(0)
    return weights


def _updater(name: str, weights: list[Tensor], rate: float) -> Callable[[], object]:
    if name == OURS:
        return ff.optim.AdamW(weights, rate, max_grad_norm=_MAX_NORM).step
    optimizer = torch.optim.AdamW(weights, rate, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(weights, _MAX_NORM, foreach=True), optimizer.step())


def trainer(name: str, model: nn.Module, dtype: torch.dtype) -> Callable[[Inputs], object]:
    """Takes a batch on the host, and clips: ours by `TrainingStep`, any other by the usual loop."""
    weights: list[Any] = list(model.parameters())
    if name == OURS:
        step = ff.TrainingStep(
            model, ff.optim.AdamW(weights, _RATE, max_grad_norm=_MAX_NORM), dtype
        )
        return lambda inputs: step(**inputs)
    device, optimizer = weights[0].device, torch.optim.AdamW(weights, _RATE, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def train(inputs: Inputs) -> None:
        with steps.precision(device, dtype):
            loss = model(**{k: v.to(device, non_blocking=True) for k, v in inputs.items()}).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, _MAX_NORM, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return train


@dataclass(frozen=True)
class WholeStep(BertStep):
    """Hugging Face's classifier under `ff.accelerate` and `ff.TrainingStep`, with clipping."""

    op = "training_step"

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return PLAIN_LOOP, STOCK

    def contender(self, name: str, device: torch.device) -> Contender:
        model = self.build(OURS if name == PLAIN_LOOP else name, device).train()
        train, batches = trainer(name, model, self.dtype), self.inputs(name)

        def run(batches: Iterable[Inputs] = batches) -> list[Tensor]:
            for inputs in batches:
                train(inputs)
            return []

        on_card, first_row = device.type == "cuda", {k: v[:1] for k, v in batches[0].items()}
        return Contender(
            run=run,
            warm_up=lambda: run(batches * CAPTURING_ROUNDS if on_card else [first_row]),
            heaviest=lambda: run(batches[-1:]),
            steps=len(batches),
            resident_bytes=3 * steps.weight_bytes(model),
            items=self.real_tokens(name),
        )


@dataclass(frozen=True)
class OwnWholeStep(WholeStep, BertFineTuning):
    """The same with the classifier of `ff.models`, as `finetune-bert` trains it."""

    op = "training_step"
