"""What the training loop needs to know about a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

HOST = torch.device("cpu")
Example = TypeVar("Example")


class Task(ABC, Generic[Example]):
    """A model and its data. When a run resumes, `model` must be loaded from `run.checkpoint`."""

    model: nn.Module
    # With validation data: the metrics that may choose the best model, the usual one first
    metrics: Sequence[str] = ()
    valid_digest = ""

    @abstractmethod
    def batches(self, epoch: int) -> Sequence[Sequence[Example]]:
        """One batch for each step. They must depend on nothing but the seed and the epoch."""

    @abstractmethod
    def tokens(self, example: Example) -> int:
        """For splitting batches, and for tokens a second."""

    @abstractmethod
    def inputs(self, part: Sequence[Example], batch: Sequence[Example]) -> dict[str, Any]:
        """The arguments of `loss` for a part of a batch. Whatever varies is a tensor on the CPU."""

    def loss(self, model: nn.Module, share: Tensor, **inputs: Any) -> Tensor:
        """The part's share of the batch's loss, in proportion to `share`. DDP may wrap `model`.

        A CUDA graph may repeat it, so it reads no tensor's values, and nothing but its arguments.
        """
        return model(**inputs).loss * share

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Empty without validation data. Called in evaluation mode, without gradients."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the model and its tokenizer."""
