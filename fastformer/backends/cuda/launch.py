"""Runs a variant on a card, or on the emulator when the tensors are on the CPU."""

import ctypes
import functools
import os
from array import array
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import recording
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
        if device.type == "cuda":
            self._launch = driver.launcher(variant, architecture(device), device.index)
        else:
            self._launch = emulator.launcher(variant, architecture(device))

    def launch(self, params: ctypes.Structure, *grid: int) -> None:
        """Queues one to three sizes of blocks on torch's current stream."""
        variant, launch, (x, y, z) = self.variant, self._launch, (*grid, 1, 1)[:3]
        cards.check_launch(variant, params, x, y, z)
        if not x * y * z:
            return None
        if (record := recording.current.record) is None:
            return launch(ctypes.addressof(params), x, y, z)
        template = array("Q", bytes(params))
        used = {word: template[word] for word in _pointer_words(variant.params) if template[word]}
        places = [(word, *recording.split_address(address)) for word, address in used.items()]

        def replay(addresses: list[int]) -> None:
            words = template[:]
            for word, allocation, offset in places:
                words[word] = addresses[allocation] + offset
            launch(words.buffer_info()[0], x, y, z)

        record.launch(replay, used.values())


@functools.cache
def _pointer_words(kind: Any, start: int = 0) -> tuple[int, ...]:
    """Which of a struct's 8-byte words are pointers."""
    if issubclass(kind, ctypes.Structure):
        members = [(each, getattr(kind, name).offset) for name, each, *_ in kind._fields_]
    elif issubclass(kind, ctypes.Array):
        members = [(kind._type_, i * ctypes.sizeof(kind._type_)) for i in range(kind._length_)]
    else:
        return (start // 8,) if kind is ctypes.c_void_p else ()
    return tuple(word for each, at in members for word in _pointer_words(each, start + at))
