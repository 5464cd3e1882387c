"""Forward, backward, loss scaling and the optimizer, in one call."""

import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from fastformer.ops import weight_copies
from fastformer.ops.weight_copies import WeightCopies
from fastformer.optim import Adam
from fastformer.step import card
from fastformer.step.graphs import Graphs, obstacle
from fastformer.step.model_state import ModelState
from fastformer.step.passes import Passes, Result
from fastformer.step.proof import Unfit

_MOST_CHANGES = 16  # of the model, after each of which its graphs are captured anew


class TrainingStep:
    """`loss = step(**batch)` trains on one batch, and on a GPU does not wait for the result.

    `dtype` is autocast's, and fp16 brings loss scaling, by `scaler`. The loss is the model's own,
    or `loss(model, **batch)`. Leave the batch on the CPU, where its tokens can be counted for free.
    On an NVIDIA card the passes become CUDA graphs, unless `graphs` is False.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype | None = None,
        *,
        loss: Callable[..., Any] | None = None,
        graphs: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(optimizer, torch.optim.Optimizer):
            kind = type(optimizer).__name__
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {kind}")
        if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"dtype must be None, float32, float16 or bfloat16, not {dtype!r}")
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function of the model and a batch, not {loss!r}")
        self._model, self._optimizer, self._loss = model, optimizer, loss
        self._half = None if dtype == torch.float32 else dtype
        self._device = _device_of(ModelState(model, optimizer))
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=dtype == torch.float16)
        self._tries_graphs, self._changes = graphs, 0
        self._passes: Passes | None = None
        self._copies: WeightCopies | None = None
        self._graphs: Any = None

    @property
    def graph_count(self) -> int:
        return 0 if self._graphs is None else len(self._graphs)

    def __call__(self, /, **batch: Any) -> Tensor:
        """Uses up and clears any gradients that `accumulate` has left. Gives this batch's loss."""
        passes = self._current_passes()
        with weight_copies.using(self._copies):
            loss = self._differentiate(passes, batch, is_last=True)
            try:
                self._update(passes.scale)
            finally:
                for parameter in passes.state.parameters:
                    parameter.grad = None
        return loss

    def accumulate(self, /, **batch: Any) -> Tensor:
        """Adds this batch's gradients to those of the next step, and gives its loss."""
        passes, model = self._current_passes(), self._model
        alone = model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()
        with weight_copies.using(self._copies), alone:
            return self._differentiate(passes, batch, is_last=False)

    def _current_passes(self) -> Passes:
        scaler = self.scaler
        if scaler.is_enabled() and scaler._scale is None:
            scaler.scale(torch.zeros((), device=self._device))
        scale, passes = scaler._scale if scaler.is_enabled() else None, self._passes
        if passes and passes.scale is scale and passes.state.is_current():
            if self._copies:
                self._copies.mend()
            return passes
        self._changes += passes is not None
        state = ModelState(self._model, self._optimizer)
        if (device := _device_of(state)) != self._device:
            raise RuntimeError(f"the model has moved to {device}, and needs a new TrainingStep")
        passes = self._passes = Passes(self._model, self._loss, state, device, self._half, scale)
        self._copies = None
        if self._half and weight_copies.can_watch(device):
            self._copies = WeightCopies(state.parameters, self._half)
        self._graphs = None
        if self._tries_graphs and (found := card.card_for(device)):
            self._graphs = Graphs(passes, found)
            if reason := obstacle(passes):
                self._give_up(reason)
            elif self._changes > _MOST_CHANGES:
                self._give_up("the model's attributes or tensors keep being replaced")
        return passes

    def _differentiate(self, passes: Passes, batch: dict[str, Any], is_last: bool) -> Tensor:
        if self._graphs is None:
            return passes.run(self._on_device(batch))
        trained = passes.state.trained
        totals = [parameter.grad for parameter in trained]
        for parameter in trained:
            parameter.grad = None
        try:
            loss, gradients = self._by_graph_or_eagerly(passes, batch)
            totals = _added(totals, gradients, must_last=not is_last)
        finally:
            for parameter, total in zip(trained, totals, strict=True):
                parameter.grad = total
        return loss

    def _by_graph_or_eagerly(self, passes: Passes, batch: dict[str, Any]) -> Result:
        def eagerly() -> Result:
            return passes.apart(self._on_device(batch))

        try:
            result, reason = self._graphs.run(batch, eagerly), None
        except Exception as error:
            result, reason = None, _reason(error)
        if not reason:
            try:
                return result or self._graphs.watching(eagerly)
            except torch.OutOfMemoryError as error:
                if not self.graph_count:
                    raise
                reason = _reason(error)
        # If the fault is the batch's, this raises it again, and the next call starts afresh.
        self._passes = self._graphs = None
        result = eagerly()
        self._give_up(reason)
        return result

    def _update(self, scale: Tensor | None) -> None:
        optimizer, scaler = self._optimizer, self.scaler
        if scale is None:
            optimizer.step()
        elif not isinstance(optimizer, Adam):
            scaler.step(optimizer)
            scaler.update()
        else:  # the scaler would make a pass of its own over the gradients, for infinities
            vars(optimizer)["grad_scale"] = scale
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["grad_scale"]
            if optimizer._skipped is not None:
                tracker: Any = scaler._growth_tracker
                skipped, interval = (
                    optimizer._skipped.to(scale.device),
                    scaler.get_growth_interval(),
                )
                factors = scaler.get_growth_factor(), scaler.get_backoff_factor()
                torch._amp_update_scale_(scale, tracker, skipped, *factors, interval)

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        device, is_card = self._device, self._device.type == "cuda"
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=is_card), batch)

    def _give_up(self, reason: str) -> None:
        self._tries_graphs, self._graphs = False, None
        warnings.warn(f"TrainingStep runs without CUDA graphs: {reason}", stacklevel=2)


def _device_of(state: ModelState) -> torch.device:
    if not state.trained:
        raise ValueError("the model has no parameter that needs a gradient")
    return state.parameters[0].device


def _added(totals: list[Any], gradients: list[Any], must_last: bool) -> list[Tensor | None]:
    """A graph's gradients last only until the next replay."""
    pairs = list(zip(totals, gradients, strict=True))
    if both := [(total, new) for total, new in pairs if total is not None and new is not None]:
        torch._foreach_add_([total for total, _ in both], [new for _, new in both])
    return [
        total if total is not None else new.clone() if must_last and new is not None else new
        for total, new in pairs
    ]


def _reason(error: Exception) -> str:
    traceback.clear_frames(error.__traceback__)  # which hold the activations
    if isinstance(error, Unfit):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "there is no memory for both the graphs and an eager step"
    first_line = str(error).partition("\n")[0]
    return f"preparing one raised {type(error).__name__}: {first_line}"
