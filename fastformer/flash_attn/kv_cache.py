"""flash-attn 2's decoding step, for a cache that is not paged."""

import torch
from torch import Tensor

from fastformer.flash_attn.calls import (
    PADDED,
    Window,
    attend,
    check_axes,
    checked_slopes,
    refuse,
    translated,
)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor:
    """Writes any `k` and `v` into the caches at `cache_seqlens`, and attends to the filled part.

    Row i uses the caches' row `cache_batch_idx[i]`, from position `cache_leftpad[i]` on. There is
    no backward pass. `num_splits`, a hint for flash-attn's kernel, has no effect.
    """
    refuse(
        rotary_cos=rotary_cos is not None,
        rotary_sin=rotary_sin is not None,
        block_table=block_table is not None,
        return_softmax_lse=return_softmax_lse,
    )
    check_axes(PADDED, q=q, k_cache=k_cache, v_cache=v_cache)
    batch, added = len(q), _added_tokens(k, v, len(q), k_cache, v_cache, cache_seqlens)
    capacity = k_cache.shape[1]
    rows = _for_each_row("cache_batch_idx", cache_batch_idx, list(range(batch)))
    starts = _for_each_row("cache_leftpad", cache_leftpad, [0] * batch)
    ends = _for_each_row("cache_seqlens", cache_seqlens, [capacity] * batch)
    for row, start, end in zip(rows, starts, ends, strict=True):
        if not 0 <= row < len(k_cache):
            raise IndexError(f"k_cache has {len(k_cache)} rows, and no row {row}")
        if not 0 <= start <= end <= capacity - added:
            raise ValueError(
                f"cache_leftpad {start}, cache_seqlens {end} and {added} new tokens do not fit "
                f"in order into a cache of length {capacity}"
            )
    options = translated(0.0, softmax_scale, causal, window_size, softcap)
    slopes = checked_slopes(alibi_slopes, batch, q.shape[2])

    def serve(first: int, count: int) -> Tensor:
        """Rows that lie alike in the cache."""
        part, start, end = slice(first, first + count), starts[first], ends[first]
        keys, values = (cache.narrow(0, rows[first], count) for cache in (k_cache, v_cache))
        if k is not None and v is not None:
            keys[:, end : end + added], values[:, end : end + added] = k[part], v[part]
        keys, values = keys[:, start : end + added], values[:, start : end + added]
        its_slopes = slopes if slopes is None or slopes.dim() == 1 else slopes[part]
        return attend(q[part], keys, values, its_slopes, options)

    if len({(rows[i] - i, starts[i], ends[i]) for i in range(batch)}) == 1:
        return serve(0, batch)
    return torch.cat([serve(index, 1) for index in range(batch)])


def _added_tokens(
    k: Tensor | None,
    v: Tensor | None,
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: object,
) -> int:
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(f"k_cache is {list(k_cache.shape)}, but v_cache {list(v_cache.shape)}")
    if k is None and v is None:
        return 0
    if k is None or v is None or cache_seqlens is None:
        raise ValueError("to add to the cache, pass all of k, v and cache_seqlens")
    check_axes(PADDED, k=k, v=v)
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new.shape != (shape := (batch, k.shape[1], *cache.shape[2:])):
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(new.shape)}")
    return k.shape[1]


def _for_each_row(name: str, given: int | Tensor | None, default: list[int]) -> list[int]:
    if not isinstance(given, Tensor):
        return default if given is None else [given] * len(default)
    if given.shape != (len(default),):
        raise ValueError(f"{name} must have shape {[len(default)]}, not {list(given.shape)}")
    return given.tolist()
