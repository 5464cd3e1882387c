"""One update of the weights: accumulation, mixed precision and DDP."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from fastformer.optim import AdamW
from fastformer.recipes.run import Run
from fastformer.recipes.task import Task
from fastformer.step.training_step import TrainingStep


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    signs = ("can't allocate memory", "not enough memory", "bad_alloc", "Cannot allocate memory")
    is_on_cpu = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Updater:
    def __init__(self, task: Task[Any], run: Run) -> None:
        self.task, self.run, settings = task, run, run.settings
        task.model.to(settings.device).train()
        self.parameters = [p for p in task.model.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p.dim() > 1]},
            {"params": [p for p in self.parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = AdamW(
            groups,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.clip_norm or None,
            fused=True,  # for whatever is left to torch
        )
        is_alone = run.processes == 1
        model = task.model if is_alone else DistributedDataParallel(task.model)
        self.step = TrainingStep(
            model, self.optimizer, settings.dtype, loss=task.loss, graphs=is_alone
        )
        self.scaler = self.step.scaler

    def update(self, batch: Sequence[Any], sizes: Sequence[int], step: int, rate: float) -> Tensor:
        """Returns this process's share of the batch's loss, without waiting for it."""
        run, settings = self.run, self.run.settings
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        parts = _split(batch, sizes, settings.micro_batch_tokens, run.processes)
        mine, losses = range(run.rank, len(parts), run.processes), []
        for index in mine:
            # A process left without examples must still join in the reduction.
            inputs = self.task.inputs(parts[index] or batch[:1], batch)
            inputs["share"] *= run.processes * bool(parts[index])  # DDP takes the mean
            # Dropout follows from the step, so a checkpoint needs no generator's state.
            torch.manual_seed(hash((settings.seed, step, index)))
            losses.append((self.step if index == mine[-1] else self.step.accumulate)(**inputs))
        return torch.stack(losses).sum(dtype=torch.float32) / run.processes

    def loss(self, batch: Sequence[Any]) -> float:
        """Without an update."""
        inputs, device = self.task.inputs(batch, batch), self.run.settings.device
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)
        return self.task.loss(self.task.model, **inputs).item()

    def has_updated(self) -> bool:
        """In fp16, every step so far may have been skipped."""
        return any(state["step"] > 0 for state in self.optimizer.state.values())


def _split(
    batch: Sequence[Any], sizes: Sequence[int], most_tokens: int, processes: int
) -> list[list[Any]]:
    """The same number of parts for each process, with about equal numbers of tokens."""
    total = max(1, sum(sizes))
    count = processes * min(-(-total // (most_tokens * processes)), -(-len(batch) // processes))
    middles = (end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
    places = (min(count - 1, int(middle * count / total)) for middle in middles)
    placed = groupby(zip(places, batch, strict=True), key=lambda pair: pair[0])
    parts = [[example for _, example in pairs] for _, pairs in placed]
    return parts + [[]] * (-len(parts) % processes)
