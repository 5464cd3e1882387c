"""What a graph, or a kept copy of a weight, takes for granted about the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.ops.checking import PLAIN_TENSORS

_TABLES = ("_modules", "_parameters", "_buffers")
_LARGEST_STATE = 2**24  # a larger buffer is a weight or a table, and is not copied
_address = torch._C._data_address  # type: ignore[attr-defined]  # `data_ptr` counts as a write
_learning = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class ModelState:
    """The identity of every attribute, submodule, hook and tensor, and where each tensor lies."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self.modules = optimizer, list(model.modules())
        self.parameters = list(dict.fromkeys([*model.parameters(), *self._optimized()]))
        self.trained = [each for each in self.parameters if each.requires_grad]
        self._buffers = list(model.buffers())
        self._tables: list[Any] = list(leaves.GLOBAL_HOOKS)
        # DDP keeps its own books in attributes.
        is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        for attributes in map(vars, self.modules[is_wrapped:]):
            own = (*map(attributes.__getitem__, _TABLES), *leaves.hooks_of(attributes))
            self._tables += attributes, *own
        self._values = self._current_values()
        self._placed = list(filter(_has_place, (*self.parameters, *self._buffers)))
        self._places = [each.detach() for each in self._placed]
        self._addresses = list(map(_address, self._placed))

    def is_current(self) -> bool:
        values = self._current_values()
        return (
            len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and all(map(_lies_at, self._placed, self._places))
            and list(map(_address, self._placed)) == self._addresses
        )

    @contextmanager
    def undone(self, device: torch.device) -> Iterator[None]:
        """Buffers and generators are afterwards as they were."""
        saved = [(each, each.clone()) for each in self._buffers if each.numel() <= _LARGEST_STATE]
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            for buffer, before in saved:
                if not torch.equal(buffer, before):  # an expanded one could not be written
                    buffer.data.copy_(before)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Unlike `eval`, this keeps the paths of training, and with them its use of memory."""
        with ExitStack() as undo:
            for module in self.modules:
                own = vars(module)
                rates = [name for name in own if "drop" in name and type(own[name]) is float]
                changes: dict[str, Any] = dict.fromkeys(rates, 0.0)
                if "Drop" in type(module).__name__ and not module._modules:
                    changes["training"] = False
                undo.callback(own.update, {name: own[name] for name in changes})
                own.update(changes)
            yield

    def _current_values(self) -> list[Any]:
        attributes = chain.from_iterable(map(dict.values, self._tables))
        learning = chain.from_iterable(map(_learning, self.parameters))
        return [*attributes, *learning, *self._optimized()]

    def _optimized(self) -> Iterator[Tensor]:
        return chain.from_iterable(group["params"] for group in self._optimizer.param_groups)


def _has_place(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
    return is_plain and tensor.device.type in ("cpu", "cuda") and tensor.numel() > 0


def _lies_at(tensor: Tensor, place: Tensor) -> bool:
    return tensor.device == place.device and tensor.is_set_to(place)
