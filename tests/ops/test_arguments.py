"""A wrong call raises, naming the argument, before any back end sees it."""

import math

import numpy as np
import pytest
import torch

import fastformer as ff


def ones(*shape, dtype=torch.float32, **options):
    return torch.ones(shape, dtype=dtype, **options)


HEADS = {"query": ones(2, 4, 3, 8), "key": ones(2, 4, 5, 8), "value": ones(2, 4, 5, 8)}
GOOD = {
    ff.add_rms_norm: {"x": ones(3, 8), "residual": ones(3, 8), "weight": ones(8)},
    ff.gated_feed_forward: {
        "x": ones(3, 8),
        "w_gate": ones(6, 8),
        "w_up": ones(6, 8),
        "w_down": ones(4, 6),
    },
    ff.rotary: {"x": ones(3, 8), "cos": ones(3, 4), "sin": ones(3, 4)},
    ff.scaled_dot_product_attention: HEADS | {"attn_mask": ones(3, 5)},
    ff.attention: HEADS
    | {"mask": ones(5, dtype=torch.bool), "bias": ones(3, 5), "alibi_slopes": ones(4)},
    ff.packed_attention: {
        "query": ones(3, 4, 8),
        "key": ones(5, 4, 8),
        "value": ones(5, 4, 8),
        "cu_seqlens_q": torch.tensor([0, 3]),
        "cu_seqlens_k": torch.tensor([0, 5]),
        "alibi_slopes": ones(4),
    },
    ff.add_layer_norm: {
        "x": ones(3, 8),
        "residual": ones(3, 8),
        "weight": ones(8),
        "bias": ones(8),
    },
    ff.feed_forward: {
        "x": ones(3, 8),
        "w1": ones(6, 8),
        "b1": ones(6),
        "w2": ones(4, 6),
        "b2": ones(4),
    },
    ff.linear_cross_entropy: {
        "input": ones(3, 8),
        "linear_weight": ones(6, 8),
        "target": ones(3, dtype=torch.int64),
        "linear_bias": ones(6),
        "weight": ones(6),
    },
}

PROBABILITIES = [-0.1, 1.1, math.nan, "0.1", None, ones(2)]
OPTIONS = {
    "dropout_p": PROBABILITIES,
    "scale": [math.nan, math.inf, 1e39, "1", ones(requires_grad=True)],
    "softcap": [0, -1.0, math.inf, 1e39, 1e-46, "1"],
    "window": [3, (1,), (1, 2, 3), (-1, 0), (0, -1), (1.5, 0), (True, 0)],
    "alibi_slopes": [ones(3), ones(2, 4), ones(4, dtype=torch.float16), ones(4).double()],
    "causal": ["no", ones(3, 5)],
}
BAD = {
    ff.scaled_dot_product_attention: {
        "query": [ones(8), ones(3, 4, 3, 8)],
        "key": [ones(8), ones(2, 4, 5, 7), ones(2, 2, 5, 8), ones(2, 4, 5, 8).half()],
        "value": [ones(2, 4, 6, 8), ones(3, 4, 5, 8), ones(2, 4, 5, 8).double()],
        "attn_mask": [ones(3, 4), ones(1, 2, 4, 3, 5), ones(3, 5).long(), ones(3, 5).half()],
        "is_causal": ["no", ones(3, 5)],
        "dropout_p": PROBABILITIES,
        "scale": OPTIONS["scale"],
    },
    ff.attention: OPTIONS
    | {
        "query": [ones(4, 3, 8), None],
        "key": [ones(4, 5, 8), ones(2, 4, 5, 7), ones(2, 3, 5, 8), ones(1, 4, 5, 8)],
        "value": [ones(2, 4, 6, 8), ones(2, 2, 5, 8), ones(2, 4, 5, 8).bfloat16()],
        "mask": [ones(5), ones(4).bool(), ones(2, 5).bool(), ones(1, 1, 1, 1, 5).bool()],
        "bias": [ones(5).bool(), ones(5).half(), ones(5).double(), ones(2, 3, 5)],
    },
    ff.packed_attention: OPTIONS
    | {
        "query": [ones(1, 3, 4, 8)],
        "key": [ones(5, 3, 8), ones(5, 4, 7)],
        "value": [ones(6, 4, 8)],
        "cu_seqlens_q": [None, ones(2), ones(0).int(), ones(1, 2).int(), ones(2).short()],
        "cu_seqlens_k": [ones(2), ones(3).int()],
        "max_seqlen_q": [-1, 2.5],
        "max_seqlen_k": [-1, "5"],
    },
    ff.add_layer_norm: {
        "x": [ones(), None],
        "residual": [ones(8), ones(3, 7)],
        "weight": [ones(7), ones(1, 8)],
        "bias": [ones(7)],
        "dropout_p": PROBABILITIES,
        "eps": [-1e-5, math.nan, None],
    },
    ff.feed_forward: {
        "x": [ones()],
        "w1": [ones(8, 6), ones(8), ones(), ones(6, 8).half(), None],
        "b1": [ones(8), ones(6).double()],
        "w2": [ones(6, 4), ones(1, 4, 6)],
        "b2": [ones(6), ones(1)],
        "activation": ["tanh", torch.relu, None],
        "dropout_p": PROBABILITIES,
    },
    ff.add_rms_norm: {
        "x": [ones()],
        "residual": [ones(8), ones(3, 7)],
        "weight": [ones(7), ones(1, 8)],
        "dropout_p": PROBABILITIES,
        "eps": [-1e-5, math.nan, None],
    },
    ff.gated_feed_forward: {
        "x": [ones()],
        "w_gate": [ones(8, 6), ones(8), ones(), ones(6, 8).half(), None],
        "w_up": [ones(5, 8), ones(6, 7), ones(6, 8).double(), None],
        "w_down": [ones(6, 4), ones(1, 4, 6)],
        "activation": ["tanh", torch.relu, None],
        "dropout_p": PROBABILITIES,
    },
    ff.rotary: {
        "x": [ones(), ones(3, 7)],
        "cos": [ones(), ones(3, 8), ones(2, 4), ones(1, 3, 4), None],
        "sin": [ones(), ones(3, 1), ones(3, 3), ones(2, 4), None],
        "interleaved": ["no", ones(2)],
    },
    ff.linear_cross_entropy: {
        "input": [ones()],
        "linear_weight": [ones(8, 6), ones(8), ones(0, 8), ones(6, 8).half()],
        "target": [ones(4).long(), ones(3, 1).long(), ones(3).int(), ones(3), ones(3).bool()],
        "linear_bias": [ones(8), ones(6).half()],
        "weight": [ones(8), ones(6, requires_grad=True)],
        "reduction": ["average", None],
        "ignore_index": [1.0, "0", 2**63],
        "label_smoothing": PROBABILITIES,
    },
}


def bad_values(function, name):
    yield from BAD[function].get(name, ())
    if (good := GOOD[function].get(name)) is not None:
        yield from (good.tolist(), good.to("meta"), good.to_sparse(), good.to(torch.complex64))
        if good.is_floating_point():
            yield good.long()


@pytest.mark.parametrize(
    ("function", "name"),
    [(function, name) for function in GOOD for name in GOOD[function] | BAD[function]],
)
def test_a_bad_argument_is_named(function, name):
    function(**GOOD[function])
    for value in bad_values(function, name):
        with ff.trace() as calls, pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            function(**GOOD[function] | {name: value})
        assert not calls


@pytest.mark.parametrize("function", GOOD)
def test_a_floating_dtype_without_arithmetic_is_named(function):
    good = GOOD[function]
    narrow = {k: t.to(torch.float8_e4m3fn) if t.is_floating_point() else t for k, t in good.items()}
    with pytest.raises(TypeError, match=rf"\b{next(iter(good))}\b.*float8"):
        function(**narrow)


def test_grouped_heads_need_the_flag_and_a_divisor():
    query, key = ones(1, 4, 3, 8), ones(1, 2, 3, 8)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ff.scaled_dot_product_attention(query, key, key)
    with pytest.raises(ValueError, match="value has 3 heads"):
        ff.scaled_dot_product_attention(query, key, ones(1, 3, 3, 8), enable_gqa=True)


def test_ignore_index_does_not_go_with_probabilities():
    with pytest.raises(ValueError, match="ignore_index"):
        ff.linear_cross_entropy(ones(3, 8), ones(6, 8), ones(3, 6), ignore_index=0)


def test_numbers_may_come_from_numpy_or_torch():
    inputs = GOOD[ff.packed_attention] | {"value": torch.arange(160.0).view(5, 4, 8)}
    expected = ff.packed_attention(**inputs, scale=0.5, window=(1, 0), causal=True)
    options = {"window": [np.int64(1), torch.tensor(0)], "max_seqlen_q": torch.tensor(3)}
    options |= {"scale": np.float32(0.5), "dropout_p": torch.tensor(0), "causal": np.True_}
    assert torch.equal(ff.packed_attention(**inputs, **options), expected)
    loss_inputs = GOOD[ff.linear_cross_entropy]
    assert ff.linear_cross_entropy(**loss_inputs, ignore_index=np.int64(1), reduction="sum") == 0
