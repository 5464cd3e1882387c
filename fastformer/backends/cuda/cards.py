"""The architectures that the kernels take, and what a launch on one may ask for."""

import ctypes

from fastformer.backends.cuda.variant import Variant
from fastformer.backends.nvidia import LIMITS, card

OLDEST_ARCHITECTURE = 60
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS = 1024
MAX_PARAMETER_BYTES = 4096
DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to ask for more


def parse_architecture(text: str) -> int:
    """60 for "sm_60"."""
    digits = text.removeprefix("sm_")
    number = int(digits) if digits.isdecimal() else 0
    if number not in LIMITS and number < 100:
        known = ", ".join(f"sm_{number}" for number in LIMITS)
        raise ValueError(f"{text!r} is not a supported architecture: {known} or a later one")
    return number


def check_launch(variant: Variant, params: ctypes.Structure, x: int, y: int, z: int) -> None:
    if type(params) is not variant.params:
        raise TypeError(f"{variant.name} takes {variant.params}, not {type(params)}")
    if not (0 <= x <= MAX_GRID[0] and 0 <= y <= MAX_GRID[1] and 0 <= z <= MAX_GRID[2]):
        raise RuntimeError(f"{variant.name}: grid {x, y, z} is outside the limits {MAX_GRID}")


def check_block(variant: Variant, architecture: int) -> None:
    """Raise if the card could not launch the variant. NVRTC enforces none of this."""
    limit = card(architecture).shared_per_block
    if variant.shared_bytes > limit:
        fault = f"{variant.shared_bytes} bytes of shared memory are above the limit of {limit}"
    elif not 0 < variant.threads <= MAX_THREADS or variant.threads % 32:
        fault = f"{variant.threads} threads are not from 1 to {MAX_THREADS // 32} whole warps"
    elif ctypes.sizeof(variant.params) > MAX_PARAMETER_BYTES:
        fault = f"its parameters are above the limit of {MAX_PARAMETER_BYTES} bytes"
    else:
        return
    raise RuntimeError(f"{variant.name} cannot run on sm_{architecture}: {fault}")
