"""What fused layers pass along during one forward pass, which spares each two small launches.

They share one draw of seeds, and a post-norm writes the half-precision copy of its tokens that the
next layer would make. An edit through `.data` between layers would miss that copy, so only a pass
that is held to an ordinary one uses a relay.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastformer.ops.arguments import SEEDS

_DRAWN_AT_ONCE = 256


class Relay:
    def __init__(self) -> None:
        self.copy: Tensor | None = None  # from the layer that ran last
        self._source: Any = None, None  # its tokens, and their version
        self._seeds: Any = ()

    def seeds(self, count: int, like: Tensor) -> Tensor | None:
        if not count:
            return None
        if len(self._seeds) < count + 1 or self._seeds.device != like.device:
            self._seeds = like.new_empty(_DRAWN_AT_ONCE + count, dtype=torch.int64).random_(SEEDS)
        taken, self._seeds = self._seeds[:count], self._seeds[count + count % 2 :]  # on 16 bytes
        return taken

    def take_copy(self, tokens: Tensor, dtype: torch.dtype | None) -> Tensor | None:
        (source, version), copy = self._source, self.copy
        self.copy, self._source = None, (None, None)
        fits = copy is not None and copy.dtype == dtype
        return copy if fits and tokens is source and tokens._version == version else None

    def note_source(self, tokens: Tensor) -> None:
        self._source = tokens, tokens._version


class _Active(threading.local):
    relay: Relay | None = None


_active = _Active()


def current() -> Relay | None:
    """None under either kind of checkpointing, whose second pass would come without it."""
    if _active.relay is None or not torch.is_grad_enabled():
        return None
    return None if torch._C._autograd._top_saved_tensors_default_hooks(False) else _active.relay


@contextmanager
def relaying() -> Iterator[None]:
    outer, _active.relay = _active.relay, Relay()
    try:
        yield
    finally:
        _active.relay = outer
