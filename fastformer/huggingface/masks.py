"""The masks of the "fastformer" attention back end.

To a model that reads or edits them they are the boolean [B, 1, Lq, Lk] masks of "sdpa". For
padding, causality, sliding windows and flattened batches only a `Layout` lies behind that shape,
and attention takes just that. Layers that run on packed tokens get the `Layout` itself.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from fastformer.blocks.layout import Layout
from fastformer.huggingface.empty_rows import FromEager, additive, leaves_a_query_no_key
from fastformer.huggingface.flattening import can_read, flattened_by, same_example, starting_at
from fastformer.huggingface.support import needs_explicit_masks, refusal, rules_out
from fastformer.ops import fixed_size
from fastformer.ops.attention import Window
from fastformer.ops.exporting import is_exporting

# The mildest additive value in use for "masked". Its weight underflows to zero even in float64.
_MASKED = -1e4

_METADATA = (
    Tensor.dim,
    Tensor.size,
    Tensor.stride,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_cpu")),
)


class _Demands(threading.local):
    """What the model call in progress on this thread needs from `create_mask`."""

    explicit = False  # a mask even where None would do, since a layout has to take its place
    flattened: Layout | None = None
    met_eager = False  # in answer: it has made one of eager's masks


demands = _Demands()


class LazyMask(Tensor):
    """A mask that is built in full only if something other than attention asks."""

    description: Layout
    recipe: Callable[[], Tensor]
    built: Tensor | None = None

    @staticmethod
    def of(
        description: Layout, shape: tuple[int, ...], device: Any, recipe: Callable[[], Tensor]
    ) -> "LazyMask":
        mask = torch.empty((), dtype=torch.bool, device=device).expand(shape).as_subclass(LazyMask)
        mask.description, mask.recipe = description, recipe
        return mask

    def build(self) -> Tensor:
        if self.built is None:
            self.built = self.recipe().contiguous()
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _METADATA:
            args, kwargs = tree_map_only(cls, cls.build, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def layout_of(
    mask: Any, hidden_states: Tensor, causal: bool, arguments: Mapping[str, Any] | None = None
) -> Layout | None:
    """What a layer's `attention_mask` says about its [B, L, ...] tokens in self-attention.

    None means that only the stock layer can serve it. `causal` counts only if there is no mask.
    `arguments` are the layer's keywords, which may tell that the batch is flattened.
    """
    if isinstance(mask, Layout):
        return mask
    batch, length = hidden_states.shape[:2]
    if mask is None:
        layout = Layout(batch, length, causal=causal)
    elif not isinstance(mask, Tensor) or mask.ndim != 4:
        return None
    else:
        layout = describe(mask)
        if layout.cu_seqlens is not None:
            return layout if batch == 1 else None
        layout = layout._replace(batch=batch, length=length)
    return flattened(layout, arguments) if arguments and batch == 1 else layout


def describe(mask: Tensor) -> Layout:
    """The keys' layout under a mask of four axes, with the smallest tensor that says the same."""
    if isinstance(mask, LazyMask):
        if mask.built is None:
            return mask.description
        mask = mask.built
    elif mask.stride(2) == 0 and not mask.requires_grad:
        mask = mask[:, :, :1]
    if mask.dtype == torch.bool:
        return Layout(mask.shape[0], mask.shape[3], mask=mask)
    return Layout(mask.shape[0], mask.shape[3], bias=mask)


def flattened(row: Layout, arguments: Mapping[str, Any]) -> Layout:
    """The layout of one row, split into examples if its attention's keywords say so."""
    keys = row.mask
    if row.bias is not None or (keys is not None and keys.shape[1:3] != (1, 1)):
        return row
    # As in transformers, positions count only in a causal model that was given no mask.
    examples = flattened_by(arguments, row.length, by_position=row.causal and keys is None)
    if examples is None or (keys is not None and not (can_read(keys) and keys.all())):
        return row
    return examples._replace(causal=row.causal, window=row.window)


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
    """A `mask_function` that no layout describes, such as chunked attention, is built as stock."""
    config_class: type = type(options.get("config"))
    live = not torch.compiler.is_compiling() and not is_exporting()
    if not torch.compiler.is_compiling() and rules_out(config_class):
        raise ValueError(refusal(config_class))
    keys = None
    if attention_mask is not None and attention_mask.dim() == 2:
        padding: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keys = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    device = options.get("device")
    examples, explicit = (demands.flattened, demands.explicit) if live else (None, False)
    if (batch_size, q_length) != (1, kv_length):
        examples = None
    if mask_function is masking_utils.bidirectional_mask_function and examples is None:
        if keys is None and explicit:
            keys = torch.ones(batch_size, 1, 1, kv_length, dtype=torch.bool, device=device)
        if keys is not None:
            return keys.expand(-1, -1, q_length, -1)

    if needs_explicit_masks(config_class):
        options["allow_is_causal_skip"] = False
    options |= {"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask}
    stock: Callable[..., Any] = partial(
        masking_utils.sdpa_mask, batch_size, q_length, kv_length, mask_function=mask_function
    )
    in_full = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    # A static cache has empty slots after the last query, and may count in a tensor.
    aligned = live and isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
    from_eager = live and id(options.get("config")) in FromEager.known
    from_eager = from_eager and keys is not None and can_read(keys)
    rule = _Rule.of(mask_function) if aligned else None
    if rule is not None and (keys is not None or attention_mask is None):
        window, recipe = rule.window(kv_length), partial(stock, **in_full)
        layout = Layout(batch_size, kv_length, mask=keys, causal=rule.causal, window=window)
        if rule.examples is not None:
            examples = starting_at(rule.examples.diff(prepend=rule.examples[:, :1] - 1) != 0)
        if examples is not None:
            layout = examples._replace(causal=rule.causal, window=window)
            recipe = partial(_within_examples, recipe, examples)
        if q_length == 1:
            if keys is not None and window is None:
                return keys
        elif from_eager and leaves_a_query_no_key(layout, q_length):
            mask = _as_eager(recipe(), options["dtype"])
            mask.description = layout  # type: ignore[attr-defined]
            return mask
        elif explicit or keys is not None or window is not None or examples is not None:
            return LazyMask.of(layout, (batch_size, 1, q_length, kv_length), device, recipe)
    elif from_eager and q_length > 1:
        mask = stock(**in_full)
        return mask if mask.any(-1).all() else _as_eager(mask, options["dtype"])
    return stock(**in_full if explicit else options)


def padding_of(mask: Tensor) -> tuple[Tensor, bool] | None:
    """The [B, L] flags of the real tokens, and whether the mask is causal, read from its values.

    It is a self-attention mask of four axes: eager's or the user's own. None if it does more.
    """
    if mask.requires_grad or mask.shape[2] not in (1, mask.shape[3]):
        return None
    if torch.compiler.is_compiling() and (mask.dtype != torch.bool or mask.stride(2)):
        return None
    if mask.stride(2) == 0:
        mask = mask[:, :, :1]
    if mask.is_floating_point():
        allowed, blocked = mask == 0, mask <= _MASKED
    else:
        allowed, blocked = mask != 0, mask == 0
    if mask.shape[2] == 1:
        real = allowed[:, :1]
        plain = mask.dtype == torch.bool and mask.shape[1] == 1
        plain = plain or fixed_size.holds("a mask of keys", allowed.where(real, blocked).all())
        return (real[:, 0, 0], False) if plain else None
    real = allowed[:, :1].diagonal(0, 2, 3)[:, :, None]
    for causal in (False, True):
        expected = real.expand(-1, -1, mask.shape[2], -1).tril() if causal else real
        fits = (allowed.where(expected, blocked) | ~real.mT).all()
        if fixed_size.holds("a causal mask" if causal else "a mask of padding", fits):
            return real[:, 0, 0], causal
    return None


def _as_eager(mask: Tensor, dtype: torch.dtype) -> Tensor:
    demands.met_eager = demands.explicit
    return additive(mask, dtype)


def _within_examples(recipe: Callable[[], Tensor], examples: Layout) -> Tensor:
    mask = recipe()
    return mask & same_example(examples, mask.shape[3])


class _Rule(NamedTuple):
    """What a mask function allows, if it is put together from transformers' usual pieces."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    examples: Tensor | None = None  # [B, L]: the example that each token belongs to

    @staticmethod
    def of(function: Any) -> "_Rule | None":
        rule, pending = _Rule(), [function]
        while pending:
            function = pending.pop()
            if function is masking_utils.bidirectional_mask_function:
                continue
            if function is masking_utils.causal_mask_function:
                rule = rule._replace(causal=True)
                continue
            maker = _MAKERS.get(getattr(function, "__code__", None))
            if maker is None:
                return None
            held = [cell.cell_contents for cell in function.__closure__]
            if maker == "and_masks":
                pending += held[0]
            elif maker == "remap_positions_for_packed_sequence":
                pending += filter(callable, held)  # within an example, distances stay the same
            elif maker == "packed_sequence_mask_function" and can_read(held[0]):
                rule = rule._replace(examples=held[0])
            elif rule.left is not None or type(held[0]) is not int or held[0] < 1:
                return None
            elif maker == "sliding_window_overlay":
                rule = rule._replace(left=held[0] - 1)
            else:
                rule = rule._replace(left=held[0], right=held[0])
        return rule

    def window(self, keys: int) -> Window | None:
        return None if self.left is None or self.left >= keys - 1 else (self.left, self.right)


# Each returns a closure, which is known by its code. The number is that of its arguments.
_MAKERS = {
    getattr(masking_utils, name)(*[bool] * count).__code__: name
    for name, count in {
        "and_masks": 1,
        "packed_sequence_mask_function": 1,
        "remap_positions_for_packed_sequence": 2,
        "sliding_window_bidirectional_overlay": 1,
        "sliding_window_overlay": 1,
    }.items()
    if hasattr(masking_utils, name)
}
