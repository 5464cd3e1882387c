"""Packing and the loss at a fixed size, as a user's own graph takes them."""

import math

import pytest
import torch

import fastformer as ff
from tests.step import stand_in
from tests.step.models import batch, bert, tokens


def gradients(model, loss):
    return loss.detach(), *torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


def test_a_graph_of_torchs_encoder_skips_padding_even_if_it_holds_nan(emulated_card):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True)
    model = ff.accelerate(torch.nn.TransformerEncoder(layer, 1), skip_padding=True)
    x, padding, seen = torch.randn(3, 7, 32), ~tokens((7, 2, 3))[1], []
    model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))

    def run():
        return gradients(model, model(x, src_key_padding_mask=padding).sin().sum())

    graph = emulated_card.capturing = stand_in.Graph()
    with ff.token_limit(16), graph:
        results = run()
    emulated_card.capturing = None
    padding.copy_(~tokens((1, 7, 6))[1].flip(1))
    x.normal_().masked_fill_(padding[..., None], math.nan)
    graph.replay()
    torch.testing.assert_close(results, run())
    assert seen == [16, 14]


def test_ignored_targets_are_not_projected_beyond_the_limit(monkeypatch):
    x, weight = torch.randn(40, 8, requires_grad=True), torch.randn(9, 8, requires_grad=True)
    target = torch.arange(40).remainder(9).where(torch.arange(40) % 4 == 0, -100)

    def run():
        loss = ff.linear_cross_entropy(x, weight, target, label_smoothing=0.1)
        return loss, *torch.autograd.grad(loss, (x, weight))

    expected = run()
    stand_in.as_on_a_card(monkeypatch)
    with ff.token_limit(12), stand_in.Graph() as graph:
        results = run()
    torch.testing.assert_close(results, expected)
    shapes = {t.shape for t in graph.memory}
    assert (12, 9) in shapes
    assert (40, 9) not in shapes


def test_more_tokens_than_the_limit_are_an_error():
    model, inputs = bert(), batch((5, 2, 7))
    with ff.token_limit(14):
        loss = model(**inputs).loss
    torch.testing.assert_close(loss, model(**inputs).loss)
    with pytest.raises(RuntimeError, match="more than the limit of 13 tokens"), ff.token_limit(13):
        model(**inputs)
    with pytest.raises(ValueError, match="at least 1"):
        ff.token_limit(0)
    with pytest.raises(TypeError, match="must be an integer"):
        ff.token_limit(1.5)


def test_a_shortcut_that_the_warm_up_allowed_is_asserted(monkeypatch):
    from tests.huggingface.models import build

    model = ff.accelerate(build("gpt2", "ForCausalLM", "sdpa"), skip_padding=True)
    inputs = batch((5, 2, 7), "tokens")
    with ff.token_limit(18):
        torch.testing.assert_close(model(**inputs).loss, model(**inputs).loss)
        monkeypatch.setattr(ff.ops.fixed_size, "is_capturing", lambda tensor: True)
        with pytest.raises(RuntimeError, match="first batches had padding that nothing reads"):
            model(**{name: tensor.flip(1) for name, tensor in inputs.items()})
