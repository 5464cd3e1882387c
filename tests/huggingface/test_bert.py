import copy
import inspect
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastformer as ff
from tests.huggingface.models import (
    BERT_FAMILY,
    WIDTH,
    batch,
    build,
    enable_checkpointing,
    masked_batch,
    transformers,
)
from tests.nn.twins import (
    accelerated,
    assert_near,
    assert_same_gradients,
    assert_train_alike,
    assert_twins,
    ops,
)

FUSED = {"attention": 2, "add_layer_norm": 4, "feed_forward": 2}
PACKED = {"packed_attention": 2, "add_layer_norm": 4, "feed_forward": 2}
BOTH_LAYOUTS = ("bert", "distilbert")


def at_real_positions(side="right", **options):
    inputs, real = batch(side)
    return lambda model: model(**inputs, **options)[0][real]


@pytest.mark.parametrize("kind", BERT_FAMILY)
def test_every_position_matches(kind):
    stock, (inputs, _) = build(kind), batch("holes")
    assert assert_twins(accelerated(stock), stock, lambda m: m(**inputs)[0]) == FUSED


@pytest.mark.parametrize(
    "activation", ["relu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu", "swish", "mish"]
)
def test_activations(activation):
    stock = build("bert", hidden_act=activation)
    counts = assert_twins(accelerated(stock), stock, at_real_positions())
    assert counts["feed_forward"] == (0 if activation == "mish" else 2)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("kind", BOTH_LAYOUTS)
def test_a_chunked_feed_forward_net(kind, skip_padding):
    stock = build(kind, chunk_size_feed_forward=7)
    assert_twins(accelerated(stock, skip_padding=skip_padding), stock, at_real_positions())


def test_a_decoder_with_cross_attention_and_a_cache():
    stock = build("bert", "ForCausalLM", is_decoder=True, add_cross_attention=True)
    fused, (inputs, real) = accelerated(stock, skip_padding=True), batch("left")
    inputs["encoder_hidden_states"] = torch.randn(3, 4, WIDTH)
    inputs["encoder_attention_mask"] = torch.ones(3, 4).tril()
    counts = assert_twins(fused, stock, lambda m: m(**inputs, use_cache=False).logits[real])
    assert counts == {"attention": 4, "add_layer_norm": 6, "feed_forward": 2}
    del inputs["encoder_hidden_states"], inputs["encoder_attention_mask"]
    ours, theirs = ff.accelerate(fused).eval(), stock.eval()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_near(*(torch.stack(m.generate(**inputs, **options).logits) for m in (ours, theirs)))


@pytest.mark.parametrize("kind", BOTH_LAYOUTS)
def test_each_dropout_keeps_its_place(kind):
    stock = build(kind)
    for dropout in [m for m in stock.modules() if isinstance(m, nn.Dropout)][1:]:
        dropout.p = 1.0  # the one rate at which all generators agree
        assert_twins(accelerated(stock, skip_padding=True), stock, at_real_positions())
        dropout.p = 0.0


class TestSkipPadding:
    @pytest.mark.parametrize("side", ["right", "left", "holes"])
    @pytest.mark.parametrize("kind", BERT_FAMILY)
    def test_real_and_first_positions_match_and_the_rest_are_zero(self, kind, side):
        stock, (inputs, real) = build(kind), batch(side)
        fused, kept = accelerated(stock, skip_padding=True), real | (torch.arange(7) == 0)
        counts = assert_twins(fused, stock, lambda m: m(**inputs)[0][kept])
        assert counts == (PACKED if side == "right" else FUSED)
        assert not fused(**inputs).last_hidden_state[~kept].any()

    @pytest.mark.parametrize("asked_by", ["argument", "config"])
    @pytest.mark.parametrize("kind", BOTH_LAYOUTS)
    def test_hidden_states_and_attentions_come_back_padded(self, kind, asked_by, tmp_path):
        flags = {"output_hidden_states": True, "output_attentions": True}
        stock, (inputs, real) = build(kind, **flags if asked_by == "config" else {}), batch()
        fused = accelerated(stock, skip_padding=True)
        ours, theirs = (
            m(**inputs, **flags if asked_by == "argument" else {}) for m in (fused, stock)
        )
        assert_near(
            torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states) * real[..., None]
        )
        assert_near(
            torch.stack(ours.attentions), torch.stack(theirs.attentions) * real[:, None, :, None]
        )
        fused.save_pretrained(tmp_path)

    def test_recording_outputs_once_does_not_turn_fusion_off(self):
        stock = build("bert")
        fused = accelerated(stock, skip_padding=True)
        picked = fused(**batch()[0], output_hidden_states=[1], output_attentions=True).hidden_states
        expected = stock(**batch()[0], output_hidden_states=[1]).hidden_states
        shapes = [[getattr(h, "shape", None) for h in states] for states in (picked, expected)]
        assert shapes[0] == shapes[1]
        assert set(shapes[0]) - {None} == {(3, 7, WIDTH)}  # older releases keep every layer's
        assert assert_twins(fused, stock, at_real_positions()) == PACKED

    def test_without_a_mask_nothing_is_packed(self):
        stock, ids = build("bert"), batch()[0]["input_ids"]
        assert (
            assert_twins(accelerated(stock, skip_padding=True), stock, lambda m: m(ids)[0]) == FUSED
        )

    def test_a_mask_that_does_more_than_pad_is_obeyed(self):
        stock, ids = build("bert"), batch()[0]["input_ids"]
        mask = torch.full((3, 1, 7, 7), torch.finfo().min).triu(2)
        with pytest.warns(UserWarning, match="does more than remove padding"):
            assert_twins(accelerated(stock, skip_padding=True), stock, lambda m: m(ids, mask)[0])

    def test_autocast_is_as_accurate_as_the_stock_models(self):
        stock, run = build("bert"), at_real_positions()
        exact = run(stock)
        with torch.autocast("cpu"):
            ours, theirs = run(accelerated(stock, skip_padding=True)), run(stock)
        assert ours.dtype == theirs.dtype
        assert 0 < (ours - exact).norm() <= 2 * (theirs - exact).norm()


class TestSkipLogits:
    @pytest.mark.parametrize("kind", BERT_FAMILY)
    def test_loss_and_gradients_match(self, kind):
        stock, inputs = build(kind, "ForMaskedLM"), masked_batch()
        fused = accelerated(stock, skip_logits=True, skip_padding=True)
        counts = assert_twins(fused, stock, lambda m: m(**inputs).loss)
        assert counts == PACKED | {"linear_cross_entropy": 1}
        outputs = fused(**inputs, output_hidden_states=True)
        assert outputs.logits is None
        assert len(outputs.hidden_states) == 3
        assert inspect.signature(fused.forward) == inspect.signature(stock.forward)

    def test_pretraining_adds_the_sentence_loss(self):
        stock = build("bert", "ForPreTraining")
        inputs = masked_batch() | {"next_sentence_label": torch.tensor([0, 1, 1])}
        fused = accelerated(stock, skip_logits=True)
        assert assert_twins(fused, stock, lambda m: m(**inputs).loss)["linear_cross_entropy"] == 1
        ours, theirs = fused(**inputs), stock(**inputs)
        assert ours.prediction_logits is None
        assert_near(ours.seq_relationship_logits, theirs.seq_relationship_logits)

    def test_positional_labels_and_tuples(self):
        stock, inputs = build("distilbert", "ForMaskedLM"), masked_batch()
        args = inputs["input_ids"], inputs["attention_mask"], None, inputs["labels"]
        (loss,) = accelerated(stock, skip_logits=True)(*args, return_dict=False)
        assert_near(loss, stock(*args).loss)

    @pytest.mark.parametrize("case", ["eval", "no labels", "hooked decoder", "flag taken back"])
    def test_logits_come_back_otherwise(self, case):
        stock, inputs = build("bert", "ForMaskedLM"), masked_batch()
        fused = accelerated(stock, skip_logits=True)
        if case == "no labels":
            del inputs["labels"]
        elif case == "flag taken back":
            ff.accelerate(fused)
        for model in (fused, stock):
            model.train(case != "eval")
            if case == "hooked decoder":
                model.get_output_embeddings().register_forward_hook(lambda *call: 2 * call[2])
        assert assert_twins(fused, stock, lambda m: m(**inputs).logits) == FUSED

    def test_wrong_labels_are_named(self):
        fused = accelerated(build("bert", "ForMaskedLM"), skip_logits=True)
        with pytest.raises(ValueError, match=r"labels must have shape \[3, 7\]"):
            fused(**batch()[0], labels=torch.zeros(3, dtype=torch.int64))


@pytest.mark.parametrize("name", ["attention.self.key", "intermediate", "output", "output.dense"])
def test_hooks_are_applied_and_see_packed_tokens(name):
    stock, rows = build("bert"), []
    fused = accelerated(stock, skip_padding=True)

    def hook(module, args, out):
        rows.append(out.shape[:-1])
        return out.tanh()

    for model in (fused, stock):
        model.encoder.layer[0].get_submodule(name).register_forward_hook(hook)
    assert assert_twins(fused, stock, at_real_positions())["packed_attention"] == 2
    assert rows == [(1, 15), (3, 7)]


@pytest.mark.parametrize("order", ["accelerate first", "peft first"])
@pytest.mark.parametrize("kind", BOTH_LAYOUTS)
def test_lora_through_peft(kind, order):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    if order == "peft first":
        fused = ff.accelerate(adapted(build(kind)), skip_padding=True)
    else:
        fused = adapted(ff.accelerate(build(kind), skip_padding=True))
    stock, run = adapted(build(kind)), at_real_positions()
    assert assert_twins(fused, stock, run) == PACKED
    with ff.trace() as calls:
        assert_near(run(fused.merge_and_unload()), run(stock))
    assert ops(calls) == PACKED


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor")
def test_quantised_projections_are_called():
    stock, run = build("bert").eval(), at_real_positions()
    fused, stock = (
        torch.ao.quantization.quantize_dynamic(m, {nn.Linear}) for m in (accelerated(stock), stock)
    )
    with ff.trace() as calls:
        assert_near(run(fused), run(stock), 1e-2)  # a value may round to the next integer
    assert ops(calls) == {"attention": 2, "add_layer_norm": 4}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", BOTH_LAYOUTS)
def test_checkpointing_recomputes_the_same_dropout(kind, reentrant):
    plain = ff.accelerate(build(kind, dropout=0.2), skip_padding=True)
    checkpointed, run = copy.deepcopy(plain), at_real_positions(output_hidden_states=True)
    enable_checkpointing(checkpointed, reentrant)
    for model, passes in ((plain, 1), (checkpointed, 2)):
        torch.manual_seed(0)
        with ff.trace() as calls:
            run(model).sin().sum().backward()
        assert ops(calls)["packed_attention"] == 2 * passes
    assert_same_gradients(checkpointed, plain)


@pytest.mark.parametrize("order", ["accelerate first", "peft first"])
def test_a_saved_adapter_names_the_stock_class(order, tmp_path):
    peft = pytest.importorskip("peft")
    model, inputs = build("bert", "ForMaskedLM"), masked_batch()
    if order == "accelerate first":
        ff.accelerate(model, skip_logits=True)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    ff.accelerate(model, skip_logits=True).save_pretrained(tmp_path, save_embedding_layers=False)
    assert "fastformer" not in (tmp_path / "adapter_config.json").read_text()
    loaded = peft.PeftModel.from_pretrained(build("bert", "ForMaskedLM"), tmp_path)
    assert model(**inputs).logits is None
    assert_near(model(**inputs).loss, loaded(**inputs).loss)


class TestSubclasses:
    def test_a_layer_with_its_own_forward_is_left_alone(self):
        stock = build("bert")

        class Doubled(type(stock.encoder.layer[0])):
            def forward(self, *args, **kwargs):
                return 2 * super().forward(*args, **kwargs)

        stock.encoder.layer[0].__class__ = Doubled
        fused = accelerated(stock, skip_padding=True)
        assert type(fused.encoder.layer[0]) is Doubled
        assert assert_twins(fused, stock, at_real_positions())["packed_attention"] == 2

    def test_custom_attention_keeps_its_additive_mask(self, monkeypatch):
        monkeypatch.setattr("fastformer.nn.chains.FEWEST_ELEMENTS", 0)
        stock = build("bert")

        class Pooling(type(stock.encoder.layer[0].attention.self)):
            def forward(self, hidden_states, attention_mask=None, **kwargs):
                scores = hidden_states @ hidden_states.mT / WIDTH + attention_mask[:, 0]
                return scores.softmax(-1) @ hidden_states, None

        stock.encoder.layer[0].attention.self.__class__ = Pooling
        assert assert_twins(accelerated(stock), stock, at_real_positions())["feed_forward"] == 2

    def test_a_users_head_on_a_stock_body(self):
        class Head(transformers.PreTrainedModel):
            def __init__(self, body):
                super().__init__(body.config)
                self.body = body

            def forward(self, **inputs):
                return self.body(**inputs)

        stock = Head(build("bert"))
        fused = accelerated(stock, skip_padding=True)
        assert assert_twins(fused, stock, at_real_positions()) == PACKED


def test_a_swap_that_fails_leaves_the_model_as_it_was():
    class Sealed(nn.MultiheadAttention):
        def __init_subclass__(cls):
            raise TypeError("no subclasses")

    model = nn.ModuleList([build("bert", "ForMaskedLM"), Sealed(8, 2)])

    def state():
        return [(type(module), set(vars(module))) for module in model.modules()]

    before = state()
    with pytest.raises(TypeError, match="no subclasses"):
        ff.accelerate(model, skip_padding=True, skip_logits=True)
    assert state() == before
    assert model[0].config._attn_implementation == "eager"


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_second_call_and_a_deep_copy_change_nothing():
    stock, inputs = build("bert", "ForMaskedLM"), masked_batch()
    flags = {"skip_padding": True, "skip_logits": True}
    once = accelerated(stock, **flags)
    twice = accelerated(once, **flags)
    assert list(map(type, twice.modules())) == list(map(type, once.modules()))
    counts = assert_twins(twice, stock, lambda m: m(**inputs).loss)
    assert counts == PACKED | {"linear_cross_entropy": 1}


def test_a_fresh_process_loads_checkpoints_without_fastformer_and_pickles_with_it(tmp_path):
    fused = ff.accelerate(build("bert", "ForMaskedLM"), skip_padding=True, skip_logits=True)
    decoder, inputs = ff.accelerate(build("gpt2", "ForCausalLM")), masked_batch()
    fused.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "BertForMaskedLM"
    ]
    for name, model in (("decoder", decoder), ("fused", fused), ("inputs", inputs)):
        torch.save(model, tmp_path / name)
    script = """
import sys, torch, transformers
inputs = torch.load("inputs")
losses = [transformers.AutoModelForMaskedLM.from_pretrained(".")(**inputs).loss]
assert "fastformer" not in sys.modules
for name in ("decoder", "fused"):
    outputs = torch.load(name, weights_only=False)(**inputs)
    losses.append(outputs.loss)
assert outputs.logits is None
torch.save(torch.stack(losses), "losses")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    expected = torch.stack([model(**inputs).loss for model in (fused, decoder, fused)])
    assert_near(torch.load(tmp_path / "losses"), expected)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("kind", BOTH_LAYOUTS)
def test_thirty_steps_side_by_side(kind, skip):
    counts = assert_train_alike(
        build(kind, "ForMaskedLM"),
        lambda model: model(**masked_batch()).loss,
        skip_padding=skip,
        skip_logits=skip,
    )
    per_step = PACKED | {"linear_cross_entropy": 1} if skip else FUSED
    assert counts == {op: 30 * count for op, count in per_step.items()}


def test_the_trainer_trains_and_evaluates_alike(tmp_path):
    pytest.importorskip("accelerate")
    stock, columns = build("bert", "ForMaskedLM"), masked_batch()
    fused = accelerated(stock, skip_padding=True, skip_logits=True)
    rows = [{name: column[i] for name, column in columns.items()} | {"unused": i} for i in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, optim="sgd", learning_rate=0.1, use_cpu=True, disable_tqdm=True
    )
    predictions = []
    with ff.trace() as calls:
        for model in (fused, stock):
            trainer = transformers.Trainer(model, arguments, train_dataset=rows)
            trainer.train()
            predictions.append(torch.tensor(trainer.predict(rows).predictions))
    assert ops(calls)["linear_cross_entropy"] == 3
    assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)
    assert_near(*(logits[columns["attention_mask"].bool()] for logits in predictions))


@pytest.mark.parametrize("skip", [False, True])
def test_compiles_as_one_graph(monkeypatch, skip):
    # As if no eager call had come first
    monkeypatch.setattr("fastformer.huggingface.layers._CHUNKS._variants", {})
    stock, inputs = build("bert", "ForMaskedLM", num_hidden_layers=1), masked_batch()
    fused = accelerated(stock, skip_padding=skip, skip_logits=skip)
    states = []
    fused.bert.register_forward_hook(lambda module, args, out: states.append(out[0]))
    fused.compile(fullgraph=True, backend="aot_eager")
    counts = assert_twins(fused, stock, lambda m: m(**inputs).loss)
    assert counts["feed_forward"] == 1
    assert counts["linear_cross_entropy"] == skip
    assert states[0][1, 3:].any() != skip  # padding
