"""Runs the package's own trials apart from the user's work."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")

_LONGEST_SILENCE = 2.0  # seconds


def run(device: torch.device, work: Callable[[], Result], about: str) -> Result:
    """On a new thread, since grad modes, autocast, transforms, fake tensors, tracers and the
    recording of a layer all belong to the caller's.

    If it takes long, a line says what it is `about`.
    """
    result: Future[Result] = Future()

    def main() -> None:
        try:
            # Autograd's own thread for the card may be the very one that waits for the result.
            with _working_on(device), torch.autograd.set_multithreading_enabled(False):
                result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=main, name="fastformer trial")
    thread.start()
    thread.join(_LONGEST_SILENCE)
    if thread.is_alive() and sys.stderr:
        print(
            f"fastformer: {about} on {device}; the result is kept for later runs", file=sys.stderr
        )
    return result.result()


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.cuda.is_current_stream_capturing():
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextmanager
def _working_on(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    # Never set back: that would make a context on card 0, and the thread is about to end.
    torch.cuda.set_device(device)
    # A trial has to read its results, also while the user hunts for synchronisations.
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
