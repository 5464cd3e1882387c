"""Signals, and a terminal or pipe that goes away: neither may cost a run its progress."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any, TextIO, cast


@contextmanager
def catching_signals() -> Iterator[threading.Event]:
    """A second Ctrl-C acts as usual. SIGTERM may come twice, from a scheduler and torchrun."""
    event, numbers = threading.Event(), [signal.SIGINT, signal.SIGTERM]
    if os.name != "nt" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []

    def note(number: int, _: object) -> None:
        event.set()
        if number == signal.SIGINT:
            signal.signal(number, usual[number])

    usual: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    for number in usual:
        signal.signal(number, note)
    try:
        yield event
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@contextmanager
def optional_stderr() -> Iterator[None]:
    """Progress that cannot be written is dropped. Ctrl-C ends `tee` before it ends the run."""
    try:
        with redirect_stderr(cast(TextIO, _Lossy(sys.stderr))):
            yield
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # Python would try again at exit, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class _Lossy:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()
