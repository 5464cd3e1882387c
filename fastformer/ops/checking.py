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
_has_flash = torch._C._get_flash_sdp_enabled
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class _Repeat(NamedTuple):
    """Tells in few steps that a call is just like one that was checked.

    A small call on a CPU, which `auto` hands to torch, would else lose by the look-up alone.
    """

    run: Any
    types: list[type]  # of the tensors and the options
    options: tuple[Any, ...]
    pick: Callable[[tuple[Any, ...]], Any]  # the tensors that are not None
    # Compares shapes, strides, dtypes and dispatch keys. The thread's own keys count, and they
    # show autocast, modes, transforms and the tracer.
    are_alike: Callable[..., bool]
    memory: list[tuple[int, int, int]]  # each tensor's place, its storage's bytes and its offset
    is_grad_enabled: bool


_checked: plans.Cache[tuple[Any, _Repeat | None]] = plans.Cache()
_latest: plans.Cache[_Repeat] = plans.Cache()  # for each check


def checked(check: Callable[..., Run], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Run:
    """What `check(eager, *tensors, *options)` gives: a function of the tensors, that holds none.

    It is kept for later calls if `eager`: the tensors are plain, and only autograd is watching.
    """
    if not is_dynamo_compiling() and (latest := _latest.get(check)) and _is_usual_state():
        run, types, same_options, pick, are_alike, memory, is_grad_enabled = latest
        if (
            [*map(type, tensors + options)] == types
            and options == same_options
            and torch.is_grad_enabled() is is_grad_enabled
            and are_alike(*pick(tensors))
        ):
            for place, size, offset in memory:
                t = tensors[place]
                if t.untyped_storage().nbytes() != size or t.storage_offset() != offset:
                    break
            else:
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
    if not (tensors[0].is_cpu and _is_usual_state()) or torch._C._is_any_autocast_enabled():
        return None
    given = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}
    pick = itemgetter(*given) if len(given) > 1 else itemgetter(slice(1))
    guards = TensorGuards(*given.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    memory = [(i, t.untyped_storage().nbytes(), t.storage_offset()) for i, t in given.items()]
    types = [*map(type, tensors + options)]
    return _Repeat(run, types, options, pick, guards.check, memory, torch.is_grad_enabled())


def _is_usual_state() -> bool:
    """What a `_Repeat` takes for granted, and no dispatch key shows."""
    return (
        choice.setting.name == "auto"
        and choice.setting.hands_over
        and not tracing.open_traces
        and forward_ad._current_level < 0
        and _has_flash()
        and _saved_tensor_hooks(True) is None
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


def has_plain_type(tensor: Any) -> bool:
    """For code that is compiled: torch 2.8 cannot trace a search in a set."""
    return type(tensor) in (Tensor, Parameter)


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
