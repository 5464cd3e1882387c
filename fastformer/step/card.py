"""torch's CUDA graphs. Nothing else here needs a card, so a stand-in for this can test the rest."""

import gc
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor


def card_for(device: torch.device) -> "Card | None":
    """None where there are no graphs. Only torch's own allocator keeps a pool's addresses."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return None
    return Card(device)


class Card:
    """One memory pool, which lasts as long as any graph that was captured in it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # torch refuses a pool whose graphs have all gone, so even rejected ones stay.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def aside(self) -> Iterator[None]:
        """On the stream of captures, for which a warm-up has to make cuBLAS's workspace."""
        self._release_memory()
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            self._release_memory()

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Within `aside`. Gives the replay, and the results that it will fill."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._release_memory()  # which the allocator cannot do during a capture
        with _without_collector():
            # Not "global": a DataLoader's thread may pin memory meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with _refusing_to_wait(), _adopting_old_leaves():
                    results = function()
            finally:
                self._end(graph)
        return graph.replay, results

    def borrow(self, tensor: Tensor) -> Tensor:
        """The same memory without owning it, so that later captures can use it too."""
        storage = tensor.untyped_storage()
        make = torch._C._construct_storage_from_data_pointer
        alias = make(storage.data_ptr(), tensor.device, storage.nbytes())
        return tensor.new_empty(0).set_(
            alias, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def host_generators(self) -> Any:
        """Their states. A replay would not draw from them."""
        return torch.get_rng_state().tolist(), random.getstate()

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has voided the capture, and torch has left off before telling its allocator and
            # its generator. Until a capture ends, the latter would refuse to serve eager calls.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.ones(1, device=self.device)
            trivial.capture_end()
            raise

    def _release_memory(self) -> None:
        """Each stream has its own cache, from which no other can take."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()


@contextmanager
def _without_collector() -> Iterator[None]:
    """The collector could destroy some older graph, which voids a capture."""
    with ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


@contextmanager
def _adopting_old_leaves() -> Iterator[None]:
    """An output that the user still holds ties its gradients' accumulation to another stream."""
    with ExitStack() as undo:
        if override := getattr(torch._C, "_set_override_stale_capture_stream", None):
            undo.callback(override, torch._C._override_stale_capture_stream())
            override(True)
        yield


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A synchronisation raises before CUDA sees it, so that the capture can end in good order."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
