"""Tokens stay packed between layers only where no other code sees them."""

from unittest import mock

import pytest
import torch

import fastformer as ff
from fastformer.blocks.layout import Layout

transformers = pytest.importorskip("transformers")

from fastformer.huggingface.packing.chaining import only_chains  # noqa: E402


def plain(self, x, mask):
    for layer in self.layers:
        x = layer(x, mask)


def counted(self, x, masks):
    for i, layer in enumerate(self.layers[: self.depth]):
        x = layer(x, mask=masks[i])


def scaled(self, x):
    for layer in self.layers:
        x = layer(x) * 2


def read_twice(self, x):
    for layer in self.layers:
        x = layer(x, x.shape)


def cut_short(self, x, masks):
    for layer, mask in zip(self.layers, masks, strict=False):
        x = layer(x, mask)


def collected(self, x, states):
    for layer in self.layers:
        x = layer(x)
        states.append(x)


@pytest.mark.parametrize("function", [plain, counted, scaled, read_twice, cut_short, collected])
def test_only_a_bare_loop_is_a_chain(function):
    code = function.__code__
    assert only_chains(code, code.co_firstlineno + 1) == (function in (plain, counted))


def test_bert_is_unpacked_once():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=3, **sizes)
    model = transformers.BertModel(config).eval()
    ids, real = torch.randint(20, (2, 5)), torch.arange(5) < torch.tensor([[5], [2]])
    expected = model(ids, real).last_hidden_state
    ff.accelerate(model, skip_padding=True)(ids, real)
    with mock.patch.object(Layout, "unpack", autospec=True, side_effect=Layout.unpack) as unpack:
        torch.testing.assert_close(model(ids, real).last_hidden_state[real], expected[real])
    assert unpack.call_count == 1
