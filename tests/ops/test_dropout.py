"""Dropout: exact against the oracle given its mask, and a mask that is random and reproducible."""

import math

import pytest
import torch

import fastformer as ff
from fastformer.backends.choice import kernels
from tests import oracle
from tests.accuracy import SEED, Results, assert_identical, noise_like, run
from tests.ops import calls
from tests.ops.calls import cases, check_attention, qkv
from tests.ops.examples import EXAMPLES, each_example, total

DROPPING = {
    name: each
    for name, each in EXAMPLES.items()
    if each.op not in ("linear_cross_entropy", "rotary")
}
each_dropping_example = pytest.mark.parametrize("example", DROPPING.values(), ids=list(DROPPING))


@pytest.mark.core
def test_attention_over_several_tiles(backend, dtype):
    check_attention(*qkv(backend, 1, 2, 133, 150, dtype=dtype), dropout_p=0.2)


ATTENTION = {
    "causal": ((1, 1, 150, 131), lambda b: {"causal": True}),
    "window": ((1, 1, 150, 190), lambda b: {"window": (17, 3)}),
    "left-padded": ((1, 1, 20, 150), lambda b: {"mask": b.tensor(torch.arange(150) > 76)}),
    "holes": ((2, 1, 20, 150), lambda b: {"mask": b.mask(2, 1, 1, 150, share=0.3)}),
    "bias": ((2, 2, 20, 70), lambda b: {"bias": b.randn(2, 20, 70)}),
    "one-query": ((2, 2, 1, 300), lambda b: {}),
    "three-queries": ((1, 2, 3, 131), lambda b: {"causal": True}),
}


@pytest.mark.parametrize("case", cases(ATTENTION, core=["one-query"]))
def test_attention_options_leave_the_mask_in_place(backend, case):
    sizes, options = case
    check_attention(*qkv(backend, *sizes, key_heads=1), **options(backend), dropout_p=0.5)


def attention_mask(backend, dropout_p, **options):
    return calls.attention_keep(*qkv(backend, 2, 2, 128, 128, **options), dropout_p=dropout_p)


def packed_mask(backend, dropout_p, **options):
    inputs = calls.packed_qkv(backend, 4 * 64, heads=4, **options)
    keep = calls.attention_keep(*inputs, calls.offsets(backend, [64] * 4), dropout_p=dropout_p)
    return torch.stack([keep[:, i : i + 64, i : i + 64] for i in range(0, 4 * 64, 64)])


def layer_norm_mask(backend, dropout_p, **options):
    return calls.layer_norm_keep(backend.randn(128, 512, **options), dropout_p=dropout_p)


def feed_forward_mask(backend, dropout_p, **options):
    inputs = calls.feed_forward_inputs(backend, (128,), hidden=512, **options)
    return calls.feed_forward_keep(*inputs, dropout_p=dropout_p)


each_mask = pytest.mark.parametrize(
    "mask_of", [attention_mask, packed_mask, layer_norm_mask, feed_forward_mask]
)


@each_mask
@pytest.mark.parametrize("dropout_p", [0.1, pytest.param(0.7, marks=pytest.mark.large)])
def test_the_mask_has_the_right_rate_and_no_pattern(backend, mask_of, dropout_p):
    """Each statistic is a standard normal variable; there are tens of thousands of them."""
    keep = mask_of(backend, dropout_p).cpu().double()
    noise = (keep - (1 - dropout_p)) / math.sqrt(dropout_p * (1 - dropout_p))
    assert abs(noise.sum()) / math.sqrt(noise.numel()) < 5

    for axis, size in enumerate(noise.shape):
        slices = noise.movedim(axis, 0).flatten(1)
        assert slices.sum(1).abs().max() / math.sqrt(slices.shape[1]) < 6, f"along axis {axis}"
        assert len(slices.unique(dim=0)) == size, f"a slice repeats along axis {axis}"

    # The correlation of the mask with itself under every cyclic shift, along any mix of axes.
    power = torch.fft.fftn(noise).abs().square()
    correlations = torch.fft.ifftn(power).real.flatten()[1:] / math.sqrt(noise.numel())
    assert correlations.abs().max() < 7.5  # a shift by half counts each pair twice


@pytest.mark.large
@each_mask
def test_the_mask_does_not_depend_on_the_thread_count(backend, mask_of, request):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    alone = mask_of(backend, 0.3)
    torch.set_num_threads(before)
    request.getfixturevalue("three_threads")
    assert torch.equal(mask_of(backend, 0.3), alone)


@pytest.mark.large
@pytest.mark.kernels
@each_mask
def test_the_mask_does_not_depend_on_the_dtype_or_instruction_set(backend, mask_of, monkeypatch):
    in_bf16 = mask_of(backend, 0.3, dtype=torch.bfloat16)
    if backend.instruction_set:
        monkeypatch.setattr(kernels("cpu"), "instruction_set", kernels("cpu").instruction_sets[0])
    assert torch.equal(mask_of(backend, 0.3), in_bf16)


@pytest.mark.large
def test_the_mask_does_not_depend_on_the_head_size(backend):
    assert torch.equal(
        attention_mask(backend, 0.3, size=24), attention_mask(backend, 0.3, size=256)
    )


@each_dropping_example
def test_each_call_draws_anew_and_a_seed_repeats_them(backend, example):
    function, inputs = example.function(0.5), example.inputs(backend, grad=False)

    def two_calls():
        torch.manual_seed(0)
        return [total(function(*inputs)) for _ in range(2)]

    first, second = two_calls()
    assert not torch.equal(first, second)
    torch.testing.assert_close(two_calls(), [first, second], rtol=0, atol=0)


@pytest.mark.framework
@each_example
def test_no_dropout_leaves_the_generator_alone(backend, example):
    inputs = example.inputs(backend)
    torch.manual_seed(SEED)
    expected = torch.rand(4, device=backend.device)
    run(example.function(), *inputs)
    assert torch.equal(torch.rand(4, device=backend.device), expected)


def test_a_probability_of_one_drops_everything(backend):
    results = check_attention(*qkv(backend, 1, 1, 20), dropout_p=1.0)
    assert not any(tensor.any() for tensor in results.tensors())
    results = calls.check_layer_norm(*calls.layer_norm_inputs(backend, 5, 100), dropout_p=1.0)
    assert not results.grads[0].any()
    for activation in ("relu", "gelu"):
        inputs = calls.feed_forward_inputs(backend)
        results = calls.check_feed_forward(*inputs, activation=activation, dropout_p=1.0)
        assert not results.grads[0].any()


@pytest.mark.large
@each_mask
def test_a_tiny_probability_drops_about_nothing(backend, mask_of):
    assert (~mask_of(backend, 1e-6)).sum() <= 2


@pytest.mark.usefixtures("deterministic")
@pytest.mark.framework
@each_dropping_example
def test_backward_uses_the_back_end_and_mask_of_its_forward(backend, example):
    function, inputs = example.function(0.5), example.inputs(backend)
    expected = run(function, *inputs)

    torch.manual_seed(SEED)
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    with ff.use_backend("auto" if backend.name == "reference" else "reference"):
        grads = torch.autograd.grad(
            outputs, [inputs[i] for i in expected.grads], noise_like(outputs)
        )
    assert_identical(Results(outputs, dict(enumerate(grads))), expected)


def test_returned_weights_are_those_after_dropout():
    query, key, value = (torch.randn(1, 2, 9, 8, dtype=torch.float64) for _ in range(3))
    out, weights = ff.attention(query, key, value, dropout_p=0.5, return_weights=True)
    options = {"dropout_p": 0.5, "keep": weights != 0, "return_weights": True}
    assert 0 < (weights == 0).sum() < weights.numel()
    torch.testing.assert_close((out, weights), oracle.attention(query, key, value, **options))
