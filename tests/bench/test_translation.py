from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.bench import runner, tables, timing
from fastformer.bench.lengths import fitted_pair_lengths
from fastformer.bench.steps import STOCK
from fastformer.bench.translation import UNCACHED, BeamSearch, TransformerStep
from fastformer.bench.workload import OURS
from fastformer.models import Transformer, TransformerConfig
from fastformer.models.transformer import cache

CPU = torch.device("cpu")
SIZES = {"d_model": 16, "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 2}
TINY = TransformerConfig(vocab_size=50, dim_feedforward=32, **SIZES)
STEP = TransformerStep("random", torch.float32, 4, fitted_pair_lengths(40), config=TINY)
UNPADDED = replace(STEP, case="unpadded", pairs=((7, 5),) * 4)
SEARCH = BeamSearch("search", torch.float32, 4, STEP.pairs, config=TINY, beams=3, new_tokens=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("workload", [STEP, UNPADDED, SEARCH], ids=lambda w: w.case)
def test_ours_matches_the_twin(workload, dtype):
    result = runner.check(replace(workload, dtype=dtype), CPU)
    assert result.status == "passed", result.remark
    assert result.backends == ["cpu"]


def test_away_from_relus_kink_the_twin_needs_none_of_its_allowance():
    _, gradient = STEP.check(CPU).comparisons
    assert gradient.error < 1e-5


@pytest.mark.parametrize(
    "fault", [{"attention_mask": None}, {"label_smoothing": 0.0}], ids=lambda f: next(iter(f))
)
def test_the_check_of_a_step_sees_a_fault(monkeypatch, fault):
    right = Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda model, **k: right(model, **k | fault))
    assert runner.check(STEP, CPU).status == "failed"


def test_the_check_of_a_search_sees_a_cache_that_does_not_follow_the_beams(monkeypatch):
    right = cache._History.select
    monkeypatch.setattr(cache._History, "select", lambda history, rows: right(history, rows * 0))
    assert runner.check(SEARCH, CPU).remark.startswith("logits")


def test_the_check_of_a_search_covers_what_is_timed(monkeypatch):
    right = Transformer.generate
    monkeypatch.setattr(Transformer, "generate", lambda *a, **k: right(*a, **k).flip(1))
    assert runner.check(SEARCH, CPU).remark.startswith("tokens")


def test_the_twin_has_our_size_and_drops_only_where_we_do(monkeypatch):
    ours, twin = (STEP.build(name, CPU) for name in (OURS, STOCK))
    assert sum(p.numel() for p in twin.parameters()) == sum(p.numel() for p in ours.parameters())
    assert {m.dropout for m in twin.modules() if isinstance(m, torch.nn.MultiheadAttention)} == {0}

    drops = []
    monkeypatch.setattr(F, "dropout", lambda x, p, on, _: drops.append((x.size(-1), p * on)) or x)
    STEP.contender(STOCK, CPU).run()
    embeddings, sub_layers = 2, 1 * 2 + 2 * 3
    assert [drop for drop in drops if drop[1]] == [(16, 0.1)] * (embeddings + sub_layers)


@pytest.mark.parametrize("workload", [STEP, SEARCH], ids=lambda w: w.case)
def test_the_twin_runs_none_of_our_ops(workload):
    (baseline,) = workload.baselines(CPU)
    with ff.trace() as calls:
        workload.contender(baseline, CPU).run()
    assert calls == []


def test_both_searches_give_the_same_full_length_outputs():
    (ours,), (stock,) = (SEARCH.contender(name, CPU).run() for name in (OURS, UNCACHED))
    assert ours.shape == (4, 1 + 5)
    assert ours[:, 1:].min() > TINY.eos_token_id
    assert torch.equal(ours, stock)


def test_throughput_counts_the_real_tokens_of_both_sides(monkeypatch):
    monkeypatch.setattr(timing, "time_in_turn", lambda *_: {OURS: [0.25], STOCK: [2]})
    step = replace(STEP, batch=2, pairs=((7, 5), (3, 10)))
    text = tables.benchmark_text({"versions": {}}, [runner.benchmark(step, CPU, seconds=0)])
    assert f"{step.name}, real tokens a second: fastformer 100, stock 12.5\n" in text


def test_the_papers_step():
    paper = TransformerStep.of_the_paper(torch.float32)
    assert [sum(side) for side in paper.lengths] == [3125, 3125]
    with torch.device("meta"):
        matrices = sum(p.numel() for p in Transformer(paper.config).parameters() if p.dim() > 1)
    assert matrices == pytest.approx(63e6, rel=0.01)
    attention = 14 * 125 * 6 * 25 * 25 * 512 * (1 + 0.5 + 1)
    assert paper.flops == 6 * 3125 * matrices + attention
