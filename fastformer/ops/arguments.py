"""Checks and conversions that the ops share. Every error names its argument."""

import numbers
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastformer.ops import weight_copies
from fastformer.ops.errors import BadType, BadValue
from fastformer.ops.subclasses import is_causal_bias

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FP32_MAX = torch.finfo(torch.float32).max
_FP32_TINY = torch.finfo(torch.float32).tiny
SEEDS = 2**62


def check_tensors(required: dict[str, Any], optional: dict[str, Any]) -> None:
    """All are ordinary strided tensors, on the device of the first."""
    first_name, device = "", None
    for name, tensor in (required | optional).items():
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise BadType(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise BadType(f"{name} must be a dense tensor, not a sparse or nested one")
        if is_causal_bias(type(tensor)):
            raise BadType(
                f"{name} is a CausalBias, which holds no values; only "
                "scaled_dot_product_attention takes one, so ask for causality by its flag"
            )
        if not torch.compiler.is_compiling():
            check_storage(name, tensor)
        if device is None:
            first_name, device = name, tensor.device
        elif tensor.device != device:
            raise BadValue(f"{name} is on device {tensor.device}, but {first_name} is on {device}")


def check_storage(name: str, tensor: Tensor) -> None:
    """A storage can be resized under its views, as FSDP does to free it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not torch._C._has_storage(tensor):
        return
    if torch._C._is_tracing() or not tensor.numel() or tensor._is_zerotensor():
        return
    needed, held = bytes_reached(tensor), tensor.untyped_storage().nbytes()
    if held < needed:
        raise RuntimeError(
            f"{name} has no memory for its elements: it needs {needed} bytes, and has {held}"
        )


def bytes_reached(tensor: Tensor) -> int:
    """From the start of its storage to its last element."""
    span = tensor.numel()
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum([(size - 1) * stride for size, stride in steps])
    return (tensor.storage_offset() + span) * tensor.itemsize  # type: ignore[return-value]


def check_floating(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in _FLOATS:
            raise BadType(f"{name} must be fp32, bf16, fp16 or fp64, not {tensor.dtype}")


def product_dtype(first_name: str, first: Tensor, **others: Tensor | None) -> torch.dtype:
    """The dtype that the operands of a product must share, once autocast has cast them."""
    half = autocast_dtype(first.device)

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return half if half is not None and _is_cast(tensor) else tensor.dtype

    dtype = dtype_of(first)
    if dtype not in _FLOATS:
        check_floating(**{first_name: first})
    for name, tensor in others.items():
        if tensor is not None and dtype_of(tensor) != dtype:
            raise BadType(f"{name} has dtype {dtype_of(tensor)}, but {first_name} has {dtype}")
    return dtype


def check_shape(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    reason: str,
    error: type[Exception] = BadValue,
) -> None:
    if tensor is not None and tensor.shape != shape:
        raise error(f"{name} must have shape {list(shape)} ({reason}), not {list(tensor.shape)}")


def finite_number(name: str, value: Any) -> float:
    if type(value) is float and -_FP32_MAX <= value <= _FP32_MAX:
        return value
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise BadType(f"{name} must be a number, not {type(value).__name__}")
    number: Any = value
    number = float(number)
    if not -_FP32_MAX <= number <= _FP32_MAX:  # kernels take it in fp32
        raise BadValue(f"{name} must be finite in fp32, not {value}")
    return number


def probability(name: str, value: Any) -> float:
    number = finite_number(name, value)
    if not 0 <= number <= 1:
        raise BadValue(f"{name} must be between 0 and 1, not {value}")
    return number


def soft_cap(value: Any) -> float:
    """0 for None."""
    if value is None:
        return 0.0
    number = finite_number("softcap", value)
    if number < _FP32_TINY:
        raise BadValue(f"softcap must be None or positive in fp32, not {number}")
    return number


def flag(name: str, value: Any) -> bool:
    """Refuses what would pass for True by mistake: a string, or a mask."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) or (isinstance(value, Tensor) and value.dim()):
        raise BadType(f"{name} must be True or False, not a {type(value).__name__}")
    return bool(value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise BadType(f"{name} must be an integer, not {type(value).__name__}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if not -(2**63) <= number < 2**63:
        raise BadValue(f"{name} must fit in 64 bits, and is {value}")
    return number


def count(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 0:
        raise BadValue(f"{name} must not be negative, and is {value}")
    return number


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast(tensor: MaybeTensor, dtype: torch.dtype | None) -> MaybeTensor:
    """Cast as autocast casts the inputs of a matrix product."""
    if dtype is None or tensor is None or not _is_cast(tensor):
        return tensor
    is_weight = type(tensor) is torch.nn.Parameter and not torch.compiler.is_compiling()
    if is_weight and (copies := weight_copies.active.copies):
        return copies.differentiable(tensor, dtype)
    return as_dtype(tensor, dtype)


def _is_cast(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def as_dtype(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def contiguous(*tensors: Tensor | None) -> list[Any]:
    """Also for saved tensors, which a hook may give back in another layout."""
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def as_rows(tensor: MaybeTensor) -> MaybeTensor:
    """[..., width] as [rows, width]; a view where the strides allow."""
    if tensor is None or tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor[None]


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """A tensor, so that the op is pure: recomputation and graph replay then stay right."""
    if not dropout_p:
        return None
    if torch.compiler.is_compiling() and torch._functorch.config.activation_memory_budget < 1:
        # Short of memory, the compiler repeats draws in the backward pass, and restores the
        # generator only if one of them is checkpointed.
        return checkpoint(_draw_opaquely, device, use_reentrant=False)
    return torch.randint(SEEDS, (1,), device=device)


def _draw_opaquely(device: torch.device) -> Tensor:
    """Inductor would replace `randint` with its own draw, and forget the checkpoint."""
    return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=device), SEEDS)
