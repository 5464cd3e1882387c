"""What one run asks of the host: Python calls, and kernel launches."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fastformer.bench.stand_ins import CPU_KERNEL, IDLE_KERNEL

# torch's ops, with the kernels that each starts on a card where `_launches` would guess wrong.
_KERNELS = {
    **dict.fromkeys(("empty", "empty_strided", "resize_", "set_", "is_set_to", "_lazy_clone"), 0),
    **dict.fromkeys(("as_strided", "view", "_reshape_alias", "unfold"), 0),
    "zero_": 1,
    "copy_": 1,
    "native_layer_norm_backward": 2,
    "embedding_dense_backward": 2,
    "nonzero": 3,
    "sort": 3,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 3,
}


def count(run: Callable[[], object], device: torch.device) -> dict[str, int]:
    """A card's launches are observed. On a CPU they are ours, plus what torch's ops would start."""
    calls = _calls(run)
    on_card = device.type == "cuda"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with profile(activities=[ProfilerActivity.CUDA if on_card else ProfilerActivity.CPU]) as record:
        profiled = _calls(run)
    events: Any = record.events()
    if profiled["own"] != calls["own"]:
        raise RuntimeError("torch's profiler changes which kernels run, so it cannot count them")
    if on_card:
        launches = sum(event.device_type == DeviceType.CUDA for event in events)
        return {"python_calls": calls["python"], "launches": launches}
    launches = calls["own"] + sum(_launches(event) for event in events if not event.cpu_parent)
    return {"python_calls": calls["python"], "launches": launches, "own_launches": calls["own"]}


def _calls(run: Callable[[], object]) -> Counter[str]:
    """Of Python functions, and of our own kernels in a process of `stand_ins`."""
    calls = Counter[str]()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            calls["python"] += frame.f_code is not CPU_KERNEL
            calls["own"] += frame.f_code is CPU_KERNEL or frame.f_code is IDLE_KERNEL

    before = sys.getprofile()
    with torch.autograd.set_multithreading_enabled(False):  # a card's backward pass stays here
        sys.setprofile(note)
        try:
            run()
        finally:
            sys.setprofile(before)
    return calls


def _launches(event: Any) -> int:
    """An op that has a kernel of its own is one launch. Any other is the sum of those it calls."""
    library, _, name = event.name.partition("::")
    if library == "aten":
        if name in _KERNELS:
            return _KERNELS[name]
        if name.startswith("_foreach_") or _has_kernel(name):
            return 1
    return sum(map(_launches, event.cpu_children))


def _has_kernel(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = (getattr(op, overload).name() for overload in op.overloads()) if op else ()
    return any(
        torch._C._dispatch_has_kernel(overload)
        and torch._C._dispatch_has_kernel_for_dispatch_key(overload, "CPU")
        for overload in overloads
    )
