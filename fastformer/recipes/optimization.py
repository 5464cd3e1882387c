"""One update of the weights: accumulation, mixed precision and DDP."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastformer.recipes.run import Run
from fastformer.recipes.task import Task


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
        self.model: nn.Module = task.model.to(settings.device).train()
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p.dim() > 1]},
            {"params": [p for p in self.parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        in_fp16 = settings.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(settings.device.type, enabled=in_fp16)
        if run.processes > 1:
            self.model = DistributedDataParallel(self.model)

    def update(self, batch: Sequence[Any], sizes: Sequence[int], step: int, rate: float) -> Tensor:
        """Returns this process's share of the batch's loss."""
        run, settings = self.run, self.run.settings
        parts = _split(batch, sizes, settings.micro_batch_tokens, run.processes)
        mine = range(run.rank, len(parts), run.processes)
        total = torch.zeros((), device=settings.device)
        for index in mine:
            # Dropout follows from the step, so a checkpoint needs no generator's state.
            torch.manual_seed(hash((settings.seed, step, index)))
            with self._reducing(index == mine[-1]):
                with autocast(settings.device, settings.dtype):
                    # A process left without examples must still join in the reduction.
                    loss = self.loss(self.model, parts[index] or batch[:1], batch)
                loss = loss.float() * bool(parts[index])
                self.scaler.scale(loss * run.processes).backward()  # DDP takes the mean
            total += loss.detach()

        if settings.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, settings.clip_norm, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total

    def loss(self, model: nn.Module, part: Sequence[Any], batch: Sequence[Any]) -> Tensor:
        device, inputs = self.run.settings.device, self.task.inputs(part, batch).items()
        return self.task.loss(
            model, **{k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs}
        )

    def has_updated(self) -> bool:
        """In fp16, every step so far may have been skipped."""
        return any(state["step"] > 0 for state in self.optimizer.state.values())

    def _reducing(self, is_last: bool) -> AbstractContextManager[Any]:
        if isinstance(self.model, DistributedDataParallel) and not is_last:
            return self.model.no_sync()
        return nullcontext()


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
