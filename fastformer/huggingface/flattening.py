"""Finds the examples of a flattened batch: one row that holds them end to end, with no padding."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.blocks.layout import Layout
from fastformer.ops import fixed_size
from fastformer.ops.exporting import is_exporting

# Every layer asks about the same tensor, and an answer takes a synchronisation.
_latest: tuple[Callable[[], Tensor | None], tuple[int, int], Layout | None] = (
    lambda: None,
    (0, 0),
    None,
)


def flattened_by(arguments: Mapping[str, Any], tokens: int, by_position: bool) -> Layout | None:
    """The layout that `cu_seq_lens_q` or `position_ids` gives to one row of `tokens`, if any."""
    offsets, positions = arguments.get("cu_seq_lens_q"), arguments.get("position_ids")
    if isinstance(offsets, Tensor) and offsets.dim() == 1:
        if not can_read(offsets):
            return Layout.flattened(offsets, tokens)
        return _remembered(_of_offsets, offsets, tokens)
    if by_position and isinstance(positions, Tensor) and positions.shape == (1, tokens):
        return _remembered(_of_positions, positions, tokens) if can_read(positions) else None
    return None


def starting_at(starts: Tensor) -> Layout:
    """`starts` is True at the first token of each example."""
    offsets = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    return Layout.flattened(offsets, int(offsets.diff().max()))


def same_example(examples: Layout, row_length: int) -> Tensor:
    """The dense mask, [rows, 1, row_length, row_length]."""
    assert examples.cu_seqlens is not None
    owners = torch.repeat_interleave(examples.cu_seqlens.diff()).view(-1, 1, 1, row_length)
    return owners == owners.mT


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at its values, and choose a path by them."""
    return has_values(tensor) and not fixed_size.sizes_for(tensor)


def has_values(tensor: Tensor) -> bool:
    return not (
        torch.compiler.is_compiling()
        or is_exporting()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._are_functorch_transforms_active()
    )


def _of_offsets(offsets: Tensor, tokens: int) -> Layout | None:
    values = offsets.tolist()
    if len(values) < 3 or values[-1] != tokens:  # a model may hand them to its vision tower too
        return None
    return Layout.flattened(offsets.clone(), max(map(int.__sub__, values[1:], values)))


def _of_positions(positions: Tensor, tokens: int) -> Layout | None:
    """Positions must count up, and only ever go back to their first value."""
    starts = positions[0] == positions[0, 0]
    regular = (starts[1:] | (positions[0].diff() == 1)).all()
    return starting_at(starts) if 1 < int(starts.sum() * regular) < tokens else None


def _remembered(
    read: Callable[[Tensor, int], Layout | None], tensor: Tensor, tokens: int
) -> Layout | None:
    global _latest
    if tensor.is_inference() or torch.is_inference_mode_enabled():  # edits leave no trace
        return read(tensor, tokens)
    source, state, layout = _latest
    if source() is not tensor or state != (tensor._version, tokens):
        layout = read(tensor, tokens)
        _latest = weakref.ref(tensor), (tensor._version, tokens), layout
    return layout
