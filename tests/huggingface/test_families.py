"""Layers that are found to be blocks. `--all-architectures` tries every one that builds small."""

import copy
import functools
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.huggingface import architectures
from tests.huggingface.models import WIDTH, batch, build, enable_checkpointing, transformers
from tests.nn.twins import (
    accelerated,
    assert_near,
    assert_same_gradients,
    assert_twins,
    assert_untouched,
    randomized,
)

BLOCKS = {"electra": 4, "gpt2": 4, "bart": 8, "mbart": 8, "marian": 8, "vit": 4, "whisper": 8}
BLOCKS |= {"wav2vec2": 4, "clip_vision_model": 4}
_OTHER_INPUTS = {
    "pixel_values": lambda config: torch.randn(2, config.num_channels, 16, 16),
    "input_values": lambda config: torch.randn(2, 1200),
    "input_features": lambda config: torch.randn(2, config.num_mel_bins, 12),
}
_OTHER_SIZES = {"image_size": 16, "patch_size": 4, "max_source_positions": 6, "mask_time_prob": 0}
_OTHER_SIZES |= {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}


@functools.cache
def small(kind):
    """A model, and how to run it."""
    if kind in architectures.KINDS and kind != "whisper":
        model = architectures.build_small(kind)
        inputs, real = architectures.labelled_batch(model, "left")
        inputs |= {"use_cache": False} if hasattr(model.config, "use_cache") else {}
        return model, lambda m: m(**inputs).logits[real]
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        settings = architectures._shrunk(config_class().to_dict())
        config = config_class.from_dict({k: _OTHER_SIZES.get(k, v) for k, v in settings.items()})
        with torch.device("meta"):
            assert transformers.AutoModel.from_config(config).num_parameters() < 3e6
        model = randomized(transformers.AutoModel.from_config(config)).train()
        inputs = {model.main_input_name: _OTHER_INPUTS[model.main_input_name](config)}
        if config.is_encoder_decoder:
            inputs |= {"decoder_input_ids": torch.randint(4, 50, (2, 5)), "use_cache": False}
        copy.deepcopy(model)(**inputs)[0].sum().backward()
    except Exception as error:
        raise architectures.Unbuildable(f"{kind} does not build small") from error

    def run(model):
        torch.manual_seed(0)
        return model(**inputs)[0]

    return model, run


@pytest.fixture
def blocks(monkeypatch):
    """How often each class of layer has run as a block."""
    from fastformer.huggingface import layers

    counts, run = Counter(), layers.run

    def counted(block, layer, *args):
        counts[type(layer).__name__] += 1
        return run(block, layer, *args)

    monkeypatch.setattr(layers, "run", counted)
    return counts


def pytest_generate_tests(metafunc):
    if "any_kind" in metafunc.fixturenames:
        skip = pytest.param(None, marks=pytest.mark.skip(reason="needs --all-architectures"))
        wanted = metafunc.config.getoption("--all-architectures")
        kinds = sorted({*architectures.KINDS, *architectures.auto.MODEL_MAPPING_NAMES})
        metafunc.parametrize("any_kind", kinds if wanted else [skip])


@pytest.mark.filterwarnings("ignore")
def test_every_family_matches_stock(any_kind, blocks, monkeypatch, record_property):
    monkeypatch.setattr("fastformer.nn.chains.FEWEST_ELEMENTS", 0)
    try:
        stock, run = small.__wrapped__(any_kind)
    except architectures.Unbuildable as error:
        pytest.skip(str(error))
    assert_twins(accelerated(stock), stock, run, 2e-4)
    record_property("blocks", dict(blocks))


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_layer_is_a_block_with_stocks_results(kind, blocks):
    stock, run = small(kind)
    assert_twins(accelerated(stock), stock, run, 1e-4)
    assert blocks.total() == BLOCKS[kind]
    assert all(name.endswith(("Layer", "Block")) for name in blocks)


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_packed_layers_are_blocks(kind, blocks):
    stock = small(kind)[0]
    fused = accelerated(stock, skip_padding=True)
    inputs, real = architectures.labelled_batch(stock, "right")

    def run(model):
        return model(**inputs).logits[real]

    run(fused), blocks.clear()
    assert "packed_attention" in assert_twins(fused, stock, run, 1e-4)
    assert blocks.total() == BLOCKS[kind]


def test_gpt2_with_cross_attention(blocks):
    stock, (inputs, real) = build("gpt2", add_cross_attention=True), batch("left")
    inputs |= {"encoder_hidden_states": torch.randn(3, 4, WIDTH), "use_cache": False}
    inputs["encoder_attention_mask"] = torch.ones(3, 4).triu().long()
    assert_twins(accelerated(stock), stock, lambda m: m(**inputs)[0][real])
    assert blocks == {"GPT2Block": 2}


@pytest.mark.parametrize("kind", ["gpt2", "whisper", "vit"])
def test_each_dropout_keeps_its_place(kind, blocks):
    stock, run = small(kind)
    stock = copy.deepcopy(stock)
    layer = [m for m in stock.modules() if type(m).__name__.endswith(("Layer", "Block"))][-1]
    rates = [(m, "p") for m in layer.modules() if isinstance(m, nn.Dropout)]
    rates += [(m, n) for m in layer.modules() for n in vars(m) if n.endswith("dropout")]
    assert len(rates) >= 2
    for module, name in rates:
        setattr(module, name, 1.0)  # the one rate at which all generators agree
        for training in (True, False):
            assert_twins(accelerated(stock.train(training)), stock, run, 1e-4)
        setattr(module, name, 0.0)
    assert blocks.total() == 2 * len(rates) * BLOCKS[kind]


@pytest.mark.parametrize("change", ["hook", "forward", "class", "implementation"])
def test_a_later_change_within_a_layer_is_obeyed(change, blocks):
    stock, run = small("vit")
    stock = copy.deepcopy(stock)
    fused = accelerated(stock)
    run(fused), blocks.clear()
    for model in (fused, stock):
        net = next(m for m in model.modules() if type(m).__name__ in ("ViTMLP", "ViTIntermediate"))
        if change == "hook":
            net.register_forward_hook(lambda *call: 2 * call[2])
        elif change == "forward":
            net.forward = lambda x, inner=net.forward: 2 * inner(x)
        elif change == "class":
            inner = type(net).forward
            doubled = {"forward": lambda m, x, inner=inner: 2 * inner(m, x)}
            net.__class__ = type("Doubled", (type(net),), doubled)
        else:
            model.set_attn_implementation("eager")
    assert_twins(fused, stock, run, 1e-4)
    assert blocks.total() == (0 if change == "implementation" else 3)


def test_a_cache_and_attention_weights_take_the_stock_forward(blocks):
    stock, (inputs, real) = build("gpt2").eval(), batch()
    fused = accelerated(stock)
    assert fused(**inputs, use_cache=True).past_key_values.get_seq_length() == real.shape[1]
    ours, theirs = (m(**inputs, use_cache=False, output_attentions=True) for m in (fused, stock))
    assert_near(torch.stack(ours.attentions), torch.stack(theirs.attentions))
    assert not blocks


def test_a_layer_that_clamps_float16_still_does(blocks):
    stock = copy.deepcopy(small("whisper")[0]).encoder.layers[0].half()
    nn.init.constant_(stock.fc2.bias, torch.finfo(torch.float16).max)
    layer = accelerated(small("whisper")[0]).encoder.layers[0].half()
    layer.load_state_dict(stock.state_dict())
    x = torch.randn(2, 6, WIDTH).half()
    assert torch.equal(layer(x, None), stock(x, None))
    assert not blocks


def test_checkpointing_copies_and_restore(blocks):
    stock, run = small("bart")
    fused = pickle.loads(pickle.dumps(accelerated(stock)))
    assert_untouched(ff.restore(copy.deepcopy(fused)), stock)
    enable_checkpointing(fused, reentrant=False)
    for model in (fused, stock):
        model.zero_grad()
        run(model).sin().sum().backward()
    assert_same_gradients(fused, stock, 1e-4)
    assert blocks.total() == 2 * BLOCKS["bart"]
