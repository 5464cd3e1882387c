"""`packed_attention` against the oracle, one sequence at a time."""

import math

import pytest
import torch

import fastformer as ff
from fastformer.backends import lengths
from tests import layouts, oracle
from tests.accuracy import assert_accurate, run
from tests.ops.calls import cases, check_packed, offsets, packed_qkv, slopes

LENGTHS = (3, 0, 130, 1, 33)


@pytest.fixture(params=["small-tiles", "large-tiles"])
def either_tiles(request, backend, monkeypatch):
    """Sequences as short as these would always get a GPU's small tiles."""
    if request.param == "large-tiles":
        if backend.name not in ("cuda", "triton"):
            pytest.skip("only GPU kernels choose tiles by length")
        monkeypatch.setattr(lengths, "SHORT", 0)


@pytest.mark.core
@pytest.mark.usefixtures("either_tiles")
def test_each_dtype(backend, dtype):
    check_packed(*packed_qkv(backend, sum(LENGTHS), dtype=dtype), offsets(backend, LENGTHS))


OPTIONS = {
    "plain": lambda b: {},
    "causal": lambda b: {"causal": True},
    "window": lambda b: {"window": (9, 4)},
    "alibi-softcap": lambda b: {"alibi_slopes": slopes(b, 2), "softcap": 2.0, "scale": 0.3},
    "dropout": lambda b: {"dropout_p": 0.3, "causal": True},
}


@pytest.mark.usefixtures("either_tiles")
@pytest.mark.parametrize("options", cases(OPTIONS, core=["dropout"]))
def test_different_query_and_key_lengths(backend, options):
    queries, keys = (70, 4, 0, 1, 20), (9, 0, 5, 75, 20)
    inputs = packed_qkv(backend, sum(queries), sum(keys), key_heads=1, value_size=40)
    check_packed(*inputs, offsets(backend, queries), offsets(backend, keys), **options(backend))


@pytest.mark.parametrize("key_dtype", [torch.int32, torch.int64], ids=str)
def test_int64_and_strided_offsets(backend, key_dtype):
    cu_seqlens_q = layouts.every_other(offsets(backend, (5, 12), torch.int64))
    check_packed(*packed_qkv(backend, 17), cu_seqlens_q, offsets(backend, (11, 6), key_dtype))


@pytest.mark.parametrize("bound", [pytest.param(1, marks=pytest.mark.core), 140, 10**6, 2**40])
def test_the_result_does_not_depend_on_max_seqlen(backend, bound):
    inputs = packed_qkv(backend, 145, heads=1)
    check_packed(*inputs, offsets(backend, (5, 140)), max_seqlen_q=bound, max_seqlen_k=bound)


@pytest.mark.core
@pytest.mark.usefixtures("either_tiles")
def test_rows_outside_every_sequence_give_zeros_whatever_they_hold(backend):
    inputs, cu_seqlens = packed_qkv(backend, 150, heads=1), backend.tensor([2, 5, 12])
    outside = backend.tensor([not 2 <= row < 12 for row in range(150)])
    poisoned = [t.detach().masked_fill(outside[:, None, None], math.nan) for t in inputs]
    results = run(ff.packed_attention, *[t.requires_grad_() for t in poisoned], cu_seqlens)
    assert_accurate(results, oracle.packed_attention, *inputs, cu_seqlens)
    assert not any(tensor[outside].any() for tensor in results.tensors())


@pytest.mark.usefixtures("either_tiles")
def test_nan_stays_within_its_sequence(backend):
    inputs = [t.detach() for t in packed_qkv(backend, 20, heads=1)]
    for tensor in inputs:
        tensor[7:11] = math.nan
    inputs = [t.requires_grad_() for t in inputs]
    for tensor in run(ff.packed_attention, *inputs, offsets(backend, (7, 4, 9))).tensors():
        assert tensor[:7].isfinite().all()
        assert tensor[11:].isfinite().all()


def test_an_empty_first_sequence(backend):
    check_packed(*packed_qkv(backend, 3), backend.tensor([0, 0, 3]))


@pytest.mark.parametrize(("rows", "cu_seqlens"), [(3, [0]), (3, [0, 0]), (0, [0]), (0, [0, 0])])
def test_no_tokens_in_any_sequence(backend, rows, cu_seqlens):
    results = run(ff.packed_attention, *packed_qkv(backend, rows), backend.tensor(cu_seqlens))
    for tensor in results.tensors():
        assert tensor.shape == (rows, 2, 64)
        assert not tensor.any()


@pytest.mark.parametrize("layout", layouts.UNUSUAL)
def test_unusual_strides(backend, layout):
    check_packed(*map(layout, packed_qkv(backend, 30)), offsets(backend, (11, 19)))


@pytest.mark.large
@pytest.mark.usefixtures("three_threads")
def test_many_ragged_sequences(backend, dtype):
    ragged = [*backend.randint(40, 20).tolist(), 300]
    inputs = packed_qkv(backend, sum(ragged), heads=4, key_heads=2, size=32, dtype=dtype)
    check_packed(*inputs, offsets(backend, ragged), causal=True)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    "bad", [[0, 5, 3], [-1, 2, 8], [0, 4, 9], [0, 2**31 - 1, 8], [-(2**31), 0, 2**31 - 1]], ids=str
)
def test_bad_offsets_raise_on_the_cpu_and_are_harmless_on_a_gpu(backend, name, bad):
    inputs, good = packed_qkv(backend, 8), offsets(backend, (4, 4))
    both = {"cu_seqlens_q": good, "cu_seqlens_k": good, name: backend.tensor(bad, torch.int32)}
    if backend.device.type == "cpu":
        with pytest.raises(ValueError, match=name):
            ff.packed_attention(*inputs, **both)
    else:
        run(ff.packed_attention, *inputs, **both)
        check_packed(*inputs, good)  # an illegal access would have ruined the context
