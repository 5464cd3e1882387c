"""Between padded [batch, length, ...] tensors and the [tokens, ...] of the varlen functions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`values` in the rows `indices`, and zeros in the others."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask marks, their flat indices, `cu_seqlens` and the longest length.

    The last result counts each row's tokens in `attention_mask` alone.
    """
    _check_shapes(hidden_states, attention_mask=attention_mask, unused_mask=unused_mask)
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences each. The mask lists their lengths, and then zeros."""
    lengths = attention_mask_in_length
    _check_shapes(hidden_states, attention_mask_in_length=lengths)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def _unpad(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    lengths = F.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, int(lengths.max())


def _check_shapes(hidden_states: Tensor, **masks: Tensor | None) -> None:
    for name, mask in masks.items():
        if mask is not None and (mask.dim() != 2 or mask.shape != hidden_states.shape[:2]):
            raise ValueError(
                f"{name} must be [batch, length], as hidden_states {list(hidden_states.shape)} "
                f"begins, not {list(mask.shape)}"
            )
