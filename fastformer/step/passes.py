"""One forward and one backward pass."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastformer.blocks.relay import relaying
from fastformer.ops.arguments import autocast, autocast_dtype
from fastformer.step.model_state import ModelState


class Result(NamedTuple):
    loss: Tensor
    gradients: list[Tensor | None]  # of the state's `trained`


class Linears(TorchFunctionMode):
    """Gives torch's own `linear` the kept copies. A mode slows all calls, so only graphs use it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[torch.Size, int]] = []  # each input's shape, and its weight's size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and not torch.compiler.is_compiling():
            self.seen.append((args[0].shape, args[1].numel()))
            half = autocast_dtype(args[0].device)
            args = [autocast(a, half) if type(a) is nn.Parameter else a for a in args]
        return func(*args, **(kwargs or {}))


@dataclass
class Passes:
    model: nn.Module
    loss: Callable[..., Any] | None
    state: ModelState
    device: torch.device
    dtype: torch.dtype | None  # of autocast
    scale: Tensor | None

    def run(self, inputs: Mapping[str, Any], linears: Linears | None = None) -> Tensor:
        """Adds to each parameter's `grad`, and gives the loss. A graph's passes have `linears`."""
        # A cast that autocast had cached would be missing from a graph.
        precision = torch.autocast(
            self.device.type, self.dtype, bool(self.dtype), cache_enabled=False
        )
        # On this thread, a checkpoint's second forward pass finds the same copies and sizes.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            with precision, linears or nullcontext(), relaying() if linears else nullcontext():
                model = self.model
                output = model(**inputs) if self.loss is None else self.loss(model, **inputs)
            loss = _loss_in(output)
            del output  # whose logits the backward pass may not need
            loss = loss if self.scale is None else loss.float()
            loss.backward(self.scale)
        return loss.detach()

    def apart(self, inputs: Mapping[str, Any], linears: Linears | None = None) -> Result:
        """For parameters without a `grad`, which they are left without."""
        try:
            return Result(self.run(inputs, linears), [each.grad for each in self.state.trained])
        finally:
            for parameter in self.state.trained:
                parameter.grad = None


def _loss_in(output: Any) -> Tensor:
    loss = output
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, (tuple, list)) and output:
        loss = output[0]
    elif not isinstance(output, Tensor):
        loss = getattr(output, "loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else "none"
        raise ValueError(
            f"TrainingStep needs a loss of one element, and found {found} in the model's output; "
            "pass labels in the batch, or a function as `loss`"
        )
    return loss.reshape(()) if loss.dim() else loss
