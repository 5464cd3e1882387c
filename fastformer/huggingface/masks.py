"""The masks of the "fastformer" attention back end.

To a model that reads or edits them they are the boolean [B, 1, Lq, Lk] masks of "sdpa". For plain
padding, causal or not, only B·Lk flags lie behind that shape, and attention takes just those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from fastformer.huggingface.support import needs_explicit_masks, refusal, rules_out

# The mildest additive value in use for "masked". Its weight underflows to zero even in float64.
_MASKED = -1e4

_METADATA = (
    Tensor.dim,
    Tensor.size,
    Tensor.stride,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_cpu")),
)


class CausalPadding(Tensor):
    """A causal mask with padded keys, built in full only if something other than attention asks."""

    keys: Tensor  # bool [B, 1, 1, Lk]
    built: Tensor | None = None

    @staticmethod
    def of(keys: Tensor, query_length: int) -> "CausalPadding":
        mask = keys.expand(-1, -1, query_length, -1).as_subclass(CausalPadding)
        mask.keys = keys
        return mask

    def build(self) -> Tensor:
        if self.built is None:
            query_length, key_length = self.shape[2:]
            self.built = self.keys.expand(self.shape).tril(key_length - query_length)
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _METADATA:
            args, kwargs = tree_map_only(cls, cls.build, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """Windows, chunks and packed sequences hide in `mask_function`; they get the stock mask."""
    config_class: type = type(options.get("config"))
    if not torch.compiler.is_compiling() and rules_out(config_class):
        raise ValueError(refusal(config_class))
    if attention_mask is not None and attention_mask.dim() == 2:
        padding: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keys = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
        if mask_function is masking_utils.bidirectional_mask_function:
            return keys.expand(-1, -1, q_length, -1)
        # A static cache has empty slots after the last query, and may count in a tensor.
        if (
            mask_function is masking_utils.causal_mask_function
            and not torch.compiler.is_compiling()
            and not torch.jit.is_tracing()
            and isinstance(q_offset, int)
            and q_offset + q_length == kv_offset + kv_length
        ):
            return keys if q_length == 1 else CausalPadding.of(keys, q_length)
    if needs_explicit_masks(config_class):
        options["allow_is_causal_skip"] = False
    options |= {"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask}
    return masking_utils.sdpa_mask(
        batch_size, q_length, kv_length, mask_function=mask_function, **options
    )


def compact(mask: Tensor) -> tuple[Tensor, bool]:
    """The smallest mask that broadcasts to this one, and whether causality has to be added."""
    if isinstance(mask, CausalPadding):
        return (mask.keys, True) if mask.built is None else (mask.built, False)
    if mask.dim() == 4 and mask.stride(2) == 0 and not mask.requires_grad:
        return mask[:, :, :1], False
    return mask, False


def real_tokens(mask: Tensor) -> Tensor | None:
    """The [B, Lk] flags of a mask that only removes padding; None for any other mask."""
    mask, causal = compact(mask)
    if causal or mask.dim() != 4 or mask.requires_grad:
        return None
    if mask.dtype == torch.bool and mask.shape[1:3] == (1, 1):
        return mask[:, 0, 0]
    if torch.compiler.is_compiling():
        return None
    # Eager's mask, or the user's own: only its values can tell.
    allowed, blocked = (mask, ~mask) if mask.dtype == torch.bool else (mask == 0, mask <= _MASKED)
    real = allowed[:, :1, :1]
    return real[:, 0, 0] if allowed.where(real, blocked).all() else None
