"""`feed_forward` against the oracle."""

import math

import pytest
import torch

import fastformer as ff
from tests import layouts, oracle
from tests.accuracy import noise_like
from tests.ops.calls import cases, check_feed_forward, feed_forward_inputs

each_activation = pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
# ReLU saves its output for the backward pass, and the others their input.
each_saving = pytest.mark.parametrize("activation", ["relu", "gelu"])


@pytest.mark.core
@each_activation
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_each_activation_and_dtype(backend, dtype, activation, dropout_p):
    inputs = feed_forward_inputs(backend, dtype=dtype)
    check_feed_forward(*inputs, activation=activation, dropout_p=dropout_p)


SIZES = {
    "ones": ((1,), 1, 1, 1),
    "vector": ((), 8, 16, 8),
    "batched": ((2, 3, 5), 16, 64, 16),
    "wide": ((3,), 8, 1031, 5),
    "tall": ((530,), 8, 33, 8),
    "layer": ((257,), 96, 384, 96),
    "no-rows": ((0,), 8, 16, 8),
    "no-hidden": ((3,), 8, 0, 8),
    "no-inputs": ((3,), 0, 16, 8),
    "no-outputs": ((3,), 8, 16, 0),
}


@each_saving
@pytest.mark.parametrize("sizes", cases(SIZES, core=["wide", "tall"], large=["layer"]))
@pytest.mark.usefixtures("three_threads")
def test_sizes(backend, sizes, activation):
    check_feed_forward(*feed_forward_inputs(backend, *sizes), activation=activation, dropout_p=0.1)


@pytest.mark.large
@each_saving
def test_a_layer_in_each_dtype(backend, dtype, activation):
    inputs = feed_forward_inputs(backend, (130,), 32, 256, 64, dtype=dtype)
    check_feed_forward(*inputs, activation=activation, dropout_p=0.1)


@each_activation
def test_activation_and_slope_over_a_wide_range(backend, dtype, activation):
    """Through 1×1 weights, by stretches, so that large values do not loosen the bound for small."""
    for reach in (1, 10, 200, 250 if activation == "relu_squared" else 60000):  # within fp16
        x = backend.tensor(torch.linspace(-reach, reach, 64), dtype)[:, None].requires_grad_()
        one = backend.tensor([[1.0]], dtype)
        check_feed_forward(x, one, None, one, None, activation=activation)


@each_activation
def test_nan_passes_through(backend, activation):
    x, *parameters = feed_forward_inputs(backend, (3,), grad=False)
    x[1, 0] = math.nan
    out = ff.feed_forward(x, *parameters, activation=activation)
    assert out.isnan().sum(-1).tolist() == [0, out.shape[1], 0]


@each_saving
@pytest.mark.parametrize("absent", [(2,), (4,), (2, 4)], ids=["b1", "b2", "both"])
def test_biases_are_optional(backend, absent, activation):
    inputs = [None if i in absent else t for i, t in enumerate(feed_forward_inputs(backend))]
    check_feed_forward(*inputs, activation=activation)


@each_saving
@pytest.mark.parametrize("wanted", range(5), ids=["x", "w1", "b1", "w2", "b2"])
def test_only_one_input_needs_a_gradient(backend, wanted, activation):
    inputs = feed_forward_inputs(backend, grad=False)
    inputs[wanted].requires_grad_()
    check_feed_forward(*inputs, activation=activation, dropout_p=0.25)


@pytest.mark.parametrize("layout", layouts.UNUSUAL)
def test_unusual_strides(backend, dtype, layout):
    inputs = feed_forward_inputs(backend, (2, 5), outputs=24, dtype=dtype)
    grads = [layout(*noise_like(inputs[:1]))]
    check_feed_forward(*map(layout, inputs), activation="gelu", grad_outputs=grads)


def test_gradient_from_a_sum(backend, dtype):
    grad = backend.tensor(1.0, dtype).expand(37, 20)
    check_feed_forward(*feed_forward_inputs(backend, dtype=dtype), grad_outputs=[grad])


@pytest.mark.kernels
@each_activation
def test_one_wide_tensor_is_saved_at_most(backend, activation):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()), lambda _: None
    ):
        ff.feed_forward(*feed_forward_inputs(backend), activation=activation, dropout_p=0.1)
    assert sum(size >= 37 * 75 for size in sizes) == 1


def test_the_bias_goes_in_before_the_product_is_rounded(backend):
    """In bf16, 1 + 2⁻⁹ is 1, and the hidden unit would be at ReLU's kink."""
    values = [[1, 1]], [[1, 2**-9]], [-1], [[1]]
    x, w1, b1, w2 = (backend.tensor(each, torch.bfloat16) for each in values)
    ff.feed_forward(x.requires_grad_(), w1, b1, w2, None).sum().backward()
    assert x.grad.tolist() == [[1, 2**-9]]


@pytest.mark.large
def test_relu_with_the_initial_weights_of_linear(backend, dtype):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))
    parameters = layers.to(backend.device, dtype).parameters()
    check_feed_forward(backend.randn(128, 64, dtype=dtype), *parameters)
