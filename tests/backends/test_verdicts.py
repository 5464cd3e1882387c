"""Timing on the user's card: what is timed and when, what is kept, and what follows from it."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from fastformer.backends import isolation, precision, verdicts
from fastformer.cli import info
from tests import oracle
from tests.accuracy import check
from tests.backends.stand_in_card import card
from tests.blocks.layers import build, count_nodes
from tests.ops import calls
from tests.targets import Target

__all__ = ["card"]
pytestmark = pytest.mark.hands_over
CPU = torch.device("cpu")


def race(subject="a job", **options):
    return verdicts.race(subject, CPU, lambda: {"torch": int, "fastformer": int}, **options)


def traced(function, *args, **options):
    with ff.trace() as made:
        function(*args, **options)
    return made[-1]


def test_classes_of_size():
    assert [*map(verdicts.size_class, (0, 1, 2, 3, 64, 65))] == [1, 1, 2, 4, 64, 128]


def test_a_cpu_is_never_timed():
    assert verdicts.race("a job", CPU, pytest.fail) is None


def test_the_clock_leaves_out_the_first_call_and_restores_the_generator(monkeypatch):
    now, states = SimpleNamespace(seconds=0.0), []
    monkeypatch.setattr(verdicts, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: "before")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.append(state))

    def taking(*seconds):
        costs = itertools.chain(seconds, itertools.repeat(seconds[-1]))
        return lambda: setattr(now, "seconds", now.seconds + next(costs))

    contenders = {"torch": taking(3e-4), "compiled": taking(20.0, 9e-4, 1e-4)}
    assert verdicts._measure(CPU, lambda: contenders) == pytest.approx(
        {"torch": 3e-4, "compiled": 1e-4}
    )
    assert states == ["before"]


@pytest.mark.parametrize(("ours", "winner"), [(0.5, "fastformer"), (0.99, "torch"), (2, "torch")])
def test_a_kernel_has_to_earn_its_place(card, ours, winner):
    card.seconds = {"torch": 1.0, "fastformer": ours}
    assert race() == ("a job", winner, card.seconds)


def test_a_verdict_is_kept_for_its_card_and_torchs_switches(card, monkeypatch, tmp_path):
    first = race()
    verdicts._known.clear()  # as in a new process
    assert (race(), card.races, verdicts.stored(CPU)) == (first, 1, [first])

    verdicts._known.clear()
    next(tmp_path.iterdir()).write_bytes(b"damaged")
    assert (verdicts.stored(CPU), race(), card.races) == ([], first, 2)
    monkeypatch.setattr(verdicts.torch_cuda, "allows_tf32", lambda: True)
    assert (race(), card.races) == (first, 3)
    verdicts._known.clear()
    card.name = "Another"
    assert (verdicts.stored(CPU), race(), card.races) == ([], first, 4)


def test_a_capture_reads_verdicts_and_deterministic_mode_does_not(card, monkeypatch):
    known = race("known")
    verdicts._known.clear()
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "is_capturing", lambda device: True)
        assert (race("known"), race("new"), card.races) == (known, None, 1)
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_get_deterministic_algorithms", lambda: True)
        assert (race("known"), race("new"), card.races) == (None, None, 1)
    assert race("new").winner == "torch"


def test_a_failed_race_is_not_repeated_or_stored(card):
    def fail(error):
        raise error

    assert verdicts.race("large", CPU, lambda: fail(torch.OutOfMemoryError())) is None
    with pytest.warns(UserWarning, match="could not time odd: no kernel"):
        assert verdicts.race("odd", CPU, lambda: fail(RuntimeError("no kernel"))) is None
    assert (race("large"), race("odd"), card.races, verdicts.stored(CPU)) == (None, None, 2, [])


LONE_CALLS = {
    "attention": lambda t: (*calls.qkv(t, queries=9, size=8, key_heads=1), {"mask": t.mask(9)}),
    "add_layer_norm": lambda t: (*calls.layer_norm_inputs(t, 5, 16), {"return_sum": True}),
    "add_rms_norm": lambda t: (*calls.layer_norm_inputs(t, 5, 16)[:3], {}),
    "feed_forward": lambda t: (*calls.feed_forward_inputs(t), {"activation": "gelu"}),
    "gated_feed_forward": lambda t: (*calls.gated_inputs(t), {}),
}


@pytest.mark.parametrize("op", LONE_CALLS)
@pytest.mark.parametrize("ours", [5e-4, 2e-3])
def test_the_faster_runs_and_the_trace_has_both_times(card, op, ours):
    card.seconds["fastformer"] = ours
    *inputs, options = LONE_CALLS[op](Target("cpu"))
    call = traced(check, getattr(ff, op), getattr(oracle, op), *inputs, **options)
    assert (call.op, call.backend == "cpu") == (op, ours < 1e-3)
    assert call.reason == f"timed on this card: torch 1,000 µs, fastformer {1e6 * ours:,.0f} µs"
    assert [t.grad for t in inputs] == [None] * len(inputs)


def test_a_class_of_size_is_timed_once_and_a_named_back_end_never(card):
    def attend(length):
        return traced(ff.attention, *calls.qkv(Target("cpu"), queries=length, size=8)).backend

    with ff.use_backend("cpu"):
        assert (attend(9), card.races) == ("cpu", 0)
    assert [(attend(n), card.races) for n in (9, 16, 17)] == [("sdpa", 1), ("sdpa", 1), ("sdpa", 2)]


@pytest.mark.parametrize(
    "options",
    [
        {"size": 12},  # for which torch would build every score
        {"value_size": 16},
        {"dtype": torch.bfloat16},
    ],
)
def test_a_call_with_no_fused_rival_is_not_timed(card, options):
    card.architecture = 70
    inputs = calls.qkv(Target("cpu"), **{"queries": 9, "size": 8} | options)
    assert (traced(ff.attention, *inputs).backend, card.races) == ("cpu", 0)


def test_torch_keeps_our_promises_about_masks(card):
    query, key, value = calls.qkv(Target("cpu"), queries=6, size=8)
    mask = torch.tensor([[True] * 4 + [False] * 2, [False] * 6]).view(2, 1, 1, 6)
    key.detach()[:, :, 4:] = value.detach()[:, :, 4:] = torch.nan
    with ff.trace() as made:
        out = ff.attention(query, key, value, mask=mask)
    grads = torch.autograd.grad(out.square().sum(), (query, key, value))
    assert made[0].backend == "sdpa"
    assert all(t.isfinite().all() and t[0].any() and not t[1].any() for t in (out, *grads))


@pytest.mark.parametrize(("saving", "nodes"), [(1e-4, 1), (1e-3, 0)])
def test_a_layer_leaves_its_node_only_for_a_large_saving(card, saving, nodes):
    card.seconds["fastformer"] = card.seconds["torch"] + saving
    case = build("post-norm", Target("cpu"))
    with ff.trace() as made:
        assert count_nodes(case.call(case.layer, *case.inputs)) == nodes
    assert made[0].backend == ("cpu" if nodes else "sdpa")
    assert "fastformer" in made[0].reason


def test_a_checkpoints_two_passes_share_a_verdict(card):
    """With dropout anywhere in the layer, they would else draw different masks."""
    case = build("post-norm", Target("cpu"))
    case.layer.self_attn.dropout, card.seconds["torch"] = 0.0, 1.0
    checkpoint(case.call, case.layer, *case.inputs, use_reentrant=True).sum().backward()
    assert [v.subject.rpartition(", ")[2] for v in verdicts.stored(CPU)] == ["training"]


@pytest.mark.parametrize(
    ("architecture", "fp16", "expected"),
    [
        (60, 0.98, torch.float32),  # with cuBLAS alone
        (60, 0.65, torch.float16),
        (75, 1.5, torch.float32),  # a GTX 16 has no tensor cores
        (60, None, torch.float32),
        (70, None, torch.float16),
        (80, 0.1, torch.bfloat16),
    ],
)
def test_the_default_precision(card, monkeypatch, architecture, fp16, expected):
    card.architecture, card.seconds = architecture, {"fp32": 1.0, "fp16": fp16}
    for size in ("_TOKENS", "_WIDTH", "_HIDDEN"):
        monkeypatch.setattr(precision, size, 8)
    monkeypatch.setattr(torch._C, "_get_deterministic_algorithms", lambda: fp16 is None)
    assert precision.fastest(CPU)[0] == expected


def test_info_shows_both_times(card, monkeypatch):
    monkeypatch.setattr(info, "_LENGTH", 8)
    monkeypatch.setattr(info.catalog, "usual_dtypes", lambda device: [torch.float16])
    rows = {row["call"]: row for row in info._choices(CPU)}
    assert rows["packed_attention"]["backend"] == "sdpa"
    assert "torch 1,000 µs, fastformer 2,000 µs" in rows["packed_attention"]["reason"]
    cells = [info._cells({"device": "cuda:0"} | v._asdict()) for v in verdicts.stored(CPU)]
    assert [row[2:] for row in cells] == [["torch", "torch 1,000, fastformer 2,000"]] * 3
