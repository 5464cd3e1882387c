"""A record of which back end ran each forward call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    op: str
    backend: str
    reason: str


open_traces: dict[object, list[Call]] = {}
# For a kernel that traces itself, from the caller that knows more of why it was chosen.
given_reason: ContextVar[str | None] = ContextVar("given_reason", default=None)


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Yield a list that gains the `op`, `backend` and `reason` of each forward call on any thread.

    Inside a compiled graph only kernels are recorded: `reference` and `sdpa` have become torch ops.
    """
    block = object()
    calls = open_traces[block] = []
    try:
        yield calls
    finally:
        del open_traces[block]


@contextmanager
def unrecorded() -> Iterator[None]:
    """Open traces forget the calls of this block, which are no part of the user's work."""
    lengths = [(calls, len(calls)) for calls in tuple(open_traces.values())]
    try:
        yield
    finally:
        for calls, length in lengths:
            del calls[length:]


def record(op: str, backend: str, reason: str) -> None:
    if open_traces:
        call = Call(op, backend, reason)
        for calls in tuple(open_traces.values()):
            calls.append(call)
