"""How to train, whatever the task."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

# These decide the weights after each step, so a resumed run may not change them.
_FIXED = ("learning_rate", "warmup_steps", "schedule", "betas", "weight_decay", "clip_norm", "seed")


@dataclass(frozen=True, kw_only=True)
class Settings:
    learning_rate: float  # the peak
    warmup_steps: int | None = None  # None: a tenth of the run
    schedule: Literal["inverse_sqrt", "linear"] = "linear"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # decoupled, on matrices only
    clip_norm: float | None = None
    seed: int = 0

    # Training ends at the first limit reached. One of the first two must be set.
    max_steps: int | None = None
    epochs: int | None = None
    max_minutes: float | None = None  # of this invocation

    micro_batch_tokens: int = 8192  # a larger batch is split, and its gradients accumulated
    save_every: int = 1000
    validate_every: int = 1000
    average: int = 1  # the result is the mean of at most this many checkpoints
    keep_best: str | None = None  # or the model that is best by this metric; "" is the usual one
    resume: bool = False
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    dtype: torch.dtype = torch.float32  # a half dtype means autocast

    def fixed(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIXED}

    def rate_at(self, step: int, total_steps: int) -> float:
        """Steps count from 1."""
        warmup = max(1, total_steps // 10 if self.warmup_steps is None else self.warmup_steps)
        if step <= warmup:
            return self.learning_rate * step / warmup
        if self.schedule == "inverse_sqrt":
            return self.learning_rate * (warmup / step) ** 0.5
        return self.learning_rate * max(0, total_steps + 1 - step) / max(1, total_steps - warmup)
