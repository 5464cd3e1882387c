"""A CUDA graph without a card: a list of torch's ops and of the emulator's launches.

As on a card, a replay runs no Python of the model's, repeats every address and constant, and
overwrites what other graphs have given. A capture refuses to read a tensor.
"""

import ctypes
import math
from array import array
from contextlib import nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastformer.backends.cuda import emulator
from fastformer.backends.cuda.launch import _pointer_words
from fastformer.step import card

_READS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero")
_IDLE = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view")


def alias(tensor):
    """Keeps the memory, and neither the tensor nor its history."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(*place)


class NoReads(TorchDispatchMode):
    """With `as_on_a_card`, the package's own paths do not notice it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_flags = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if name in _READS or by_flags:
            raise RuntimeError(f"{name} synchronises")
        return self.run(name, func, args, kwargs or {})

    def run(self, name, func, args, kwargs):
        return func(*args, **kwargs)


class Graph(NoReads):
    def __init__(self):
        super().__init__()
        self.steps, self.memory = [], []

    def run(self, name, func, args, kwargs):
        out = func(*args, **kwargs)
        if name == "_lazy_clone" or func.is_view or torch.Tag.inplace_view in func.tags:
            return out
        results = list(map(alias, tensors(out)))
        if name in _IDLE or name.startswith("unsafe_split"):
            self.memory += results
        else:
            arguments = tree_map_only(Tensor, alias, (args, kwargs))
            self.steps.append((func, arguments, [] if func._schema.is_mutable else results))
        return out

    @torch.no_grad()
    def replay(self):
        for func, arguments, results in self.steps:
            if isinstance(arguments, array):
                results(arguments.buffer_info()[0], *func[1:])
                continue
            out = func(*arguments[0], **arguments[1])
            for target, value in zip(results, tensors(out), strict=False):
                target.copy_(value)

    def listing(self):
        """Each launch with all its arguments. Addresses are numbered as they first occur."""
        numbers = {0: 0}

        def number(address):
            return numbers.setdefault(address, len(numbers))

        def describe(t):
            return number(t.data_ptr()), t.shape, t.stride(), t.dtype

        rows = []
        for func, arguments, results in self.steps:
            if isinstance(arguments, array):
                pointers = _pointer_words(func[0].params)
                rows.append(
                    (func, [number(w) if i in pointers else w for i, w in enumerate(arguments)])
                )
            else:
                rows.append((func, tree_map_only(Tensor, describe, (arguments, results))))
        return rows


class Card:
    def __init__(self):
        self.graphs, self.lent, self.capturing = [], [], None

    aside = nullcontext

    def capture(self, function):
        self.graphs.append(graph := Graph())
        self.capturing = graph
        try:
            with (
                graph,
                mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
            ):
                results = function()
        finally:
            self.capturing = None

        def replay():
            for tensor in self.lent:
                tensor.fill_(math.nan)
            graph.replay()

        self.lent.append(results.loss)
        return replay, results

    def borrow(self, tensor):
        self.lent.append(tensor)
        return tensor

    def host_generators(self):
        return card.random.getstate()  # torch's is this card's own


def install(monkeypatch):
    """Gives the one card that every `TrainingStep` will use."""
    stand_in, real_launcher = Card(), emulator.launcher

    def launcher(variant, architecture):
        launch = real_launcher(variant, architecture)

        def record(params, *grid):
            if stand_in.capturing is not None:
                words = array("Q", ctypes.string_at(params, ctypes.sizeof(variant.params)))
                stand_in.capturing.steps.append(((variant, *grid), words, launch))
            launch(params, *grid)

        return record

    monkeypatch.setattr(emulator, "launcher", launcher)
    monkeypatch.setattr(card, "card_for", lambda device: stand_in)
    as_on_a_card(monkeypatch)
    return stand_in


def as_on_a_card(monkeypatch):
    """There, no mode would be watching, and nobody looks inside tensors for free."""
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    monkeypatch.setattr(Tensor, "is_cpu", Tensor.is_cuda)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
