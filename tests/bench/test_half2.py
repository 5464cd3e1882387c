"""The P100's rows, with the emulator for the card."""

import pytest
import torch

from fastformer.backends.cuda import launch, matmul
from fastformer.bench import half2, runner
from fastformer.bench.bert import BertShape
from fastformer.bench.steps import STOCK
from tests.backends.cuda.conftest import emulate  # noqa: F401

CPU, GPU, HALF = torch.device("cpu"), torch.device("cuda:0"), torch.float16


@pytest.mark.parametrize(("card", "dtype"), [(60, HALF), (60, torch.float32), (61, HALF)], ids=str)
def test_only_a_p100_has_them(monkeypatch, card, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(launch, "architecture", lambda _: card)
    monkeypatch.setattr("fastformer.backends.cuda.backend._missing_tool", lambda _: None)
    rows = [*half2.workloads(GPU, dtype, quick=False), *half2.checks(GPU, dtype)]
    wanted = {"matmul/forward/fp16/8192x3072x768", "bert_step/best-precision/fp16/16x512"}
    names = {row.name for row in rows}
    assert wanted <= names if (card, dtype) == (60, HALF) else not names
    assert len(names) == len(rows)


@pytest.mark.usefixtures("emulate")
def test_the_product_is_checked_and_then_timed_beside_both_precisions(monkeypatch):
    row = half2.Product("weight-gradient", HALF, 128, 128, 136)
    result = runner.check(row, CPU)
    assert (result.status, result.backends) == ("passed", ["cuda"])
    dtypes = {name: row.contender(name, CPU).run()[0].dtype for name in row.baselines(CPU)}
    assert dtypes == {"cublas-fp32": torch.float32, "cublas-fp16": HALF}
    monkeypatch.setattr(matmul, "multiply", lambda a, b, out: out.zero_())
    assert runner.check(row, CPU).status == "failed"


def test_the_step_has_stock_in_both_precisions(monkeypatch):
    pytest.importorskip("transformers")
    row, seen = half2.BestPrecisionStep("", HALF, 1, 4, model=BertShape(1, 8, 1, 9)), []

    def loss(_, model, inputs):
        seen.append(torch.is_autocast_enabled("cpu"))
        return model(**inputs).loss

    monkeypatch.setattr(half2.BestPrecisionStep, "loss", loss)
    monkeypatch.setattr(half2.BestPrecisionStep, "_stock_attention", lambda *_: "sdpa")
    for name in row.baselines(CPU):
        row.contender(name, CPU).run()
    assert (row.baselines(CPU)[0], seen) == (STOCK, [True, False])
