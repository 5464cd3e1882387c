"""A batch's tensors, known by Hugging Face's names: which may be padded, and what they hold."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
ROWS, LABELS = "rows", "labels"
_CONSTANTS = (type(None), bool, int, float, str)

# The axes that may grow: ROWS, and each sequence's length under the name of its mask.
Shape = dict[str, int]


@dataclass
class Batch:
    """A decoder without a mask has its labels for one."""

    tensors: dict[str, Tensor]
    constants: dict[str, Any]
    pad_id: int
    masks: dict[str, str] = field(default_factory=dict)  # for each tensor with an entry per token
    shape: Shape = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)  # by mask
    labelled: tuple[int, int] | None = None  # under a mask: in all, and in the first column

    @staticmethod
    def of(inputs: Mapping[str, Any], config: Any) -> "Batch | None":
        """None if no graph can take it. Looking at masks and labels on a card synchronises."""
        tensors = {name: value for name, value in inputs.items() if _is_dense(value)}
        constants = {name: value for name, value in inputs.items() if type(value) in _CONSTANTS}
        if len(tensors) + len(constants) < len(inputs):
            return None
        pad_id = getattr(config, "pad_token_id", None)
        batch = Batch(tensors, constants, pad_id if type(pad_id) is int else 0)
        mask = tensors.get("attention_mask")
        if mask is None and "position_ids" in tensors:  # which may tell where examples begin
            return None
        if mask is None or mask.dim() != 2:
            return batch
        sides = {"attention_mask": list(tensors)}
        if getattr(config, "is_encoder_decoder", False):
            decoders = [name for name in tensors if name.startswith("decoder_") or name == LABELS]
            sides["attention_mask"] = [name for name in tensors if name not in decoders]
            for name in ("decoder_attention_mask", LABELS):
                if name in tensors and tensors[name].dim() == 2:
                    sides[name] = decoders
                    break
        if not all(batch._add_side(*side) for side in sides.items()):
            return None
        # Another row can go unnoticed only by a loss over tokens.
        by_row = [name for name in tensors.keys() - batch.masks.keys() if tensors[name].dim()]
        if LABELS in batch.masks and not by_row:
            batch.shape[ROWS] = len(mask)
        return batch

    def _add_side(self, mask: str, names: list[str]) -> bool:
        """False unless the padding is on the right, and has no labels."""
        real = self.tensors[mask].cpu() != (IGNORED if mask == LABELS else 0)
        if not (real.numel() and real[:, 0].all()) or (real[:, 1:] > real[:, :-1]).any():
            return False
        self.masks |= {name: mask for name in names if self.tensors[name].shape[:2] == real.shape}
        self.shape[mask], self.tokens[mask] = real.shape[1], int(real.sum())
        if mask == LABELS or self.masks.get(LABELS) != mask:
            return True
        labels = self.tensors[LABELS]
        if labels.is_floating_point() or labels.dim() > 2:  # such as classes, as many by chance
            del self.masks[LABELS]
            return True
        counted = labels.cpu() != IGNORED
        self.labelled = int(counted.sum()), int(counted[:, 0].sum())
        return not (counted > real).any()

    def kind(self) -> Hashable:
        """Equal for batches that differ only in their values, and along the axes that may grow."""
        unknown = dict.fromkeys(self.shape, -1)
        axes = [(name, t.dtype, self._shape_of(name, unknown)) for name, t in self.tensors.items()]
        return *axes, *[(name, type(value), value) for name, value in self.constants.items()]

    def counts(self, shape: Shape) -> dict[str, set[int]]:
        """The rows that packing by each mask, or by the labels, may keep at that shape.

        A model may keep every row's first token, or shift its labels.
        """
        added = shape.get(ROWS, 0) - self.shape.get(ROWS, 0)
        found = {mask: {tokens, tokens + added} for mask, tokens in self.tokens.items()}
        if self.labelled:
            (count, first), rows = self.labelled, len(self.tensors[LABELS]) + added
            found[LABELS] = {count, count - first, count - first + rows}
        return found

    def buffers(self, shape: Shape, device: torch.device) -> dict[str, Tensor]:
        return {
            name: torch.empty(self._shape_of(name, shape), dtype=tensor.dtype, device=device)
            for name, tensor in self.tensors.items()
        }

    def fill(self, buffers: Mapping[str, Tensor]) -> None:
        """Pads a tensor where it is, so that one from the host takes one copy, and no waiting."""
        for name, tensor in self.tensors.items():
            staged = buffer = buffers[name]
            if buffer.is_cuda and not tensor.is_cuda:
                staged = tensor.new_empty(buffer.shape, pin_memory=True)
            if tensor.shape == buffer.shape:
                staged.copy_(tensor)
            else:
                rows, length = tensor.shape[:2]
                staged.fill_(self._filler(name))[:rows, :length] = tensor
                if self.masks[name] == name != LABELS and rows < len(buffer):
                    staged[rows:, 0] = 1  # every query needs a key
            if staged is not buffer:
                buffer.copy_(staged, non_blocking=True)

    def _shape_of(self, name: str, shape: Shape) -> tuple[int, ...]:
        own = self.tensors[name].shape
        if name not in self.masks:
            return tuple(own)
        return shape.get(ROWS, own[0]), shape[self.masks[name]], *own[2:]

    def _filler(self, name: str) -> int:
        if name.endswith(LABELS):
            return IGNORED
        return self.pad_id if name.endswith("input_ids") else 0


def _is_dense(value: Any) -> bool:
    is_plain = type(value) is Tensor and not value.requires_grad
    return is_plain and value.layout == torch.strided and not value.is_nested
