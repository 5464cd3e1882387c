"""flash-attn's arguments, checked and turned into a call of `ff.attention`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import fastformer as ff

Window = Sequence[int]
PADDED, PACKED = ("batch", "length", "heads", "size"), ("tokens", "heads", "size")


def translated(
    dropout_p: float, scale: float | None, causal: bool, window_size: Window, softcap: float
) -> dict[str, Any]:
    """As keyword arguments of fastformer's attention."""
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), not {window_size!r}")
    window = tuple(None if side < 0 else side for side in window_size)
    return {
        "dropout_p": dropout_p,
        "scale": scale,
        "causal": bool(causal),
        "window": None if window == (None, None) else window,
        "softcap": None if softcap <= 0 else softcap,
    }


def checked_slopes(slopes: Tensor | None, batch: int, heads: int) -> Tensor | None:
    """[H] if they are plainly the same for every sequence, and otherwise [B, H]."""
    if slopes is None:
        return None
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ValueError(
            f"alibi_slopes must have shape {[heads]} or {[batch, heads]}, not {list(slopes.shape)}"
        )
    if slopes.dim() == 2 and (batch <= 1 or slopes.stride(0) == 0):
        return slopes[0].detach() if batch else None
    return slopes.detach()  # flash-attn gives them no gradient


def attend(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, options: dict[str, Any]
) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if slopes is None or slopes.dim() == 1:
        out = ff.attention(q, k, v, alibi_slopes=slopes, **options)
    else:  # the kernels have a slope for each head, so the batch becomes more heads
        if not len(q) == len(k) == len(v):
            raise ValueError(f"q, k and v have batch sizes {len(q)}, {len(k)} and {len(v)}")
        q, k, v = (tensor.flatten(0, 1)[None] for tensor in (q, k, v))
        out = ff.attention(q, k, v, alibi_slopes=slopes.flatten(), **options)
        out = out.squeeze(0).unflatten(0, slopes.shape)
    return out.transpose(1, 2).contiguous()


def check_axes(axes: tuple[str, ...], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != len(axes):
            raise ValueError(f"{name} must be [{', '.join(axes)}], not {list(tensor.shape)}")


def refuse(**asked: bool) -> None:
    for name, is_asked in asked.items():
        if is_asked:
            raise NotImplementedError(f"fastformer.flash_attn does not support {name}")
