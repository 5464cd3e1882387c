"""What torch itself does on an NVIDIA card.

An attention call that its fused kernels refuse builds the whole matrix of scores, so `auto` must
leave it none of those.
"""

import functools

import torch

from fastformer.backends.interface import Kind

_PLAIN_FEATURES = frozenset(("causal", "dropout", "grouped"))
_LARGEST_FLASH_HEAD = 192  # above it, the backward kernel refuses some cards


def allows_tf32() -> bool:
    """`fp32_precision` came with torch 2.9, where `allow_tf32` may raise once it has been set."""
    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    return settings.allow_tf32 if precision is None else precision == "tf32"


def switches() -> tuple[bool, ...]:
    """Those that decide which of torch's kernels run, and how fast."""
    return (
        allows_tf32(),
        torch._C._get_cublas_allow_fp16_accumulation(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
    )


@functools.cache
def architecture(device: torch.device) -> int:
    """60 for sm_60."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_plain(kind: Kind) -> bool:
    return _PLAIN_FEATURES.issuperset(kind.features)


def has_flash_kernel(kind: Kind, architecture: int) -> bool:
    return fits_flash_kernel(kind, architecture) and is_plain(kind)


def fits_flash_kernel(kind: Kind, architecture: int) -> bool:
    """By its dtype and head size."""
    is_half = kind.dtype != torch.float32
    return architecture >= 80 and is_half and kind.head_size <= _LARGEST_FLASH_HEAD


def fits_efficient_kernel(kind: Kind, architecture: int) -> bool:
    """By its dtype and head size, whether or not on tensor cores."""
    return kind.head_size % 8 == 0 and (kind.dtype != torch.bfloat16 or architecture >= 80)


def has_tensor_core_kernel(kind: Kind, architecture: int) -> bool:
    """The flash kernel, or the memory-efficient one, which needs rows of whole 16-byte vectors."""
    if has_flash_kernel(kind, architecture):
        return True
    if "grouped" in kind.features or kind.head_size * kind.dtype.itemsize % 16:
        return False
    return architecture >= (70 if kind.dtype == torch.float16 else 80)
