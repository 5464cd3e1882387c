"""Checks a call's arguments once for all the calls that look the same."""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from fastformer.backends import choice, plans
from fastformer.backends.interface import Bound
from fastformer.ops.arguments import autocast_dtype, bytes_reached

Run = TypeVar("Run", bound=Callable[..., Any])

PLAIN_TENSORS = frozenset((Tensor, Parameter))
_CONSTANTS = frozenset((type(None), bool, int, float, str, Bound))
_facts = attrgetter("shape", "dtype", "device", "requires_grad")
_checked: plans.Cache[Any] = plans.Cache()


def checked(check: Callable[..., Run], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Run:
    """What `check(eager, *tensors, *options)` gives: a function of the tensors, that holds none.

    It is kept for later calls if `eager`: the tensors are plain, and only autograd is watching.
    """
    signature = None if watcher() else _signature(check, tensors, options)
    if signature is None:
        return check(False, *tensors, *options)
    return _checked.get(signature) or _checked.keep(signature, check(True, *tensors, *options))


def _signature(check: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Hashable:
    """All that a check may look at, or None if that cannot be put in a key."""
    types = tuple(map(type, options))  # since 1, 1.0 and True are equal
    if not _CONSTANTS.issuperset(types) or tensors[0] is None:
        return None
    facts: list[Any] = [check, options, types, torch.is_grad_enabled()]
    try:
        for t in tensors:
            if t is None:
                facts.append(None)
            elif type(t) not in PLAIN_TENSORS or t.is_neg() or t._is_zerotensor():
                return None
            else:
                memory = t.untyped_storage().nbytes(), t.storage_offset(), t.stride()
                facts.append((t.shape, t.dtype, t.device, t.requires_grad, memory))
    except RuntimeError:  # sparse, nested, or a wrapper with no storage
        return None
    device = tensors[0].device
    half = autocast_dtype(device) if torch._C._is_any_autocast_enabled() else None
    return (*facts, half, choice.settings(device))


def describe(tensors: Iterable[Any]) -> tuple[Any, ...] | None:
    """Each tensor's shape, dtype, device and need of a gradient; None unless all are plain."""
    facts: list[Any] = []
    try:
        for t in tensors:
            if t is None:
                facts.append(None)
            elif type(t) is Parameter or (
                type(t) is Tensor and not (t.is_neg() or t._is_zerotensor())
            ):
                if not t.untyped_storage().nbytes():
                    return None
                facts.append(_facts(t))
            else:
                return None
    except RuntimeError:
        return None
    return tuple(facts)


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether kernels can read these as they stand. Anything but a tensor passes.

    The dispatcher gives memory to wrappers, and to lazy zeros and negations.
    """
    try:
        for t in tensors:
            kind = type(t)
            if kind in PLAIN_TENSORS:
                if t.is_neg() or t._is_zerotensor():
                    return False
                if t.untyped_storage().nbytes() < bytes_reached(t) and t.numel():
                    return False
            elif kind not in _CONSTANTS and isinstance(t, Tensor):
                return False
    except RuntimeError:
        return False
    return True


def watcher() -> Literal["dispatcher", "transform", "tangents", None]:
    """What has to see the calls made now, apart from reverse-mode autograd."""
    if torch.compiler.is_compiling():
        return "dispatcher"
    if torch._C._are_functorch_transforms_active():
        return "transform"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "dispatcher"
    return "tangents" if forward_ad._current_level >= 0 else None
