import inspect
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastformer as ff
from tests.nn.twins import (
    accelerated,
    assert_near,
    assert_train_alike,
    assert_twins,
    ops,
    randomized,
    real_tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")

WIDTH = 32
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)


def transformer(library=nn, dropout=0.0, **options):
    return randomized(library.Transformer(WIDTH, 4, 2, 1, 48, dropout, **options))


def translate(model, real_only=False):
    generator = torch.Generator().manual_seed(1)
    src, tgt = (torch.randn(3, length, WIDTH, generator=generator) for length in (7, 5))
    if not model.batch_first:
        src, tgt = src.transpose(0, 1), tgt.transpose(0, 1)
    padding, real = ~real_tokens(), real_tokens(lengths=(2, 5, 4))
    out = model(
        src,
        tgt,
        tgt_mask=FUTURE[:5, :5],
        src_key_padding_mask=padding,
        tgt_key_padding_mask=~real,
        memory_key_padding_mask=padding,
    )
    return out[real if model.batch_first else real.T] if real_only else out


translate_real = partial(translate, real_only=True)


@pytest.mark.parametrize("name", ff.nn.__all__)
def test_signatures_are_torchs(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    ours, theirs = getattr(ff.nn, name), getattr(nn, name)
    assert issubclass(ours, theirs)
    assert parameters(ours.__init__) == parameters(theirs.__init__)
    assert parameters(ours.forward) == parameters(theirs.forward)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    ("options", "fused_nets"),
    [
        ({}, 3),
        ({"batch_first": True, "activation": "gelu"}, 3),
        ({"bias": False, "layer_norm_eps": 0.1, "activation": F.silu}, 3),
        ({"activation": torch.tanh}, 0),
    ],
)
def test_the_same_seed_builds_the_same_model(options, fused_nets, norm_first):
    models = []
    for library in (ff.nn, nn):
        torch.manual_seed(0)
        models.append(transformer(library, norm_first=norm_first, **options))
    assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    counts = assert_twins(*models, translate)
    assert counts["attention"] == 4
    assert counts["feed_forward"] == fused_nets
    assert counts["add_layer_norm"] == 7


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU()])
def test_activation_modules_are_fused_as_themselves(activation):
    stock = randomized(nn.TransformerEncoderLayer(WIDTH, 4, 48, 0.0, activation))
    x = 3 * torch.randn(7, WIDTH)
    assert assert_twins(accelerated(stock), stock, lambda m: m(x))["feed_forward"] == 1


def test_a_stack_fuses_its_copies_of_a_stock_layer():
    layer = nn.TransformerDecoderLayer(WIDTH, 4, 48, 0.0)
    x = torch.randn(7, 3, WIDTH)
    models = ff.nn.TransformerDecoder(layer, 2), nn.TransformerDecoder(layer, 2)
    assert assert_twins(*models, lambda m: m(x, x, FUTURE))["attention"] == 4
    assert type(layer) is nn.TransformerDecoderLayer


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_stock_stack_can_hold_fused_layers_in_inference():
    x, padding = torch.randn(3, 7, WIDTH), ~real_tokens()
    layer = ff.nn.TransformerEncoderLayer(WIDTH, 4, 48, 0.0, batch_first=True)
    stack = nn.TransformerEncoder(layer, 2)
    expected = stack(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = stack.eval()(x, src_key_padding_mask=padding)
    assert_near(actual[~padding], expected[~padding])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mask", [None, torch.linspace(-2, 2, 49).view(7, 7)], ids=["no", "float"])
def test_inference_is_training_without_dropout(mask, autocast):
    training = transformer(ff.nn, batch_first=True).encoder
    inferring = transformer(ff.nn, dropout=0.5, batch_first=True).encoder.eval()
    inferring.load_state_dict(training.state_dict())
    inputs = torch.randn(3, 7, WIDTH), mask, ~real_tokens()
    with torch.autocast("cpu", enabled=autocast):
        expected = training(*inputs)
        with torch.inference_mode():
            assert_near(inferring(*inputs), expected, 1e-2 if autocast else 1e-6)


@pytest.mark.parametrize("norm_first", [False, True])
def test_autocast_is_as_accurate_as_torchs(norm_first):
    stock = transformer(norm_first=norm_first, activation="gelu")
    fused = accelerated(stock)

    def results(model, autocast):
        with torch.autocast("cpu", enabled=autocast):
            out = translate(model)
        grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()))
        assert {grad.dtype for grad in grads} == {out.dtype} == {torch.float32}
        return out, torch.cat([grad.flatten() for grad in grads])

    for exact, theirs, ours in zip(
        results(stock, False), results(stock, True), results(fused, True), strict=True
    ):
        assert 0 < (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_in_another_dtype(dtype):
    stock = transformer(batch_first=True).encoder.to(dtype)
    x, mask, real = torch.randn(3, 7, WIDTH).to(dtype), torch.randn(7, 7).to(dtype), real_tokens()
    padding = torch.zeros(3, 7, dtype=dtype).masked_fill(~real, -math.inf)
    actual = accelerated(stock, skip_padding=True)(x, mask, padding)[real]
    assert actual.dtype == dtype
    expected = stock.double()(x.double(), mask.double(), padding.double())[real]
    assert_near(actual.double(), expected, 8 * torch.finfo(dtype).eps)


def test_per_sample_gradients():
    stock = transformer(batch_first=True).encoder
    x, padding = torch.randn(3, 7, WIDTH), ~real_tokens()

    def gradient(model):
        return torch.func.grad(lambda x, padding: model(x, FUTURE, padding).sin().sum())

    expected = torch.stack(list(map(gradient(stock), x, padding)))
    assert_near(torch.vmap(gradient(accelerated(stock)))(x, padding), expected)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("name", ["dropout", "dropout1", "dropout2", "dropout3"])
def test_each_dropout_keeps_its_place_and_its_own_mode(name, norm_first):
    stock = transformer(norm_first=norm_first).eval()
    dropout = getattr(stock.decoder.layers[0], name)
    undropped = translate(stock)
    dropout.train().p = 1.0  # the one rate at which all generators agree
    assert not torch.allclose(translate(stock), undropped, atol=1e-3)
    assert_twins(accelerated(stock), stock, translate)


@pytest.mark.parametrize("block", ["_sa_block", "_ff_block"])
@pytest.mark.parametrize("library", [nn, ff.nn])
def test_overridden_blocks_are_called(library, block):
    def layer(base):
        torch.manual_seed(0)
        halved = {block: lambda self, x, *args, **kwargs: x / 2}
        return type("Custom", (base.TransformerEncoderLayer,), halved)(WIDTH, 4, 48, 0.0)

    x = torch.randn(7, 3, WIDTH)
    assert_twins(ff.accelerate(layer(library)), layer(nn), lambda m: m(x))


class TestSkipPadding:
    @pytest.mark.filterwarnings("ignore:Support for mismatched")
    @pytest.mark.parametrize("batch_first", [False, True])
    @pytest.mark.parametrize(
        ("side", "padding", "mask", "op"),
        [
            ("right", "boolean", None, "packed_attention"),
            ("left", "boolean", None, "packed_attention"),
            ("holes", "additive", None, "packed_attention"),
            ("right", "boolean", FUTURE, "packed_attention"),
            ("holes", "finite", None, "attention"),
            ("holes", "boolean", torch.linspace(-2, 2, 49).view(7, 7), "attention"),
            ("right", "boolean", FUTURE.roll(1, 0).triu(1), "attention"),
        ],
    )
    def test_real_positions_match_and_the_rest_are_zero(self, side, padding, mask, op, batch_first):
        stock = transformer(batch_first=batch_first, norm_first=batch_first).encoder
        fused = accelerated(stock, skip_padding=True)
        real, x = real_tokens(side), torch.randn(3, 7, WIDTH)
        weights = torch.randn(3, 7) * (padding == "finite")
        blocked = ~real if padding == "boolean" else weights.masked_fill(~real, -math.inf)

        def encode(model):
            if batch_first:
                return model(x, mask, blocked)
            return model(x.transpose(0, 1), mask, blocked).transpose(0, 1)

        assert assert_twins(fused, stock, lambda m: encode(m)[real])[op] == 2
        assert not encode(fused)[~real].any()

    @pytest.mark.parametrize("batch_first", [False, True])
    @pytest.mark.parametrize("norm_first", [False, True])
    def test_the_decoder_is_packed_too(self, batch_first, norm_first):
        stock = transformer(batch_first=batch_first, norm_first=norm_first)
        fused = accelerated(stock, skip_padding=True)
        assert assert_twins(fused, stock, translate_real)["packed_attention"] == 4
        out, real = translate(fused), real_tokens(lengths=(2, 5, 4))
        assert not out[~real if batch_first else ~real.T].any()

    @pytest.mark.parametrize("side", ["left", "holes"])
    @pytest.mark.parametrize("memory_masks", ["none", "padding", "causal", "both"])
    def test_the_decoders_masks_of_its_memory(self, side, memory_masks):
        stock = transformer(batch_first=True).decoder
        x, memory, real = torch.randn(3, 7, WIDTH), torch.randn(3, 7, WIDTH), real_tokens(side)
        masks = {"tgt_mask": FUTURE, "tgt_key_padding_mask": ~real}
        if memory_masks in ("padding", "both"):
            masks["memory_key_padding_mask"] = ~real_tokens(lengths=(4, 7, 6))
        if memory_masks in ("causal", "both"):
            masks |= {"memory_mask": FUTURE, "memory_is_causal": True}
        fused = accelerated(stock, skip_padding=True)
        assert assert_twins(fused, stock, lambda m: m(x, memory, **masks)[real])["packed_attention"]

    @pytest.mark.parametrize("value", [-1e4, -1e9, torch.finfo(torch.float32).min])
    def test_padding_written_as_a_large_number(self, value):
        stock, real = transformer(batch_first=True).encoder, real_tokens()
        x, padding = torch.randn(3, 7, WIDTH), ~real * value
        fused = accelerated(stock, skip_padding=True)
        assert assert_twins(fused, stock, lambda m: m(x, None, padding)[real])["packed_attention"]
        assert not fused(x, None, padding)[~real].any()

    def test_an_unbatched_sequence(self):
        stock = transformer().encoder
        real, x = real_tokens()[1], torch.randn(7, WIDTH)
        fused = accelerated(stock, skip_padding=True)
        assert assert_twins(fused, stock, lambda m: m(x, None, ~real)[real])["packed_attention"]

    @pytest.mark.parametrize("lengths", [(0, 4, 0), (0, 0, 0)])
    def test_empty_sequences_and_nan_in_the_padding(self, lengths):
        fused = accelerated(transformer(batch_first=True).encoder, skip_padding=True)
        real = torch.arange(7) < torch.tensor(lengths)[:, None]
        x = torch.randn(3, 7, WIDTH).masked_fill(~real[..., None], math.nan)
        out = fused(x, src_key_padding_mask=~real)
        out.square().sum().backward()
        assert not out[~real].any()
        assert all(p.grad.isfinite().all() for p in fused.parameters())

    def test_hooks_see_packed_tokens(self):
        fused, seen = accelerated(transformer(), skip_padding=True), []
        fused.encoder.layers[1].register_forward_hook(lambda *call: seen.append(call[2].shape))
        translate(fused)
        assert seen == [(15, WIDTH)]

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_a_graph_holds_it_under_a_token_limit(self):
        fused = accelerated(transformer().encoder, skip_padding=True).cuda().eval()
        x, padding = torch.randn(7, 3, WIDTH).cuda(), ~real_tokens().cuda()
        with torch.no_grad(), ff.token_limit(18):
            fused(x, src_key_padding_mask=padding)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = fused(x, src_key_padding_mask=padding)
        padding.copy_(padding.flip(0))
        graph.replay()
        torch.testing.assert_close(out, fused(x, src_key_padding_mask=padding))

    def test_a_wrong_mask_is_named(self):
        fused = accelerated(transformer().encoder, skip_padding=True)
        with pytest.raises(ValueError, match=r"src_key_padding_mask must have shape \[3, 7\]"):
            fused(torch.randn(7, 3, WIDTH), src_key_padding_mask=~real_tokens().T)

    def test_a_stack_with_a_custom_layer_warns_and_stays_padded(self):
        class Doubled(nn.TransformerEncoderLayer):
            def forward(self, *args, **kwargs):
                return 2 * super().forward(*args, **kwargs)

        stock = transformer()
        stock.encoder.layers[1] = Doubled(WIDTH, 4, 48, 0.0)
        with pytest.warns(UserWarning, match="skip_padding has no effect on this call"):
            assert_twins(accelerated(stock, skip_padding=True), stock, translate_real)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_thirty_steps_side_by_side(skip_padding):
    def loss(model):
        out = translate(model, real_only=skip_padding)
        return F.mse_loss(out, torch.randn(WIDTH).expand_as(out))

    counts = assert_train_alike(transformer(activation="gelu"), loss, skip_padding=skip_padding)
    assert counts["packed_attention"] == (120 if skip_padding else 0)
    assert counts["feed_forward"] == 90


@pytest.mark.parametrize("skip_padding", [False, True])
def test_compiles_as_one_graph(skip_padding):
    stock = transformer()
    fused = accelerated(stock, skip_padding=skip_padding)
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_twins(fused, stock, partial(translate, real_only=skip_padding))
    with ff.trace() as calls:
        translate(fused)
    assert ops(calls)["feed_forward"] == 3
