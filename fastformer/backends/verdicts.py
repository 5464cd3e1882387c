"""Times rival ways to do one job on the user's card, once, and keeps the verdict on disk."""

import functools
import importlib.metadata
import json
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fastformer.backends import isolation, torch_cuda, tracing
from fastformer.version import __version__

Contenders = Mapping[str, Callable[[], object]]

_ROUNDS = 6
_SAMPLE_SECONDS = 2e-3  # far above what a synchronisation costs
_MOST_CALLS = 50
_PATIENCE = 0.25  # seconds, after which no round begins


class Verdict(NamedTuple):
    subject: str
    winner: str
    seconds: dict[str, float]  # of one call, for each contender

    def __str__(self) -> str:
        times = ", ".join(f"{name} {1e6 * each:,.0f} µs" for name, each in self.seconds.items())
        return f"timed on this card: {times}"


class _Untimed(Exception):
    pass


_known: dict[tuple[Any, ...], Verdict | None] = {}


def size_class(size: int) -> int:
    """The power of two that stands for every size above half of it."""
    return 1 << max(size - 1, 0).bit_length()


def race(
    subject: str, device: torch.device, prepare: Callable[[], Contenders], margin: float = 0.03
) -> Verdict | None:
    """The verdict on `subject`, which names a job, its dtype and its classes of size.

    `prepare` makes the inputs, and runs only if there is no verdict yet. The first contender wins
    unless another is faster by the `margin`. All run in `isolation`, and may use autograd and the
    card's generator.

    None leaves the choice to a rule: off a card; in deterministic mode, where results must not
    depend on a cache; during a capture, unless the verdict is known; and if a contender fails.
    """
    if not can_time(device) or torch._C._get_deterministic_algorithms():
        return None
    switches = torch_cuda.switches()
    key = subject, device, switches
    if key in _known:
        return _known[key]
    from fastformer.backends.cuda import cache  # whose package imports this module

    is_capturing = isolation.is_capturing(device)

    def judge() -> bytes:
        if is_capturing:
            raise _Untimed
        seconds = isolation.run(device, lambda: _measure(device, prepare), f"timing {subject}")
        first, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        winner = best if seconds[best] * (1 + margin) < seconds[first] else first
        return json.dumps([_setup(device), subject, winner, seconds]).encode()

    try:
        entry = cache.fetch("verdict.json", (_setup(device), subject, str(switches)), judge)
        _known[key] = Verdict(*json.loads(entry.content)[1:])
    except _Untimed:
        return None
    except RuntimeError as error:
        _known[key] = None  # for good, since a checkpoint has to repeat its forward pass
        if not isinstance(error, torch.OutOfMemoryError):
            warnings.warn(f"fastformer could not time {subject}: {error}", stacklevel=2)
    return _known[key]


def stored(device: torch.device) -> list[Verdict]:
    """All that the cache holds for this card and these versions."""
    from fastformer.backends.cuda import cache

    contents = filter(None, map(cache._read, cache.directory().glob("verdict-*.json")))
    rows = (row for row in map(json.loads, contents) if row[0] == _setup(device))
    return sorted((Verdict(*row[1:]) for row in rows), key=lambda verdict: verdict.subject)


def can_time(device: torch.device) -> bool:
    """A CPU follows rules alone, so that its results repeat bit for bit."""
    return device.type == "cuda"


@functools.cache
def _setup(device: torch.device) -> str:
    """All that a time depends on, besides its subject."""
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "none"
    card = torch.cuda.get_device_properties(device)
    return (
        f"{card.name} with {card.multi_processor_count} SMs, fastformer {__version__}, "
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton}"
    )


def _measure(device: torch.device, prepare: Callable[[], Contenders]) -> dict[str, float]:
    """Each one's best round. Calls are queued back to back, so the host counts where it limits."""
    torch.cuda.synchronize(device)  # the inputs may come from another stream
    state = torch.cuda.get_rng_state(device)
    try:
        with tracing.unrecorded():
            contenders = prepare()
            for run in contenders.values():  # compiles, and fills the allocator
                _seconds(device, run, 1)
            best, start = dict.fromkeys(contenders, math.inf), time.perf_counter()
            for _ in range(_ROUNDS):
                for name, run in contenders.items():
                    calls = min(1 + int(_SAMPLE_SECONDS / best[name]), _MOST_CALLS)
                    best[name] = min(best[name], _seconds(device, run, calls))
                if time.perf_counter() - start > _PATIENCE:
                    break
    finally:
        torch.cuda.set_rng_state(state, device)
    return best


def _seconds(device: torch.device, run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls
