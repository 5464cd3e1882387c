"""`skip_logits` beyond the BERT family, whose cases are in test_bert.py."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from fastformer.huggingface.deferred_logits import DeferredLogits, Head
from tests.huggingface.models import VOCABULARY, WIDTH, build, masked_batch, transformers
from tests.nn.twins import accelerated, assert_near, assert_twins

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps its own attention")
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
HEADS = {
    "shifted labels": ("llama", "ForCausalLM", {}),
    "tied weights": ("gpt2", "ForCausalLM", {}),
    "a factor": ("cohere", "ForCausalLM", GROUPED | {"logit_scale": 0.3}),
    "a divisor": ("granite", "ForCausalLM", GROUPED | {"logits_scaling": 4.0}),
    "a soft cap": ("gemma2", "ForCausalLM", {"final_logit_softcapping": 0.7}),
    "a second loss": ("gpt_oss", "ForCausalLM", {"output_router_logits": True}),
    "scaled states": ("t5", "ForSeq2SeqLM", {}),
    "a bias of the model's": ("bart", "ForSeq2SeqLM", {}),
    "a transform": ("electra", "ForMaskedLM", {"embedding_size": 16}),
    "labelled rows alone": ("modernbert", "ForMaskedLM", {"sparse_prediction": True}),
    "eager attention": ("deberta-v2", "ForMaskedLM", {}),
}


def twins(kind="llama", head="ForCausalLM", settings=None):
    stock = build(kind, head, **settings or {})
    if kind == "bart":
        stock.final_logits_bias.normal_()
    return accelerated(stock, skip_logits=True), stock


def assert_skipped(fused, stock, **more):
    inputs = masked_batch() | more
    assert assert_twins(fused, stock, lambda m: m(**inputs).loss)["linear_cross_entropy"] == 1
    ours, theirs = fused(**inputs), stock(**inputs)
    assert ours.logits is None
    assert list(ours) == [name for name in theirs if name != "logits"]


def assert_kept(fused, stock, reason):
    inputs = masked_batch()
    with pytest.warns(UserWarning, match=f"logits are kept: .*{reason}"):
        counts = assert_twins(fused, stock, lambda m: (out := m(**inputs)).loss + out.logits.mean())
    assert not counts["linear_cross_entropy"]


@pytest.mark.filterwarnings("error:skip_logits")
@pytest.mark.parametrize("case", HEADS)
def test_loss_and_gradients_match(case):
    assert_skipped(*twins(*HEADS[case]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": torch.arange(21).view(3, 7)},
        {"ignore_index": 5, "labels": torch.arange(21).view(3, 7) % 6},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_of_the_loss(arguments):
    assert_skipped(*twins(), **arguments)


def test_a_frozen_head_under_lora():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    assert_skipped(*map(adapted, twins()))


def test_a_model_within_a_model():
    decoder = build("bert", "ForCausalLM", is_decoder=True, add_cross_attention=True)
    stock = transformers.EncoderDecoderModel(encoder=build("bert"), decoder=decoder).train()
    stock.config.decoder_start_token_id, stock.config.pad_token_id = 1, 0
    assert_skipped(accelerated(stock, skip_logits=True), stock)


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_half_precision_gives_the_stock_dtype(kind):
    fused, stock = twins(kind, "ForSeq2SeqLM" if kind == "bart" else "ForCausalLM")
    inputs = masked_batch()
    exact = stock(**inputs).loss
    with torch.autocast("cpu"):
        assert fused(**inputs).loss.dtype == stock(**inputs).loss.dtype
    ours, theirs = (model.bfloat16()(**inputs).loss for model in (fused, stock))
    assert ours.dtype == theirs.dtype
    assert_near(ours.float(), exact, 2e-2)
    assert kind == "bart" or ours != ours.bfloat16()


@pytest.mark.parametrize("case", ["a soft cap", "a bias of the model's"])
def test_compiles_as_one_graph(case):
    kind, head, settings = HEADS[case]
    layers = ["encoder_layers", "decoder_layers"] if kind == "bart" else ["num_hidden_layers"]
    fused, stock = twins(kind, head, settings | dict.fromkeys(layers, 1) | {"use_cache": False})
    for model in (fused, stock):
        model.base_model.eval()  # BART draws whether to drop each layer
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_skipped(fused, stock)
    assert transformers.models.bart.modeling_bart.CrossEntropyLoss is nn.CrossEntropyLoss


class TestLogitsAreKept:
    def test_for_a_loss_that_reads_them_itself(self):
        sizes = {"num_hidden_layers": 1, "z_loss_coefficient": 0.1, "attn_layer_indices": [0]}
        stock = build("bamba", "ForCausalLM", mamba_n_heads=4, use_cache=False, **GROUPED | sizes)
        inputs = masked_batch()
        with pytest.warns(UserWarning, match="the loss of BambaForCausalLM needs them"):
            assert_twins(accelerated(stock, skip_logits=True), stock, lambda m: m(**inputs).loss)

    def test_for_the_users_loss_function(self):
        models = twins()
        for model in models:
            model.loss_function = lambda logits, **_: logits.square().mean()
        assert_kept(*models, "loss function has been replaced")

    def test_for_another_librarys_cross_entropy(self, monkeypatch):
        monkeypatch.setattr(F, "cross_entropy", lambda logits, *_, **__: logits.square().mean())
        assert_kept(*twins(), "loss function has been replaced")

    @pytest.mark.parametrize("path", ["cls", "cls.predictions.decoder"])
    def test_for_a_hook(self, path):
        models = twins("bert", "ForMaskedLM")
        for model in models:
            model.get_submodule(path).register_forward_hook(lambda *call: call[2].tanh())
        assert_kept(*models, "hooked")

    def test_for_a_subclass_with_its_own_forward(self):
        class Mine(transformers.LlamaForCausalLM):
            def forward(self, labels, **inputs):
                return super().forward(labels=labels, **inputs).logits

        stock, inputs = build("llama", "ForCausalLM"), masked_batch()
        stock.__class__ = Mine
        with pytest.warns(UserWarning, match="skip_logits has no effect"):
            fused = accelerated(stock, skip_logits=True)
        assert_twins(fused, stock, lambda m: m(**inputs)[:, 0])


def test_a_failed_call_leaves_the_head_as_it_was():
    fused, _ = twins()
    with pytest.raises(IndexError, match="out of bounds"):
        fused(**masked_batch() | {"labels": torch.full((3, 7), VOCABULARY)})
    assert "forward" not in vars(fused.lm_head)


def in_place(logits):
    logits[..., 3] = -9.0
    logits *= 2
    return logits


@pytest.mark.parametrize(
    ("steps", "fused"),
    [
        (lambda z: z[:, :-1, :].contiguous().float(), True),
        (lambda z: z[torch.tensor([[True, False, True]] * 2)], True),
        (lambda z: 3 * (z + torch.arange(VOCABULARY) / 9) / 2, True),
        (lambda z: torch.tanh(z * 2) * 5, True),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: z * 2 + torch.ones(VOCABULARY), False),
        (lambda z: z * -1, False),
        (lambda z: z[..., torch.arange(VOCABULARY).flip(0)], False),
        (lambda z: torch.cat([z, z]) - z.mean(), False),
        (lambda z: z.double(), False),
        (in_place, False),
    ],
)
def test_each_step_keeps_its_meaning(steps, fused):
    projection, states = nn.Linear(WIDTH, VOCABULARY), torch.randn(2, 3, WIDTH)

    def loss(logits):
        rows = steps(logits).view(-1, VOCABULARY)
        return F.cross_entropy(rows, torch.arange(rows.size(0)), label_smoothing=0.1)

    head = Head(projection, states)
    assert isinstance(head.defer(), DeferredLogits)
    with ff.trace() as calls:
        assert_near(loss(head.defer()), loss(projection(states)))
    assert (len(calls), head.gave_logits) == (fused, not fused)
