"""`relative_bias`. The promises that all ops share are tested on the example "relative"."""

import math

import pytest
import torch

import fastformer as ff
from tests import accuracy
from tests.ops import calls
from tests.ops.calls import cases, check_attention, check_packed

# (the table's radius, the arguments of `qkv`, the call's options)
DENSE = {
    "tiles-beyond-the-radius": (9, {"batch": 1, "queries": 200, "size": 16}, {}),
    "radius-beyond-the-keys": (90, {"queries": 21, "size": 32}, {"scale": 1.0}),
    "one-column": (0, {"queries": 9, "size": 16}, {}),
    "more-keys": (40, {"queries": 33, "keys": 135, "size": 32}, {"causal": True}),
    "more-queries": (40, {"queries": 135, "keys": 33, "size": 32}, {}),
    "decoding": (70, {"queries": 2, "keys": 150, "heads": 4, "key_heads": 2}, {"causal": True}),
    "grouped": (30, {"heads": 4, "key_heads": 1, "size": 24}, {"window": (20, 5), "softcap": 3.0}),
    "dropout": (12, {"batch": 1, "size": 128}, {"dropout_p": 0.3}),
}


@pytest.mark.parametrize("case", cases(DENSE, core=["grouped", "decoding"], large=["dropout"]))
def test_dense(backend, dtype, case):
    radius, sizes, options = case
    inputs = calls.qkv(backend, dtype=dtype, **sizes)
    table = backend.randn(inputs[0].shape[1], 2 * radius + 1, dtype=dtype)
    check_attention(*inputs, relative_bias=table, **options)


def test_beside_every_other_term(backend):
    terms = {
        "mask": backend.mask(2, 1, 1, 70),
        "bias": backend.randn(2, 70, 70),
        "alibi_slopes": calls.slopes(backend, 2),
        "relative_bias": backend.randn(41, 2).detach().T.requires_grad_(),
    }
    check_attention(*calls.qkv(backend, size=16), dropout_p=0.2, **terms)


@pytest.mark.core
@pytest.mark.parametrize("causal", [False, True])
def test_each_packed_sequence_has_its_own_positions(backend, causal):
    query_offsets = calls.offsets(backend, (5, 0, 70, 3, 1)) + 2
    key_offsets = calls.offsets(backend, (9, 4, 66, 0, 30))
    inputs = calls.packed_qkv(backend, 83, 110, size=16)
    table = backend.randn(2, 51)
    check_packed(*inputs, query_offsets, key_offsets, relative_bias=table, causal=causal)


@pytest.mark.large
@pytest.mark.parametrize("packed", [False, True])
def test_a_head_shared_among_threads_repeats(backend, three_threads, deterministic, packed):
    table = backend.randn(1, 301)
    if packed:
        inputs = *calls.packed_qkv(backend, 540, heads=1), calls.offsets(backend, (20, 500, 20))
    else:
        inputs = calls.qkv(backend, 1, 1, 500)
    check = check_packed if packed else check_attention
    accuracy.assert_identical(*(check(*inputs, relative_bias=table) for _ in range(2)))


def test_deterministic_sums(backend, deterministic):
    """With a shared bias as well, whose blocks run in turn."""
    inputs = calls.qkv(backend, size=16)
    check_attention(*inputs, relative_bias=backend.randn(2, 9), bias=backend.randn(70, 70))
    offsets = calls.offsets(backend, (70, 3))
    check_packed(
        *calls.packed_qkv(backend, 73, size=16), offsets, relative_bias=backend.randn(2, 9)
    )


def test_the_table_alone_learns_in_fp32_beside_half_inputs(backend):
    inputs = calls.qkv(backend, size=16, dtype=torch.bfloat16, grad=False)
    check_attention(*inputs, relative_bias=backend.randn(2, 9))


def test_a_frozen_table(backend):
    check_attention(*calls.qkv(backend, size=16), relative_bias=backend.randn(2, 9, grad=False))


def test_minus_infinity_masks(backend):
    table = backend.randn(2, 7).detach()
    table[:, 3:] = -math.inf  # which leaves the first query no key
    check_attention(*calls.qkv(backend, size=16), relative_bias=table.requires_grad_())


@pytest.mark.parametrize("sizes", [(0, 2, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)])
def test_nothing_to_attend_to(backend, sizes):
    check_attention(*calls.qkv(backend, *sizes), relative_bias=backend.randn(2, 5))


@pytest.mark.framework
def test_vmap_over_tables(backend):
    inputs, tables = calls.qkv(backend, queries=9, grad=False), backend.randn(3, 2, 5)

    def loss(table):
        return ff.attention(*inputs, relative_bias=table).sin().sum()

    expected = torch.autograd.grad(sum(map(loss, tables)), tables)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(tables), expected)


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (torch.zeros(2, 4), ValueError, r"relative_bias must have shape \[2, 2R \+ 1\]"),
        (torch.zeros(3, 5), ValueError, r"relative_bias must have shape .* not \[3, 5\]"),
        (torch.zeros(5), ValueError, "relative_bias must have shape"),
        (torch.zeros(2, 5).long(), TypeError, "relative_bias has dtype torch.int64"),
        (torch.zeros(2, 5, device="meta"), ValueError, "relative_bias is on device meta"),
        ([[0.0]] * 2, TypeError, "relative_bias must be a tensor"),
    ],
)
def test_a_wrong_table_is_named(table, error, message):
    rows = torch.zeros(3, 2, 8)
    with pytest.raises(error, match=message):
        ff.attention(*[rows.transpose(0, 1)[None]] * 3, relative_bias=table)
    with pytest.raises(error, match=message):
        ff.packed_attention(rows, rows, rows, torch.tensor([0, 3]), relative_bias=table)
