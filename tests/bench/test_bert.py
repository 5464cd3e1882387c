import sys
from dataclasses import replace

import pytest
import torch

import fastformer as ff
from fastformer.bench import bert, runner
from fastformer.bench.bert import BertFineTuning, BertPreTraining, BertShape, BertStep
from fastformer.bench.lengths import fitted_sentence_lengths
from fastformer.bench.steps import COMPILED, STOCK
from fastformer.bench.workload import OURS

CPU = torch.device("cpu")
TINY = BertShape(layers=2, width=16, heads=2, vocabulary=50)
FULL = BertStep("full", torch.float32, 2, 16, model=TINY)
SENTENCES = BertStep(
    "sentences", torch.float32, 4, sentences=fitted_sentence_lengths(99), model=TINY
)
FINE_TUNING = BertFineTuning("own", torch.float32, 4, sentences=SENTENCES.sentences, model=TINY)
PRE_TRAINING = BertPreTraining("pre-training", torch.float32, 2, 20, model=TINY)

pytestmark = pytest.mark.skipif(FULL.obstacle() is not None, reason="needs transformers")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "step",
    [FULL, replace(FULL, case="padding", padded=True), SENTENCES, FINE_TUNING, PRE_TRAINING],
    ids=lambda w: w.case,
)
def test_our_step_matches_the_stock_one(step, dtype):
    result = runner.check(replace(step, dtype=dtype), CPU)
    assert result.status == "passed", result.remark
    assert result.backends == ["cpu"]


def test_the_check_sees_padding_attended_to(monkeypatch):
    def ignore_mask(model, skip_padding):
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
        )
        return model

    monkeypatch.setattr(ff, "accelerate", ignore_mask)
    assert runner.check(SENTENCES, CPU).status == "failed"


def test_only_our_contender_runs_our_kernels_and_it_packs():
    ops = {}
    for name in (OURS, STOCK, bert.SORTED):
        with ff.trace() as calls:
            SENTENCES.contender(name, CPU).run()
        ops[name] = [call.op for call in calls]
    assert ops[OURS].count("packed_attention") == 3 * TINY.layers
    assert ops[STOCK] == ops[bert.SORTED] == []


def test_our_own_model_meets_the_accelerated_and_the_stock_one():
    assert type(FINE_TUNING.build(OURS, CPU)) is ff.models.BertForSequenceClassification
    result = runner.benchmark(FINE_TUNING, CPU, seconds=0)
    assert list(result.measurements) == [OURS, bert.ACCELERATED, STOCK]
    for name, packed_calls in ((bert.ACCELERATED, 3 * TINY.layers), (STOCK, 0)):
        with ff.trace() as calls:
            FINE_TUNING.contender(name, CPU).run()
        assert [call.op for call in calls].count("packed_attention") == packed_calls


def test_pre_training_labels_15_percent_of_unpadded_rows():
    (inputs,) = PRE_TRAINING.inputs(OURS)
    assert set(inputs) == {"input_ids", "token_type_ids", "labels", "next_sentence_label"}
    assert (inputs["labels"] != -100).sum(1).tolist() == [3, 3]


def test_the_check_takes_the_path_that_training_takes():
    with ff.trace() as calls:
        PRE_TRAINING.check(CPU)
    assert "linear_cross_entropy" in [call.op for call in calls]


def test_work_that_a_model_skips_is_not_counted():
    width, layer = TINY.width, 72 * 16 * TINY.width**2 + 14 * 16**2 * TINY.width
    assert FULL.flops == 2 * 2 * layer
    at_first_token = (60 + 12 * 16) * width**2 + 14 * 16 * width
    own = BertFineTuning("full", torch.float32, 2, 16, model=TINY)
    assert own.flops == 2 * (layer + at_first_token)


def test_a_step_trains_with_dropout(monkeypatch):
    models = []
    monkeypatch.setattr(ff, "accelerate", lambda model, **_: models.append(model) or model)
    contender = FULL.contender(OURS, CPU)
    before = models[0].classifier.weight.clone()
    contender.run()
    assert models[0].training
    assert (
        models[0].config.hidden_dropout_prob == models[0].config.attention_probs_dropout_prob == 0.1
    )
    assert not torch.equal(models[0].classifier.weight, before)


def test_a_compiler_that_fails_costs_only_its_own_row(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no C++ compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", refuse)
    result = runner.benchmark(SENTENCES, CPU, seconds=0)
    assert result.unavailable == {COMPILED: "no C++ compiler"}
    assert list(result.measurements) == [OURS, STOCK, bert.SORTED]


def test_steps_say_that_they_need_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "fastformer[huggingface]" in FULL.obstacle()
