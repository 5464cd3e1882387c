"""torch's own samples and wrong calls, for the functions and modules that we replace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fastformer as ff

pytest.importorskip("expecttest")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Importing these would freeze torch's flags for every other test.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db


def layer_norm(input, shape, weight=None, bias=None, eps=1e-5):
    weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    rows = input.flatten(-len(shape))
    return ff.add_layer_norm(rows, None, weight, bias, eps=eps).view(input.shape)


OURS = {
    "scaled_dot_product_attention": ff.scaled_dot_product_attention,
    "linear_cross_entropy": ff.linear_cross_entropy,
    "layer_norm": layer_norm,
}
OPS = [op for op in op_db if op.name.removeprefix("nn.functional.") in OURS]
MODULES = [
    info
    for info in module_db
    if info.module_cls is nn.MultiheadAttention or info.name.startswith("nn.Transformer")
]


def results(function, args, kwargs, parameters=()):
    outputs = [t for t in tree_leaves(function(*args, **kwargs)) if t is not None]
    leaves = [t for t in tree_leaves((args, kwargs)) if getattr(t, "requires_grad", False)]
    loss = sum(out.sin().sum() for out in outputs)
    return outputs, torch.autograd.grad(loss, [*leaves, *parameters], materialize_grads=True)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_the_samples_of_a_function(op):
    name = op.name.rpartition(".")[2]
    with ff.trace() as calls:
        for sample in op.sample_inputs("cpu", torch.float32, requires_grad=True):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            if kwargs.get("dropout_p"):  # the masks differ by design
                kwargs = kwargs | {"dropout_p": 0.0}
            if "eps" in kwargs:  # we refuse a negative one
                kwargs = kwargs | {"eps": abs(kwargs["eps"])}
            expected = results(getattr(F, name), args, kwargs)
            actual = results(OURS[name], args, kwargs)
            assert_close(actual, expected, rtol=1e-3, atol=2e-3, equal_nan=True)
    assert "cpu" in {call.backend for call in calls}


@pytest.mark.parametrize(
    "op", [op for op in OPS if "cross" in op.name], ids=lambda op: op.full_name
)
def test_the_wrong_calls_of_the_loss(op):
    ours_alone = "dimensionality 1 or 2", "K-dimensional loss"  # any leading axes, or none
    wrong_calls = [
        wrong
        for wrong in op.error_inputs("cpu")
        if not any(s in wrong.error_regex for s in ours_alone)
    ]
    assert wrong_calls
    for wrong in wrong_calls:
        sample = wrong.sample_input
        with pytest.raises(wrong.error_type):
            ff.linear_cross_entropy(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_the_samples_of_a_module(info, training):
    torch.manual_seed(0)
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    with ff.trace() as calls:
        for sample in info.module_inputs_func(info, training=training, **options):
            made, call = sample.constructor_input, sample.forward_input
            stock = info.module_cls(*made.args, **made.kwargs).train(training)
            ours = ff.accelerate(copy.deepcopy(stock))
            expected, actual = (
                results(m, call.args, call.kwargs, m.parameters()) for m in (stock, ours)
            )
            assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    assert calls


def ones(*shape, **options):
    return torch.ones(shape, **options)


def assert_raises_as_torch(stock, ours, good, changes):
    stock(**good), ours(**good)
    for change in changes:
        with pytest.raises((AssertionError, IndexError, RuntimeError, TypeError)) as torchs:
            stock(**good | change)
        with pytest.raises(torchs.type):
            ours(**good | change)


def test_attention_raises_torchs_types():
    good = {"query": ones(2, 4, 3, 8), "key": ones(2, 4, 5, 8), "value": ones(2, 4, 5, 6)}
    changes = [
        {"query": ones(8)},
        {"query": None},
        {"query": ones(3, 8), "key": ones(5, 8), "value": ones(5, 8), "enable_gqa": True},
        {"key": ones(2, 4, 5, 7)},
        {"key": ones(2, 2, 5, 8)},
        {"key": ones(2, 3, 5, 8), "enable_gqa": True},
        {"key": ones(2, 4, 5, 8).half()},
        {"key": ones(2, 4, 5, 8, device="meta")},
        {"value": ones(2, 4, 6, 6)},
        {name: tensor.long() for name, tensor in good.items()},
        {"attn_mask": ones(3, 4)},
        {"attn_mask": ones(3, 5).long()},
        {"dropout_p": 1.5},
        {"dropout_p": "0"},
        {"is_causal": "no"},
    ]
    functions = F.scaled_dot_product_attention, ff.scaled_dot_product_attention
    assert_raises_as_torch(*functions, good, changes)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_raises_torchs_types(need_weights):
    good = {"query": ones(3, 2, 8), "key": ones(5, 2, 8), "value": ones(5, 2, 8)}
    changes = [
        {"query": ones(8)},
        {"query": ones(3, 2, 7)},
        {"query": ones(3, 2, 8).double()},
        {"key": ones(5, 8)},
        {"key": ones(5, 3, 8), "value": ones(5, 3, 8)},
        {"value": ones(4, 2, 8)},
        {"key_padding_mask": ones(2, 4).bool()},
        {"key_padding_mask": ones(5).bool()},
        {"key_padding_mask": ones(2, 5).long()},
        {"attn_mask": ones(3, 4)},
        {"attn_mask": ones(2, 3, 5)},
        {"attn_mask": ones(1, 2, 3, 5)},
        {"attn_mask": ones(3, 5).long()},
        {"is_causal": True},
    ]
    modules = nn.MultiheadAttention(8, 2), ff.nn.MultiheadAttention(8, 2)
    assert_raises_as_torch(*modules, good | {"need_weights": need_weights}, changes)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_transformer_raises_torchs_types(skip_padding):
    stock = nn.Transformer(8, 2, 1, 1, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    good = {"src": ones(5, 2, 8), "tgt": ones(3, 2, 8), "src_key_padding_mask": padding}
    changes = [
        {"src": ones(5, 2, 7)},
        {"tgt": ones(3, 3, 8)},
        {"tgt": ones(3, 2, 8).double()},
        {"src_mask": ones(5, 4)},
        {"tgt_mask": ones(3, 3).long()},
        {"memory_mask": ones(5, 3)},
        {"src_key_padding_mask": padding[:, :4]},
        {"src_key_padding_mask": padding.long()},
        {"tgt_key_padding_mask": padding},
        {"memory_key_padding_mask": padding[0]},
    ]
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding)
    assert_raises_as_torch(stock, ours, good, changes)
