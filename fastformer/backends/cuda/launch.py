"""Runs a variant on a card, or on the emulator when the tensors are on the CPU."""

import ctypes
import functools
import os

import torch
from torch import Tensor

from fastformer.backends.cuda import cards, driver, emulator
from fastformer.backends.cuda.variant import Variant
from fastformer.backends.nvidia import card

EMULATE = "FASTFORMER_CUDA_EMULATE"


def emulated_architecture() -> int | None:
    setting = os.environ.get(EMULATE)
    try:
        return cards.parse_architecture(setting) if setting else None
    except ValueError as error:
        raise ValueError(f"{EMULATE}: {error}") from None


def architecture(device: torch.device) -> int:
    """60 for sm_60."""
    if device.type == "cuda":
        return _properties(device)[0]
    emulated = emulated_architecture()
    if emulated is None:
        raise RuntimeError(f"CUDA kernels take {device.type} tensors only while {EMULATE} is set")
    return emulated


def multiprocessors(device: torch.device) -> int:
    if device.type == "cuda":
        return _properties(device)[1]
    return card(architecture(device)).multiprocessors


@functools.cache
def _properties(device: torch.device) -> tuple[int, int]:
    properties = torch.cuda.get_device_properties(device)
    return 10 * properties.major + properties.minor, properties.multi_processor_count


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pointer(tensor: Tensor | None) -> int | None:
    """The value for a `c_void_p` field."""
    return None if tensor is None else tensor.data_ptr()


def launch(
    variant: Variant, device: torch.device, grid: tuple[int, ...], params: ctypes.Structure
) -> None:
    """Queue `grid` (one to three sizes) on torch's current stream. An empty grid does nothing."""
    if type(params) is not variant.params:
        raise TypeError(f"{variant.name} takes {variant.params}, not {type(params)}")
    x, y, z = (*grid, 1, 1)[:3]
    if x > cards.MAX_GRID[0] or y > cards.MAX_GRID[1] or z > cards.MAX_GRID[2] or min(grid) < 0:
        raise RuntimeError(f"{variant.name}: grid {grid} is outside the limits {cards.MAX_GRID}")
    if not (x and y and z):
        return
    if device.type == "cuda":
        driver.launch(variant, architecture(device), device.index, (x, y, z), params)
    else:
        emulator.launch(variant, architecture(device), (x, y, z), params)
