import copy
import importlib

import pytest
import torch

import fastformer as ff
from fastformer.blocks import layout
from tests.huggingface.models import VOCABULARY, batch, build, enable_checkpointing, transformers
from tests.nn.twins import accelerated, assert_near, assert_twins, ops

backend = importlib.import_module("fastformer.huggingface")

DECODERS = ("gpt2", "llama", "mistral", "gemma2", "gpt_oss")
# In older releases of transformers, T5 has only "eager" and MPNet builds its own mask.
T5, MPNET = (["t5"], ["mpnet"]) if transformers.T5Model._supports_sdpa else ([], [])
ENCODER_DECODERS = ("bart", *T5)


def twins(kind, head="", **settings):
    return build(kind, head, "fastformer", **settings), build(kind, head, **settings)


def for_generation(kind):
    head = "ForSeq2SeqLM" if kind in ENCODER_DECODERS else "ForCausalLM"
    return [model.eval() for model in twins(kind, head)]


@pytest.mark.parametrize("side", ["right", "left", "no mask"])
@pytest.mark.parametrize("kind", ["bert", "modernbert", *DECODERS, *ENCODER_DECODERS])
def test_matches_eager_at_real_positions(kind, side):
    inputs, real = batch(side)
    if side == "no mask":
        del inputs["attention_mask"]
    if kind in ENCODER_DECODERS:
        inputs |= {f"decoder_{name}": value[:, :6] for name, value in inputs.items()}
        real = real[:, :6]
    counts = assert_twins(*twins(kind), lambda m: m(**inputs).last_hidden_state[real])
    assert counts == {"attention": 6 if kind in ENCODER_DECODERS else 2}


def test_vit_matches_eager():
    pixels = torch.randn(2, 3, 12, 12)
    assert assert_twins(*twins("vit"), lambda m: m(pixels).last_hidden_state) == {"attention": 2}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", [*DECODERS, *ENCODER_DECODERS])
def test_generation_matches_eager(kind, padded, cache):
    inputs, _ = batch("left")
    if not padded:
        inputs = {name: value[:1] for name, value in inputs.items()}
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": cache}
    with ff.trace() as calls:
        ours, theirs = (
            model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
            for model in for_generation(kind)
        )
    assert ops(calls)["attention"] >= 8
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_several_tokens_continue_a_cache(kind, masked, cache):
    fused, stock = for_generation(kind)
    inputs, real = batch("left")
    ids, mask = inputs["input_ids"], inputs["attention_mask"] if masked else None
    if cache == "dynamic":
        past = transformers.DynamicCache(config=fused.config)
    else:
        past = transformers.StaticCache(config=fused.config, max_cache_len=10)
    with torch.no_grad():
        pieces = [
            # By position, since the cache's keyword differs between versions of transformers.
            fused(ids[:, start:end], mask[:, :end] if masked else None, None, past).logits
            for start, end in ((0, 3), (3, 7))
        ]
        assert_near(torch.cat(pieces, 1)[real], stock(ids, mask).logits[real])


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_users_own_mask_replaces_causality(kind, queries, boolean):
    fused, stock = twins(kind)
    ids = torch.randint(VOCABULARY, (3, 7))
    allowed = (torch.rand(3, 1, queries, 7) < 0.6).index_fill(-1, torch.tensor([4]), True)
    added = torch.zeros(allowed.shape).masked_fill(~allowed, torch.finfo().min)
    assert_near(fused(ids, allowed if boolean else added)[0], stock(ids, added)[0])


@pytest.mark.parametrize("masked", [False, True])
def test_a_decoder_can_be_made_bidirectional(masked):
    inputs, real = batch()
    ids, mask = inputs["input_ids"], inputs["attention_mask"] if masked else None
    assert_twins(*twins("llama"), lambda m: m(ids, mask, is_causal=False)[0][real])


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "gpt_oss", *ENCODER_DECODERS])
def test_output_attentions(kind):
    inputs, _ = batch()
    names = ["attentions"]
    if kind in ENCODER_DECODERS:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :3]
        names = ["encoder_attentions", "decoder_attentions", "cross_attentions"]
    ours, theirs = (model(**inputs, output_attentions=True) for model in twins(kind))
    for name in names:
        assert_near(torch.stack(ours[name]), torch.stack(theirs[name]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_causality_survives_checkpointing(reentrant):
    fused, stock = twins("llama")
    enable_checkpointing(fused, reentrant)
    inputs, real = batch("left")
    assert_twins(fused, stock, lambda m: m(**inputs, use_cache=False)[0][real])


def test_weights_that_only_the_hooks_ask_for_survive_checkpointing():
    fused, stock = twins("gpt2")
    enable_checkpointing(fused, reentrant=False)
    inputs = batch()[0] | {"use_cache": False, "output_attentions": True}
    assert_twins(fused, stock, lambda m: torch.stack(m(**inputs).attentions))


@pytest.mark.parametrize("compiled", ["model", "layers"])
def test_causality_survives_compilation(compiled):
    fused, stock = twins("llama", num_hidden_layers=1)
    for module in [fused] if compiled == "model" else fused.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    inputs, real = batch("left")
    assert_twins(fused, stock, lambda m: m(**inputs, use_cache=False)[0][real])


@pytest.mark.parametrize(
    ("kind", "causal", "windows"),
    [
        ("bert", False, [None, None]),
        ("llama", True, [None, None]),
        ("mistral", True, [(3, None)] * 2),
        ("modernbert", False, [None, (2, 2)]),
    ],
)
def test_padding_reaches_the_kernel_as_one_flag_for_each_key(kind, causal, windows, monkeypatch):
    seen = []

    def spy(*args, **options):
        seen.append((options["mask"].shape, options["causal"], options["window"]))
        return ff.attention(*args, **options)

    monkeypatch.setattr(layout, "attention", spy)
    build(kind, attention="fastformer")(**batch()[0])
    assert seen == [((3, 1, 1, 7), causal, window) for window in windows]


def test_a_model_that_edits_its_causal_mask_finds_the_stock_one():
    _, real = batch("left")
    mask = backend.masks.create_mask(3, 4, 7, 3, attention_mask=real)
    expected = transformers.masking_utils.sdpa_mask(3, 4, 7, 3, attention_mask=real).clone()
    assert torch.equal(mask[:, :, 1:], expected[:, :, 1:])
    assert torch.equal(torch.cat([mask, mask]), torch.cat([expected, expected]))
    mask[..., 6] = expected[..., 6] = True
    edited = backend.masks.describe(mask)
    assert torch.equal(edited.mask, expected)
    assert not edited.causal


def test_dropout_acts_in_training_alone():
    fused, stock = twins("llama", attention_dropout=0.5, dropout=0.5)
    inputs, real = batch()
    assert not torch.allclose(fused(**inputs)[0], fused(**inputs)[0])
    assert_twins(fused.eval(), stock.eval(), lambda m: m(**inputs)[0][real])


def test_chosen_keys_that_no_mask_holds_are_refused():
    x = torch.zeros(1, 1, 2, 4)
    with pytest.raises(NotImplementedError, match="`indices`"):
        backend.attention.attention_forward(torch.nn.Identity(), x, x, x, None, indices=x)


@pytest.mark.parametrize("kind", ["bloom", *MPNET])
def test_a_model_that_would_misread_the_mask_is_refused(kind):
    with pytest.warns(UserWarning, match='supports only "eager"'):
        model = build(kind, attention="fastformer")
    with pytest.raises(ValueError, match='supports only "eager"'):
        model(**batch()[0])


@pytest.mark.parametrize("kind", ["deberta", "deberta-v2"])
def test_a_model_that_never_calls_the_back_end_warns(kind):
    with pytest.warns(UserWarning, match=r"Deberta\w*Config cannot use"):
        build(kind, attention="fastformer")


@pytest.mark.filterwarnings("error:.*cannot use attn_implementation")
def test_other_models_and_other_back_ends_do_not_warn():
    assert build("bert", attention="fastformer").config._attn_implementation == "fastformer"
    assert build("deberta-v2").config._attn_implementation == "eager"


class TestAccelerate:
    @pytest.mark.parametrize("kind", ["gpt2", "gemma2", *T5])
    def test_swaps_attention_within_a_container(self, kind):
        stock, (inputs, real) = build(kind), batch()
        if kind == "t5":
            inputs["decoder_input_ids"] = inputs["input_ids"]
        fused = ff.accelerate(torch.nn.ModuleList([copy.deepcopy(stock)]))[0]
        counts = assert_twins(fused, stock, lambda m: m(**inputs)[0][real])
        assert counts["attention"] == (6 if kind == "t5" else 2)

    def test_reaches_every_tower(self):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
        config = transformers.CLIPConfig(
            text_config=sizes | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
            vision_config=sizes | {"image_size": 12, "patch_size": 4, "num_attention_heads": 4},
            attn_implementation="eager",
        )
        stock = transformers.CLIPModel(config)
        inputs = batch()[0] | {"pixel_values": torch.randn(2, 3, 12, 12)}
        counts = assert_twins(accelerated(stock), stock, lambda m: m(**inputs).logits_per_text)
        assert counts == {"attention": 2, "add_layer_norm": 4}

    @pytest.mark.parametrize("kind", ["deberta-v2", "bloom"])
    def test_warns_about_a_model_that_never_calls_the_back_end(self, kind):
        model = build(kind)
        with pytest.warns(UserWarning, match="keeps its own attention"):
            ff.accelerate(model)
        assert model.config._attn_implementation == "eager"
