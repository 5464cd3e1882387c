"""The calls to torch's CUDA graphs, against doubles with torch's own signatures."""

import gc
from unittest import mock

import pytest
import torch

from fastformer.step.card import Card

NAMES = ("Stream", "stream", "device", "graph_pool_handle", "synchronize", "empty_cache")


@pytest.fixture
def cuda(monkeypatch):
    """Its `mock_calls` are those of all the doubles, in order."""
    log = mock.Mock()
    for name in (*NAMES, "get_sync_debug_mode", "set_sync_debug_mode"):
        log.attach_mock(double := mock.MagicMock(), name)
        monkeypatch.setattr(torch.cuda, name, double)
    log.attach_mock(graph := mock.create_autospec(torch.cuda.CUDAGraph, instance=True), "graph")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", log.end_pool, raising=False)
    return log


def names(log):
    return [call[0] for call in log.mock_calls if "()" not in call[0]]


def test_a_capture_ends_also_if_its_function_raises(cuda):
    def fail():
        assert not gc.isenabled()
        cuda.set_sync_debug_mode.assert_called_once_with("error")
        raise KeyError

    card = Card(torch.device("cpu"))
    with pytest.raises(KeyError), card.aside():
        card.capture(fail)
    assert gc.isenabled()
    assert names(cuda)[-4:] == ["set_sync_debug_mode", "graph.capture_end", *NAMES[-2:]]
    pool = cuda.graph_pool_handle.return_value
    cuda.graph.capture_begin.assert_called_once_with(pool, capture_error_mode="thread_local")


def test_a_voided_capture_is_followed_by_a_sound_one(cuda):
    cuda.graph.capture_end.side_effect = [RuntimeError("voided"), None]
    with pytest.raises(RuntimeError, match="voided"):
        Card(torch.device("cpu")).capture(list)
    assert names(cuda)[-3:] == ["end_pool", "graph.capture_begin", "graph.capture_end"]


def test_a_borrowed_tensor_shares_memory_that_it_does_not_own(cuda):
    owner = torch.arange(12.0).view(4, 3)[1:]
    storage = owner.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    borrowed = Card(owner.device).borrow(owner)
    assert owner.neg_().equal(borrowed)
    assert torch._C._storage_Use_Count(storage._cdata) == users
