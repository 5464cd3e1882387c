"""Keys under a bias such as finfo.min are skipped, but only where their weight must be zero."""

import math

import pytest
import torch

import fastformer as ff
from tests.accuracy import run
from tests.ops import calls

pytestmark = pytest.mark.core

KEYS = torch.arange(150)
LOWEST = torch.finfo(torch.float32).min
HIDDEN = {
    "right padding": KEYS >= 20,
    "left padding": KEYS < 136,  # a tile is trimmed from its left by eights
    "causal": torch.arange(70)[:, None] < KEYS,
}


def inputs_of(cpu, dtype=torch.float32):
    return calls.qkv(cpu, 1, 1, 70, 150, size=8, dtype=dtype)


def bias_of(cpu, hidden, low, dtype=torch.float32):
    return (
        cpu.randn(*hidden.shape, dtype=dtype, grad=False).masked_fill(hidden, low).requires_grad_()
    )


@pytest.mark.parametrize("pattern", HIDDEN)
@pytest.mark.parametrize(
    ("dtype", "low"),
    [(torch.float32, -1e4), (torch.bfloat16, None), (torch.float16, None)],
    ids=str,
)
def test_they_are_skipped(cpu, pattern, dtype, low):
    inputs, hidden = inputs_of(cpu, dtype), HIDDEN[pattern]
    bias = bias_of(cpu, hidden, low or torch.finfo(dtype).min, dtype)
    out = calls.check_attention(*inputs, bias=bias).outputs[0]
    # An incoming NaN reaches every key that takes part in a product.
    grads = run(ff.attention, *inputs, bias=bias, grad_outputs=[out * math.nan]).grads
    assert torch.equal(grads[2][0, 0, :, 0] == 0, hidden.expand(70, -1).all(0))


@pytest.mark.parametrize("by", ["bias", "mask", "window"])
def test_a_query_that_sees_no_other_key_still_weighs_them(cpu, by):
    hidden, options = HIDDEN["left padding"].repeat(70, 1), {}
    if by == "bias":
        hidden[[3, 69]] = True
    elif by == "mask":
        options["mask"] = hidden | (torch.arange(70)[:, None] != 66)
    else:
        hidden, options["causal"] = hidden[0], True
    calls.check_attention(*inputs_of(cpu), bias=bias_of(cpu, hidden, -1e4), **options)


@pytest.mark.parametrize("by", ["score", "relative bias", "alibi"])
def test_a_term_that_bridges_the_gap_keeps_them(cpu, by):
    query, key, value = (tensor.detach() for tensor in inputs_of(cpu))
    options = {}
    if by == "score":
        query[..., 0], key[:, :, -1, 0] = 300, 300
    elif by == "alibi":
        options["alibi_slopes"] = torch.tensor([1000.0])
    else:
        options["relative_bias"] = torch.tensor([[0.0, 3e4, 0.0]])
    bias = HIDDEN["right padding"] * -1e4
    out = ff.attention(query, key, value, bias=bias, **options)
    torch.testing.assert_close(out[0, 0, -1], value[0, 0, -1])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_one_that_is_not_finite_spreads_as_in_the_formula(cpu, operand, poison):
    inputs = [tensor.detach().abs() for tensor in inputs_of(cpu)]
    inputs[operand][:, :, -1, -1] = poison
    out = ff.attention(*inputs, bias=HIDDEN["right padding"] * LOWEST)
    assert out[..., -1].isnan().all()
