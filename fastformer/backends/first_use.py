"""Holds GPU kernels against the reference before they first serve a kind of call on a card.

They are compiled on the user's machine, for a card and by a compiler that may never have met them.
"""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastformer.backends import choice, isolation, reference, torch_cuda, trials
from fastformer.backends.interface import Backend, Kind

_verdicts: dict[tuple[str, Kind, bool, bool], str | None] = {}
_warned: set[tuple[str, str]] = set()
_checking = threading.Lock()


def refusal(
    name: str, backend: Backend, kind: Kind, trial: Callable[[trials.Trial], None] | None = None
) -> str | None:
    """Why the kernels failed their one trial for this kind of call, or None if they passed it.

    `trial` is for a kernel that is no op of `reference`. It must not ask for a refusal itself.
    A graph capture allows no trial: kernels first met there run unchecked, until a later call.
    """
    tf32 = kind.dtype == torch.float32 and torch_cuda.allows_tf32()
    key = (name, kind, torch.are_deterministic_algorithms_enabled(), tf32)
    if key not in _verdicts:
        if isolation.is_capturing(kind.device):
            return None
        with _checking:
            if key not in _verdicts:
                about = f"compiling the {kind.dtype} {kind.op} kernels that this call needs"
                judge = partial(_judge, backend, kind, trial)
                _verdicts[key] = isolation.run(kind.device, judge, about)
    verdict = _verdicts[key]
    if verdict:
        warn_of_fallback(name, verdict)
    return verdict


def run_trial(backend: Backend, kind: Kind) -> None:
    reference.ops()[kind.op].trial(trials.Trial(backend, kind))


def warn_of_fallback(name: str, reason: str) -> None:
    """Once for each reason, and only under `auto`: a named back end raises instead."""
    if choice.named_backend() == "auto" and (name, reason) not in _warned:
        _warned.add((name, reason))
        warnings.warn(f"fastformer falls back from its {name} back end: {reason}", stacklevel=2)


def _judge(backend: Backend, kind: Kind, trial: Any) -> str | None:
    try:
        trial(trials.Trial(backend, kind)) if trial else run_trial(backend, kind)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernels
    except Exception as error:
        _raise_if_device_is_lost(kind)
        cause = error if isinstance(error, trials.Mismatch) else f"{type(error).__name__}: {error}"
        return (
            f"its {kind.dtype} {kind.op} kernels failed their first-use check on "
            f"{kind.device} ({cause}); please report this with the output of `fastformer check`"
        )
    return None


def _raise_if_device_is_lost(kind: Kind) -> None:
    """After an illegal address, CUDA fails every later call, so no fallback could run."""
    if kind.device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(kind.device)
    except RuntimeError as error:
        raise RuntimeError(
            f"{kind.device} faulted during, or before, the first-use check of fastformer's "
            f'{kind.op} kernels; to go without them, restart under use_backend("reference")'
        ) from error
