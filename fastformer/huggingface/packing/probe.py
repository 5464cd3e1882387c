"""A tiny batch with the same kinds of argument as a real one, and padding on both sides."""

from typing import Any

import torch
from torch import Tensor

from fastformer.huggingface.empty_rows import additive
from fastformer.huggingface.masks import padding_of
from fastformer.huggingface.packing.arguments import Unpackable
from fastformer.huggingface.packing.kept import IGNORED

ROWS = 4
SPARE_ROW = 1  # the proof may do what it likes to this one
# Primes, so that a length is known by its size: the inputs', and a decoder's or a memory's.
LENGTHS = {"": 11, "decoder_": 13, "encoder_": 13}
_REAL_TOKENS = (6, 2, 5, 13)  # the first row is padded on the left
_SOURCES = ("input_ids", "inputs_embeds", "hidden_states", "labels")

Kinds = dict[str, tuple[Any, ...]]


def kinds_of(inputs: dict[str, Any], has_decoder: bool) -> Kinds:
    """For each argument, what the probe copies from it. Calls that agree in this share a proof."""
    shapes: dict[str, Any] = {}
    for name in _SOURCES:
        for side in LENGTHS:
            value = inputs.get(side + name)
            if isinstance(value, Tensor) and (
                name != "labels" or (has_decoder and value.ndim == 2)
            ):
                shape = value.shape if name in ("input_ids", "labels") else value.shape[:-1]
                shapes.setdefault("decoder_" if name == "labels" else side, shape)
    kinds: Kinds = {}
    for name, value in inputs.items():
        side = name[:8] if name[:8] in shapes else ""
        if name == "labels" and has_decoder and "decoder_" in shapes:
            side = "decoder_"
        shape = shapes[side]
        if value is None or isinstance(value, (bool, str)):
            kinds[name] = ("constant", value)
        elif isinstance(value, (int, float)) or name.startswith("output_"):
            kinds[name] = ("constant", bool(value))
        elif not isinstance(value, Tensor):
            raise Unpackable(f"`{name}` may hold something for each example")
        elif value.ndim == 0:
            kinds[name] = ("constant",)
        elif name.endswith("attention_mask") and value.ndim == 4:
            if (found := padding_of(value)) is None or found[0].shape[1:] != shape[1:]:
                raise Unpackable(f"`{name}` does more than remove padding")
            kinds[name] = ("dense mask", side, found[1], value.dtype, value.shape[2] == 1)
        elif name.endswith("position_ids") and value.shape[-1] == shape[-1]:
            kinds[name] = ("positions", side, value.ndim)
        elif name.endswith("labels") and value.is_floating_point():
            kinds[name] = ("left out",)
        elif name.endswith("attention_mask") and value.shape != shape:
            raise Unpackable(f"`{name}` is not one flag for each token: there may be extra keys")
        elif value.shape[: len(shape)] == shape:
            kinds[name] = ("tokens", side, len(shape))
        elif value.shape[0] == shape[0] and name != "logits_to_keep":
            kinds[name] = ("examples", len(shape))
        else:
            raise Unpackable(f"`{name}` has an entry for neither each token nor each example")
    return kinds


def make_probe(inputs: dict[str, Any], kinds: Kinds, config: Any) -> dict[str, Any]:
    """Its values are drawn from the real batch's, so that every index among them is valid."""
    probe = {}
    for name, value in inputs.items():
        kind, *details = kinds[name]
        if kind == "constant":
            probe[name] = value
        elif kind == "examples":
            rows = torch.arange(_batch_shape(details[0])[0], device=value.device) % value.shape[0]
            probe[name] = value[rows] if value.is_floating_point() else value[rows] * 0
        elif kind != "left out":
            side = details[0]
            real = _real(side, inputs.get(side + "attention_mask") is not None, value.device)
            if kind == "dense mask":
                probe[name] = _dense_mask(real, *details[1:])
            elif kind == "positions":
                probe[name] = _positions(real, value, kinds)
            else:
                tokens = _tokens(name, value.detach().flatten(0, details[1] - 1), real, config)
                probe[name] = tokens.unflatten(0, _batch_shape(details[1]))
    return probe


def _batch_shape(axes: int) -> tuple[int, ...]:
    """Multiple choice has two axes before the length."""
    return (ROWS,) if axes == 2 else (2, ROWS // 2)


def _real(side: str, masked: bool, device: torch.device) -> Tensor:
    real = torch.arange(LENGTHS[side]) < torch.tensor(_REAL_TOKENS)[:, None]
    if masked:
        real[0] = real[0].flip(0)
    return real.to(device)


def _tokens(name: str, values: Tensor, real: Tensor, config: Any) -> Tensor:
    if name.endswith("attention_mask"):
        return real.to(values.dtype)
    if name.endswith("labels"):
        return _drawn(values.clamp(min=0), real).masked_fill(_over(~real, values), IGNORED)
    if not name.endswith("input_ids"):
        return _drawn(values, real)
    # Heads find a row's end by these two.
    pad, end = (getattr(config, f"{token}_token_id", None) for token in ("pad", "eos"))
    ordinary = values[~torch.isin(values, values.new_tensor([*_listed(pad), *_listed(end)]))]
    ids = _drawn(ordinary if len(ordinary) else values, real)
    if isinstance(end, int) and end != pad and (values == end).any():
        ids[range(ROWS), (real * torch.arange(real.shape[1], device=real.device)).argmax(1)] = end
    return ids.where(real, pad) if isinstance(pad, int) and (values == pad).any() else ids


def _drawn(values: Tensor, real: Tensor) -> Tensor:
    picks = torch.arange(real.numel(), device=values.device) % len(values)
    return values[picks].unflatten(0, real.shape)


def _over(flags: Tensor, values: Tensor) -> Tensor:
    return flags.view(*flags.shape, *[1] * (values.ndim - 1))


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _positions(real: Tensor, value: Tensor, kinds: Kinds) -> Tensor:
    positions = torch.arange(real.shape[1], device=value.device)
    if value.ndim == 1:
        return positions
    positions = positions + torch.arange(ROWS, device=value.device)[:, None] % 2
    if ("tokens", "", 3) in kinds.values():
        return positions.unflatten(0, _batch_shape(3))
    return positions.expand(*value.shape[:-2], -1, -1).contiguous()


def _dense_mask(real: Tensor, causal: bool, dtype: torch.dtype, one_row: bool) -> Tensor:
    allowed = real[:, None, None].repeat(1, 1, 1 if one_row else real.shape[1], 1)
    allowed = allowed.tril() if causal else allowed
    if not dtype.is_floating_point:
        return allowed.to(dtype)
    return additive(allowed, dtype)
