"""Packing and the loss without a synchronisation, as a CUDA graph needs them.

The host would ask a batch how many rows to keep, and whether it is laid out as usual. Here it gets
a bound and an earlier answer instead, and the device asserts that they still hold.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral

import torch
from torch import Tensor


class Sizes:
    """The answers. These keep every row, and assume nothing."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, bool] = {}

    def rows(self, wanted: Tensor) -> int:
        """At least as many as `wanted` has True elements, and at most its size."""
        return wanted.numel()

    def may_look(self, tensor: Tensor) -> bool:
        return False


class _Limit(Sizes):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens

    def rows(self, wanted: Tensor) -> int:
        return min(self.tokens, wanted.numel())

    def may_look(self, tensor: Tensor) -> bool:
        return not is_capturing(tensor)


class _Active(threading.local):
    sizes: Sizes | None = None


active = _Active()


def token_limit(tokens: int) -> AbstractContextManager[None]:
    """In this block, `skip_padding`, the models and the loss work on exactly so many rows.

    So a CUDA graph can hold them. Put the warm-up in the same block as the capture. A batch with
    more real tokens, or more labels, fails an assertion on the device.
    """
    if not isinstance(tokens, Integral) or isinstance(tokens, bool):
        raise TypeError(f"tokens must be an integer, not {tokens!r}")
    if tokens < 1:
        raise ValueError(f"tokens must be at least 1, not {tokens}")
    return using(_Limit(int(tokens)))


@contextmanager
def using(sizes: Sizes | None) -> Iterator[None]:
    outer, active.sizes = active.sizes, sizes
    try:
        yield
    finally:
        active.sizes = outer


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def sizes_for(tensor: Tensor) -> Sizes | None:
    """None where the host may read the tensor."""
    if torch.compiler.is_compiling():
        return None
    return active.sizes or (Sizes() if is_capturing(tensor) else None)


def holds(question: Hashable, condition: Tensor) -> bool:
    """`bool(condition)`, for a shortcut: an answer that is not known, or has varied, is False."""
    if (sizes := sizes_for(condition)) is None:
        return bool(condition)
    if sizes.may_look(condition):
        sizes.answers[question] = sizes.answers.get(question, True) and bool(condition)
    if answer := sizes.answers.get(question, False):
        torch._assert_async(condition, f"a graph's first batches had {question}; this one has not")
    return answer


def wanted_first(wanted: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """`rows` distinct places in boolean `wanted`, the True ones first; and which are spare."""
    is_spare, places = wanted.flatten().logical_not().view(torch.uint8).sort(stable=True)
    if rows < len(places):
        torch._assert_async(is_spare[rows], f"a batch has more than the limit of {rows} tokens")
    return places[:rows], is_spare[:rows].view(torch.bool)


def places_of(wanted: Tensor) -> Tensor:
    """Of its True elements. At a fixed size, those of some others follow."""
    if (sizes := sizes_for(wanted)) is None:
        return wanted.flatten().nonzero()[:, 0]
    return wanted_first(wanted, sizes.rows(wanted))[0]
