"""The models, against their Hugging Face namesakes."""

import copy
from dataclasses import replace

import pytest
import torch

import fastformer as ff
from fastformer.models import BertConfig, BertModel
from tests.huggingface.models import transformers
from tests.models.berts import SIZES, build
from tests.nn.twins import assert_near, real_tokens

PRETRAINING, SEQUENCE = "BertForPreTraining", "BertForSequenceClassification"
TOKEN = "BertForTokenClassification"
MASKED, CHOICE, SPAN = "BertForMaskedLM", "BertForMultipleChoice", "BertForQuestionAnswering"
KINDS = ("BertModel", PRETRAINING, SEQUENCE, TOKEN, MASKED)


def twins(kind, **changes):
    ours = build(kind, **changes)
    theirs = getattr(transformers, kind)(transformers.BertConfig(**SIZES | changes))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def batch(kind="BertModel", side="right"):
    torch.manual_seed(1)
    real = real_tokens(side) if side else torch.ones(3, 7, dtype=torch.bool)
    ids, types = torch.randint(1, SIZES["vocab_size"], real.shape), torch.randint(2, real.shape)
    chosen = real & (torch.rand(real.shape) < 0.5)
    labels = {
        PRETRAINING: {
            "labels": ids.where(chosen, -100),
            "next_sentence_label": torch.tensor([0, 1, 1]),
        },
        MASKED: {"labels": ids.where(chosen, -100)},
        SEQUENCE: {"labels": torch.tensor([1, 0, 1])},
        TOKEN: {"labels": types.where(chosen, -100)},
    }
    mask = {"attention_mask": real.long()} if side else {}
    return {"input_ids": ids, "token_type_ids": types} | mask | labels.get(kind, {}), real


def assert_same_gradients(ours, theirs, our_loss, their_loss):
    assert_near(our_loss, their_loss)
    (our_loss + their_loss).backward()
    expected = dict(theirs.named_parameters(remove_duplicate=False))
    for name, parameter in ours.named_parameters():
        assert_near(parameter.grad, expected[name].grad)


@pytest.mark.parametrize("side", ["right", None])
@pytest.mark.parametrize("hidden_states", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_results_in_evaluation(kind, hidden_states, side):
    (inputs, real), (ours, theirs) = batch(kind, side), twins(kind)
    actual, expected = (
        m.eval()(**inputs, output_hidden_states=hidden_states) for m in (ours, theirs)
    )
    pairs = [(actual[name], value) for name, value in expected.items() if name != "hidden_states"]
    if hidden_states:
        pairs += zip(actual.hidden_states, expected.hidden_states, strict=True)
        pairs.append((actual.last_hidden_state, expected.hidden_states[-1]))
    for got, wanted in [*pairs, *zip(actual[:2], expected[:2], strict=True)]:
        assert got.shape == wanted.shape
        assert_near(got, wanted * real[..., None] if wanted.dim() == 3 else wanted)


@pytest.mark.parametrize("hidden_states", [False, True])
@pytest.mark.parametrize("side", ["right", None])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_gradients_in_training(kind, side, hidden_states):
    inputs, (ours, theirs) = batch(kind, side)[0], twins(kind)
    with ff.use_backend("cpu"):
        output = ours(**inputs, output_hidden_states=hidden_states)
        assert_same_gradients(ours, theirs, output.loss, theirs(**inputs).loss)
    assert output.prediction_logits is None


@pytest.mark.parametrize("side", ["left", "holes"])
def test_padding_anywhere_keeps_the_positions(side):
    (inputs, real), (ours, theirs) = batch(side=side), twins("BertModel")
    assert_near(ours(**inputs).last_hidden_state[real], theirs(**inputs).last_hidden_state[real])


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "relu", "layer_norm_eps": 0.1},
        {"hidden_act": "gelu_new"},
        {"hidden_act": "silu", "num_hidden_layers": 1},
    ],
)
def test_other_configurations(changes):
    inputs, (ours, theirs) = batch(PRETRAINING)[0], twins(PRETRAINING, **changes)
    assert_same_gradients(ours, theirs, ours(**inputs).loss, theirs(**inputs).loss)


@pytest.mark.parametrize(("count", "shape"), [(1, (3,)), (4, (3, 4))])
def test_regression_and_several_classes(count, shape):
    inputs = batch()[0] | {"labels": torch.rand(shape)}
    ours, theirs = twins(SEQUENCE, num_labels=count)
    assert_same_gradients(ours, theirs, ours(**inputs).loss, theirs(**inputs).loss)


def test_either_pretraining_loss_alone():
    inputs, model = batch(PRETRAINING)[0], build(PRETRAINING)
    masked, order = (model(**inputs | {name: None}) for name in ("next_sentence_label", "labels"))
    assert_near(masked.loss + order.loss, model(**inputs).loss)
    assert order.prediction_logits.shape == (3, 7, SIZES["vocab_size"])


@pytest.mark.parametrize("kind", KINDS[1:])
def test_only_the_tokens_that_count_are_computed(kind):
    (inputs, real), model, rows = batch(kind), build(kind), []
    for layer in model.bert.encoder.layer:
        layer.intermediate.dense.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    with ff.trace() as calls:
        model(**inputs)
    read = {SEQUENCE: 3, TOKEN: real.sum()}.get(kind) or 3 + (inputs["labels"][:, 1:] >= 0).sum()
    assert rows == [real.sum(), read]
    assert any(call.op == "linear_cross_entropy" for call in calls) == (
        kind in (PRETRAINING, MASKED)
    )


def test_hooks_on_projections_apply():
    inputs, (ours, theirs) = batch(PRETRAINING)[0], twins(PRETRAINING)
    for model in (ours, theirs):
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda _, x, y: 1.5 * y)
    assert_same_gradients(ours, theirs, ours(**inputs).loss, theirs(**inputs).loss)


def test_lora_is_applied_and_trained():
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["query", "value", "dense"], "init_lora_weights": False}
    model, inputs = (
        peft.get_peft_model(build(SEQUENCE), peft.LoraConfig(**options)),
        batch(SEQUENCE)[0],
    )
    loss = model(**inputs).loss
    loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora" in name)
    assert_near(model.merge_and_unload()(**inputs).loss, loss)


@pytest.mark.parametrize(
    "rate", ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"]
)
def test_dropout_acts_in_training_only(rate):
    inputs, model = batch()[0], build(SEQUENCE, **{rate: 0.5})
    plain = build(SEQUENCE)(**inputs).logits
    assert not torch.allclose(model(**inputs).logits, plain)
    assert torch.equal(model.eval()(**inputs).logits, plain)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_autocast(kind):
    inputs, model = batch(kind)[0], build(kind)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    assert_near(loss, model(**inputs).loss, 0.02)
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())


def test_a_row_of_padding_leaves_the_others_alone():
    inputs, model = batch()[0], build(SEQUENCE)
    before = model(**inputs).logits
    inputs["attention_mask"][2] = 0
    after = model(**inputs).logits
    assert after.isfinite().all()
    assert_near(after[:2], before[:2])


def test_a_copy_keeps_its_weights_tied():
    model = copy.deepcopy(build(PRETRAINING))
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight


@pytest.mark.parametrize(("name", "count"), [("base", 109_482_240), ("large", 335_141_888)])
def test_presets(name, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in BertModel(BertConfig.preset(name)).parameters()) == count


def test_labels_and_their_number_follow_each_other():
    assert BertConfig(id2label={"0": "a", "1": "b", "2": "c"}).num_labels == 3
    assert replace(BertConfig(), num_labels=3).label2id["LABEL_2"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 100}, "not a multiple"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a positive integer"),
        ({"hidden_act": "mish"}, "hidden_act must be one of .*'mish'"),
        ({"num_labels": 3, "id2label": {0: "a", 1: "b"}}, "keys 0 to 2"),
    ],
)
def test_bad_configurations(changes, message):
    with pytest.raises(ValueError, match=message):
        BertConfig(**changes)


@pytest.mark.parametrize("name", ["input_ids", "attention_mask", "token_type_ids", "labels"])
@pytest.mark.parametrize("kind", [PRETRAINING, TOKEN])
def test_a_wrong_shape_is_named(kind, name):
    inputs = batch(kind)[0]
    with pytest.raises(ValueError, match=f"^{name} must"):
        build(kind)(**inputs | {name: inputs[name][0]})


def test_too_many_positions():
    with pytest.raises(ValueError, match="17 positions, and the model only 16"):
        build()(torch.ones(1, 17, dtype=torch.long))
