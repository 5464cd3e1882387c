"""Checks a call's arguments once for all the calls that look the same."""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards  # which does not import the compiler
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from fastformer.backends import choice, plans, switches, tracing
from fastformer.backends.interface import Bound
from fastformer.ops.arguments import autocast_dtype, bytes_reached

Run = TypeVar("Run", bound=Callable[..., Any])

PLAIN_TENSORS = frozenset((Tensor, Parameter))
_CONSTANTS = frozenset((type(None), bool, int, float, str, Bound))
_facts = attrgetter("shape", "dtype", "device", "requires_grad")
_is_grad_enabled, _has_flash = torch.is_grad_enabled, torch._C._get_flash_sdp_enabled
_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_storage, _offset = Tensor.untyped_storage, Tensor.storage_offset
_bytes = torch._C.StorageBase.nbytes  # type: ignore[attr-defined]


class _Repeat(NamedTuple):
    """Tells in few steps that a call is just like one that was checked.

    A small call on a CPU, which `auto` hands to torch, would else lose by the look-up alone.
    """

    run: Any
    types: tuple[type, ...]  # of the tensors and the options
    options: tuple[Any, ...]
    pick: Callable[[tuple[Any, ...]], Any]  # the tensors that are not None
    # Compares shapes, strides, dtypes and dispatch keys. The thread's own keys count, and they
    # show autocast, modes, transforms and the tracer.
    are_alike: Callable[..., bool]
    state: tuple[Any, ...]


_checked: plans.Cache[tuple[Any, _Repeat | None]] = plans.Cache()
_latest: plans.Cache[_Repeat] = plans.Cache()  # for each check


def checked(check: Callable[..., Run], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Run:
    """What `check(eager, *tensors, *options)` gives: a function of the tensors, that holds none.

    It is kept for later calls if `eager`: the tensors are plain, and only autograd is watching.
    """
    if not is_dynamo_compiling() and (latest := _latest.get(check)):
        run, types, same_options, pick, are_alike, state = latest
        if (
            (*map(type, tensors + options),) == types
            and options == same_options
            and are_alike(*(given := pick(tensors)))
            and _state(given) == state
        ):
            return run

    signature = None if watcher() else _signature(check, tensors, options)
    if signature is None:
        return check(False, *tensors, *options)
    if (found := _checked.get(signature)) is None:
        run = check(True, *tensors, *options)
        found = _checked.keep(signature, (run, _repeat(run, tensors, options)))
    if found[1]:
        _latest[check] = found[1]
    return found[0]


def _repeat(run: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> _Repeat | None:
    """None where more settings count than `_state` holds."""
    is_usual = tensors[0].is_cpu and choice.hands_over() and _has_flash()
    if not is_usual or torch._C._is_any_autocast_enabled():
        return None
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
    guards = TensorGuards(*pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    types = tuple(map(type, tensors + options))
    return _Repeat(run, types, options, pick, guards.check, _state(pick(tensors)))


def _state(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return (
        _is_grad_enabled(),
        _has_flash(),
        _hooks(True) is None,
        forward_ad._current_level,
        not tracing.open_traces,
        choice.setting.name,
        choice.setting.hands_over,
        *map(_bytes, map(_storage, tensors)),
        *map(_offset, tensors),
    )


def _signature(check: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Hashable:
    """All that a check may look at, or None if that cannot be put in a key."""
    types = tuple(map(type, options))  # since 1, 1.0 and True are equal
    if not _CONSTANTS.issuperset(types) or tensors[0] is None:
        return None
    facts: list[Any] = [check, options, types, torch.is_grad_enabled()]
    facts += not tracing.open_traces, switches.has_saved_tensor_hooks()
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


def are_plain(tensors: Iterable[Any], dense: bool = False) -> bool:
    """Whether kernels can read these as they stand, if `dense` as contiguous memory.

    Anything but a tensor passes. The dispatcher gives memory to wrappers, and to lazy zeros and
    negations. A hook may return any of them, and FSDP frees a weight's memory between the passes.
    """
    try:
        for t in tensors:
            kind = type(t)
            if kind in PLAIN_TENSORS:
                if t.is_neg() or t._is_zerotensor() or (dense and not t.is_contiguous()):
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
