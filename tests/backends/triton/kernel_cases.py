"""Paths that the shared suite's small inputs do not reach. Run by test_interpreted.py."""

import pytest
import torch
import triton
import triton.language as tl
from fastformer.triton_kernels import attention_backward, attention_forward, dropout, numerics

import fastformer as ff
from fastformer.backends import first_use, lengths, plans
from fastformer.backends.interface import Case, Kind
from fastformer.backends.triton import BACKEND, launch
from tests.ops import calls

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def card():
    return launch.card_of(torch.device("cpu"))


@triton.jit
def _draw(words):
    key, left, right = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    left, right = dropout.philox(key, left, right)
    tl.store(words + 1, left)
    tl.store(words + 2, right)


@pytest.mark.parametrize(
    ("key_and_counter", "expected"),
    [  # Random123's known answers for philox2x32 with seven rounds
        ([0, 0, 0], [0x257A3673, 0xCD26BE2A]),
        ([0xFFFFFFFF] * 3, [0xAB302C4D, 0x3DC9D239]),
        ([0x13198A2E, 0x243F6A88, 0x85A308D3], [0xBEDBBE6B, 0xE4C770B3]),
    ],
)
def test_philox(key_and_counter, expected):
    words = torch.tensor(key_and_counter, dtype=torch.uint32)
    _draw[(1,)](words)
    assert words.tolist()[1:] == expected


@triton.jit
def _round_trip(values):
    pointers = values + tl.arange(0, 8)
    tl.store(pointers, numerics.widen(numerics.narrow(tl.load(pointers), tl.bfloat16)))


def test_interpreted_bf16_rounds_as_a_card_does():
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    values = torch.tensor([*ties, 2 - 2**-9, -1.2345, 1e-40, 3.4e38, -torch.inf, torch.nan])
    expected = values.bfloat16().float()
    _round_trip[(1,)](values)
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


POSITIONS = torch.arange(256)
BLOCKS = POSITIONS[:, None] // 128 == POSITIONS // 128


@pytest.mark.parametrize(
    ("options", "forward", "key"),
    [  # (inner, edge) tiles, of 128×64 in the forward kernel and 32×64 in the key kernel
        ({}, (8, 0), (32, 0)),
        ({"causal": True}, (2, 4), (12, 8)),
        ({"window": (8, 8)}, (0, 6), (0, 14)),
        ({"mask": POSITIONS < 100}, (2, 2), (8, 8)),
        ({"mask": POSITIONS >= 192}, (2, 0), (8, 0)),
        ({"mask": (POSITIONS < 64).expand(256, 256)}, (2, 0), (8, 0)),
        ({"bias": torch.where(POSITIONS < 64, 0, -torch.inf)}, (2, 0), (8, 0)),
    ],
    ids=["plain", "causal", "window", "right", "left", "expanded", "additive"],
)
def test_masked_tiles_are_skipped_and_full_ones_not_masked(backend, visits, options, forward, key):
    calls.check_attention(*calls.qkv(backend, 1, 1, 256, size=16, dtype=torch.float16), **options)
    assert (visits["forward"], visits["key"]) == (forward, key)


def test_short_sequences_take_small_tiles(backend, visits):
    """A tile is 16×32 in the forward kernel here, and 16×16 in the key kernel."""
    inputs = calls.packed_qkv(backend, 50, heads=1, size=16, dtype=torch.float16)
    calls.check_packed(*inputs, calls.offsets(backend, [9, 33, 8]))
    assert (visits["forward"], visits["key"]) == ((3, 5), (4, 7))


def test_small_tiles_drop_the_pairs_that_large_ones_do(backend, monkeypatch):
    inputs = calls.qkv(backend, 1, 1, 40, dtype=torch.float16)
    keep = calls.attention_keep(*inputs, dropout_p=0.3)
    monkeypatch.setattr(lengths, "SHORT", 0)
    assert torch.equal(calls.attention_keep(*inputs, dropout_p=0.3), keep)


def test_too_many_keys_are_refused(backend):
    query = torch.zeros(1, 1, 1, 16)
    key = query.expand(1, 1, 2**32 + 1, 16)
    with pytest.raises(ValueError, match=f"key {2**32 + 1}; the Triton"):
        ff.attention(query, key, key)


def test_a_full_mask_is_skipped_by_tile(backend, visits):
    """A tile is 128×32 in the forward kernel here."""
    mask = BLOCKS.clone()
    mask[0, 0] = False
    calls.check_attention(*calls.qkv(backend, 1, 1, 256, size=16, dtype=torch.float16), mask=mask)
    assert (visits["forward"], visits["key"]) == ((7, 1), (15, 1))


@pytest.fixture
def visits(monkeypatch, card):
    """The numbers of inner and edge tiles that each kernel worked on."""
    counts, run, visit, running = {}, card._run, attention_forward.visit, []

    def naming(job):
        running.append(job.kernel.__name__.rpartition("_")[2])
        run(job)

    def counting(walk, step, edge, *arguments):
        inner_count, edge_count = counts.get(running[-1], (0, 0))
        counts[running[-1]] = (inner_count + 1 - edge, edge_count + edge)
        return visit(walk, step, edge, *arguments)

    monkeypatch.setattr(card, "_run", naming)
    for module in (attention_forward, attention_backward):
        monkeypatch.setattr(module, "visit", counting)
    return counts


@pytest.fixture(params=["sm_90", "fallback"])
def other_tiles(request, monkeypatch, card):
    """Call it to switch to Hopper's tiles, or to the leanest that a launch may fall back on."""
    run = card._run

    def leanest(job):
        run(job._replace(constants=job.fallbacks[-1][0]) if job.fallbacks else job)

    change = ("architecture", 90) if request.param == "sm_90" else ("_run", leanest)
    return lambda: (monkeypatch.setattr(card, *change), plans.forget())


@pytest.mark.parametrize("size", [64, 128])
def test_other_tiles_give_the_same_dropout_and_right_results(backend, other_tiles, size):
    inputs = calls.qkv(backend, 1, 1, 135, size=size, dtype=torch.bfloat16)
    keep = calls.attention_keep(*inputs, dropout_p=0.3)
    other_tiles()
    assert torch.equal(calls.attention_keep(*inputs, dropout_p=0.3), keep)
    mask, bias = torch.ones(135, 135, dtype=torch.bool).tril(70), backend.randn(135, 135)
    calls.check_attention(*inputs, mask=mask, bias=bias, dropout_p=0.3)


def test_rows_past_32_bits_use_wide_offsets(backend):
    rows = torch.empty(2**31 + 16, dtype=torch.float16).as_strided((1, 1, 3, 16), (0, 0, 2**30, 1))
    query, key, value = calls.qkv(backend, 1, 1, 3, size=16, dtype=torch.float16)
    calls.check_attention(query, rows.copy_(key.detach()), value)


def test_padding_longer_than_one_scan(backend):
    mask = (torch.arange(1100) >= 530) & (torch.arange(1100) < 1030)
    inputs = calls.qkv(backend, 1, 1, 3, 1100, size=16, dtype=torch.float16, grad=False)
    calls.check_attention(*inputs, mask=mask)


def test_more_sequences_than_one_round_of_the_search(backend):
    ragged = [70, *[0] * 126, 3, 1, 0, 66]
    inputs = calls.packed_qkv(backend, 140, heads=1, size=16, grad=False)
    calls.check_packed(*inputs, calls.offsets(backend, ragged))


@pytest.mark.parametrize("offsets", [[0, 30, 10, 40], [-70, 5, 40], [0, 90, 2**40], [40, 0]])
def test_bad_offsets_stay_inside_the_buffers(backend, offsets):
    """A card's offsets are never checked. Here each buffer lies between rows of NaN."""
    arena = torch.full((7, 3, 40, 1, 16), torch.nan)
    query, key, value, out, *grads = arena[:, 1].normal_()
    offsets, stats = torch.tensor(offsets), torch.zeros(40, 1, 2)
    plan, inputs = calls.packed_plan(BACKEND, query, key, value, offsets)
    plan.forward(inputs, out, None, stats)
    assert not out.isnan().any()
    plan.backward(inputs, out, None, stats, value, *grads, None)
    assert arena[:, ::2].isnan().all()


@pytest.mark.parametrize("processors", [1, 100])
@pytest.mark.parametrize("shape", [(1, 2, 40, 70), (3, 1, 1, 70)], ids=["pair", "key"])
def test_the_bias_gradient_however_it_is_split(backend, monkeypatch, card, processors, shape):
    monkeypatch.setattr(card, "processors", processors)
    calls.check_attention(*calls.qkv(backend, 3, 2, 40, 70, size=16), bias=backend.randn(*shape))


def test_column_sums_over_many_programs(backend, monkeypatch, card):
    monkeypatch.setattr(card, "processors", 100)
    calls.check_layer_norm(*calls.layer_norm_inputs(backend, 66 * 32, 40))


def test_a_row_of_several_chunks(backend):
    calls.check_layer_norm(*calls.layer_norm_inputs(backend, 3, 16400), dropout_p=0.2)


@pytest.mark.parametrize(
    ("op", "features"),
    [
        ("attention", ("packed", "causal", "relative")),
        ("add_layer_norm", ("dropout",)),
        ("add_layer_norm", ("dropout", "block")),
        ("feed_forward", ("relu", "dropout")),
        ("linear_cross_entropy", ()),
    ],
)
def test_the_first_use_trial_passes(op, features):
    case = Case(short=True, trains=True, by_pair=()) if op == "attention" else None
    first_use.run_trial(BACKEND, Kind(op, torch.device("cpu"), torch.bfloat16, 64, features, case))


def test_auto_never_takes_the_interpreter():
    with ff.use_backend("auto"), ff.trace() as traced:
        ff.add_layer_norm(torch.ones(2, 4), None, None, None)
    assert [call.backend for call in traced] == ["cpu"]


@triton.jit
def _round_to_tf32(values):
    pointers = values + tl.arange(0, 4)
    tl.store(pointers, numerics.as_operand(tl.load(pointers), True))


def test_tf32_operands_are_rounded_not_truncated():
    step = 2.0**-10
    values = torch.tensor([1 + 0.75 * step, -1 - 0.75 * step, 1 + 0.25 * step, -torch.inf])
    _round_to_tf32[(1,)](values)
    assert values.tolist() == [1 + step, -1 - step, 1, -torch.inf]
