"""Runs a variant on a card, or on the emulator when the tensors are on the CPU."""

import functools
import os
from collections.abc import Callable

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


class Kernel:
    """A variant bound to a card, or to the emulator when the device is the CPU."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.variant = variant
        # The blocks of one wave.
        self.resident_blocks = variant.min_blocks * multiprocessors(device)
        # Takes the parameters and a grid's one to three sizes, and queues it on the current stream.
        self.launch: Callable[..., None]
        if device.type == "cuda":
            self.launch = driver.launcher(variant, architecture(device), device.index)
        else:
            self.launch = emulator.launcher(variant, architecture(device))
