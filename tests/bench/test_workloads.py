"""Contenders do the same work, and the check before timing can fail."""

from dataclasses import replace

import pytest
import torch

import fastformer as ff
from fastformer.backends.samples import sample
from fastformer.bench import catalog, runner
from fastformer.bench.attention import Attention
from fastformer.bench.layers import RowWise
from fastformer.bench.workload import OURS

CPU = torch.device("cpu")
BASE = Attention("test", torch.float32, 2, 2, 21, 8)


def row_wise(op, *sizes, **options):
    return RowWise.of(op, sample("test", *sizes, **options), torch.float32)


WITH_DROPOUT = [
    replace(BASE, dropout_p=0.1),
    *(row_wise(op, 40, 24, dropout_p=0.1) for op in ("add_layer_norm", "add_rms_norm")),
    *(row_wise(op, 40, 8, 24, dropout_p=0.1) for op in ("feed_forward", "gated_feed_forward")),
]
EVERY_OP = [
    *WITH_DROPOUT,
    row_wise("linear_cross_entropy", 40, 8, 24, label_smoothing=0.1),
    row_wise("rotary", 40, 2, 8),
]
VARIANTS = [
    *(replace(workload, dropout_p=0) for workload in catalog.checks(torch.float32)),
    replace(BASE, case="causal+padding+bias", causal=True, padded=True, learned_bias=True),
    replace(BASE, case="causal+cross", causal=True, query_length=5),
]


@pytest.mark.parametrize("workload", VARIANTS, ids=lambda w: w.name)
def test_contenders_give_the_same_results(workload):
    ours = workload.contender(OURS, CPU).run()
    assert workload.baselines(CPU)
    for name in workload.baselines(CPU):
        torch.testing.assert_close(workload.contender(name, CPU).run(), ours, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("workload", WITH_DROPOUT, ids=lambda w: w.op)
def test_every_contender_pays_for_dropout(workload):
    for name in (OURS, *workload.baselines(CPU)):
        run = workload.contender(name, CPU).run
        assert not torch.equal(run()[0], run()[0]), name


def test_the_stock_formulas_are_hugging_faces():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    norm = row_wise("add_rms_norm", 5, 24).operands(CPU)
    x, residual, weight = (t.bfloat16() for t in norm.inputs.values())
    theirs = torch.func.functional_call(llama.LlamaRMSNorm(24), {"weight": weight}, residual + x)
    assert torch.equal(norm.formula(x, residual, weight, dropout=lambda t: t), theirs)

    turn = row_wise("rotary", 5, 2, 8).operands(CPU)
    cos, sin = (turn.ours.keywords[name].repeat(1, 1, 2) for name in ("cos", "sin"))
    x = turn.inputs["x"]
    assert torch.equal(turn.formula(x, None), llama.apply_rotary_pos_emb(x, x, cos, sin)[0])


def test_a_forced_torch_kernel_runs_or_refuses():
    dropping = replace(BASE, dropout_p=0.1)
    assert len(dropping.contender("sdpa-math", CPU).run()) == 4
    with pytest.raises(RuntimeError):
        runner.warmed_up(dropping, "sdpa-flash", CPU)


@pytest.mark.parametrize("workload", EVERY_OP, ids=lambda w: w.op)
@pytest.mark.parametrize("fault", ["output", "grad"])
def test_the_check_sees_an_error_of_one_in_a_thousand(workload, fault, monkeypatch):
    right = getattr(ff, workload.op)

    def wrong(*args, **kwargs):
        out = right(*args, **kwargs)
        if isinstance(out, tuple):
            return out
        return out + 1e-3 * (out.detach() if fault == "output" else out - out.detach())

    assert runner.check(workload, CPU).status == "passed"
    monkeypatch.setattr(ff, workload.op, wrong)
    result = runner.check(workload, CPU)
    assert result.status == "failed"
    assert result.remark.startswith(fault)


@pytest.mark.parametrize("workload", WITH_DROPOUT, ids=lambda w: w.op)
def test_the_check_sees_dropout_left_out(workload, monkeypatch):
    right = getattr(ff, workload.op)
    monkeypatch.setattr(ff, workload.op, lambda *a, **k: right(*a, **k | {"dropout_p": 0}))
    assert "drop rate" in [c.quantity for c in workload.check(CPU).comparisons if not c.passed]


def test_operation_counts():
    full = Attention("test", torch.float32, 4, 12, 512, 64)
    assert full.flops == 14 * 4 * 12 * 512 * 512 * 64
    assert replace(full, causal=True).flops == full.flops / 2
    assert replace(full, padded=True).flops == full.flops * 0.625
    assert replace(full, query_length=1, trains=False).flops == 4 * 4 * 12 * 512 * 64


def test_the_oracle_gives_up_heads_before_length():
    assert BASE.affordable() is BASE
    assert Attention("test", torch.float32, 8, 8, 2048, 64).affordable().size == "1x4x2048x64"
    assert Attention("test", torch.float32, 1, 2, 16384, 64).affordable().size == "1x1x4096x64"
