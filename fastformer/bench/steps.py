"""A workload that is a whole training step, held to the stock model's loss and gradient."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastformer.bench.accuracy import Comparison
from fastformer.bench.lengths import Batch
from fastformer.bench.workload import OURS, Contender, Verdict, Workload

STOCK, COMPILED = "stock", "torch.compile"
IGNORED = -100  # a label that does not count
_CHECKED_TOKENS = 512
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingStep(Workload):
    """Forward, backward and a fused optimizer. Half dtypes mean autocast."""

    unit = "real tokens"
    least_rounds = 2
    gradient_floor: ClassVar[float] = 0  # for a model that cannot meet the usual `floor`

    @abstractmethod
    def build(self, name: str, device: torch.device) -> nn.Module:
        """A contender's model. All start from the same weights."""

    @abstractmethod
    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer: ...

    @abstractmethod
    def inputs(self, name: str) -> list[Inputs]:
        """The batches that a contender trains on, shortest first."""

    @abstractmethod
    def real_tokens(self, name: str) -> float:
        """In one of those batches, on average."""

    def loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(**inputs).loss

    def in_stock_order(self, ours: nn.Module, stock: nn.Module) -> list[Tensor]:
        """Our parameters, so ordered that end to end they are the stock model's."""
        return [ours.get_parameter(name) for name, _ in stock.named_parameters()]

    def without_dropout(self, model: nn.Module) -> nn.Module:
        """In training mode all the same, where a model may take another path than in `eval`."""
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model.train()

    def contender(self, name: str, device: torch.device) -> Contender:
        model = self.build(name, device).train()
        batches = [_on_device(inputs, device) for inputs in self.inputs(name)]
        optimizer = self.optimizer(model.parameters())
        scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)

        def train(batches: list[Inputs]) -> list[Tensor]:
            for inputs in batches:
                with precision(device, self.dtype):
                    loss = self.loss(model, inputs)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return []

        # Only the compiler needs to meet the real shapes; one row makes the optimizer's state.
        # Longest first: a length equal to the batch size would be compiled as the same symbol.
        first = batches[::-1] if name == COMPILED else [_first_rows(batches[0], 1)]
        return Contender(
            run=lambda: train(batches),
            warm_up=lambda: train(first),
            heaviest=lambda: train(batches[-1:]),
            steps=len(batches),
            resident_bytes=3 * weight_bytes(model),  # with Adam's moments
            items=self.real_tokens(name),
        )

    def check(self, device: torch.device) -> Verdict:
        """The loss and the whole gradient of a few rows, without dropout, against stock in fp32."""
        inputs = self.inputs(OURS)[0]
        fewest_rows = 2 if "attention_mask" in inputs else 1
        main_input = next(iter(inputs))
        rows = max(fewest_rows, _CHECKED_TOKENS // inputs[main_input][0].numel())
        inputs = _on_device(_first_rows(inputs, rows), device)
        stock, ours = (self.without_dropout(self.build(name, device)) for name in (STOCK, OURS))

        def evaluate(
            model: nn.Module, weights: Sequence[Tensor], dtype: torch.dtype
        ) -> tuple[float, Tensor]:
            with precision(device, dtype):
                loss = self.loss(model, inputs)
            weights = [weight for weight in weights if weight.requires_grad]
            scaled = loss * 256  # as fp16 needs
            gradients = torch.autograd.grad(scaled, weights, materialize_grads=True)
            return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])

        stock_weights = list(stock.parameters())
        loss, gradient = evaluate(stock, stock_weights, torch.float32)

        def errors(model: nn.Module, weights: Sequence[Tensor]) -> tuple[float, float, float]:
            its_loss, its_gradient = evaluate(model, weights, self.dtype)
            return its_loss, abs(its_loss - loss), _norm(its_gradient - gradient) / _norm(gradient)

        stock_loss, loss_slack, gradient_slack = loss, 0.0, 0.0
        if self.dtype != torch.float32:
            stock_loss, loss_slack, gradient_slack = errors(stock, stock_weights)
        our_loss, loss_error, gradient_error = errors(ours, self.in_stock_order(ours, stock))
        gradient_bound = 3 * gradient_slack + max(self.gradient_floor, floor(self.dtype))
        comparisons = [
            Comparison("loss", loss_error, 2 * loss_slack + floor(self.dtype)),
            Comparison("relative gradient", gradient_error, gradient_bound),
        ]
        size = "x".join(map(str, inputs[main_input].shape))
        return Verdict(comparisons, size, {"our loss": our_loss, "stock loss": stock_loss})


def floor(dtype: torch.dtype) -> float:
    """By how much two whole models may differ, beyond the stock one's own rounding."""
    return max(1e-4, torch.finfo(dtype).eps)


def random_tokens(lengths: Batch, width: int, ids: range, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Rows of `lengths` ids, padded with zeros to `width`, and which positions are real."""
    is_real = torch.arange(width) < torch.tensor(lengths)[:, None]
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(ids.start, ids.stop, is_real.shape, generator=generator) * is_real, is_real


def _first_rows(inputs: Inputs, count: int) -> Inputs:
    return {name: tensor[:count] for name, tensor in inputs.items()}


def _on_device(inputs: Inputs, device: torch.device) -> Inputs:
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def _norm(vector: Tensor) -> float:
    return vector.square().sum().item() ** 0.5
