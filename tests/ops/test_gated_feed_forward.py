"""`gated_feed_forward` against the oracle."""

import math

import pytest
import torch

import fastformer as ff
from tests import layouts, oracle
from tests.accuracy import noise_like
from tests.ops.calls import cases, check_gated, gated_inputs


@pytest.mark.core
def test_each_dtype(backend, dtype):
    check_gated(*gated_inputs(backend, hidden=72, dtype=dtype), dropout_p=0.25)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_each_activation(backend, activation):
    check_gated(*gated_inputs(backend, (5,)), activation=activation)


SIZES = {
    "ones": ((1,), 1, 1, 1),
    "vector": ((), 8, 16, 8),
    "wide": ((3,), 8, 1031, 5),
    "tall": ((2, 265), 8, 33, 8),
    "layer": ((257,), 96, 384, 96),
    "no-rows": ((0,), 8, 16, 8),
    "no-hidden": ((3,), 8, 0, 8),
    "no-inputs": ((3,), 0, 16, 8),
    "no-outputs": ((3,), 8, 16, 0),
}


@pytest.mark.parametrize("sizes", cases(SIZES, core=["wide", "tall"], large=["layer"]))
@pytest.mark.usefixtures("three_threads")
def test_sizes(backend, sizes):
    check_gated(*gated_inputs(backend, *sizes), dropout_p=0.1)


def test_nan_passes_through(backend):
    x, *weights = gated_inputs(backend, (3,), grad=False)
    x[1, 0] = math.nan
    assert ff.gated_feed_forward(x, *weights).isnan().sum(-1).tolist() == [0, 20, 0]


@pytest.mark.parametrize("wanted", range(4), ids=["x", "w_gate", "w_up", "w_down"])
def test_only_one_input_needs_a_gradient(backend, wanted):
    inputs = gated_inputs(backend, (5,), grad=False)
    inputs[wanted].requires_grad_()
    check_gated(*inputs)


@pytest.mark.large
@pytest.mark.parametrize("layout", layouts.UNUSUAL)
def test_unusual_strides(backend, dtype, layout):
    inputs = gated_inputs(backend, (2, 5), outputs=24, dtype=dtype)
    check_gated(*map(layout, inputs), grad_outputs=[layout(*noise_like(inputs[:1]))])


@pytest.mark.kernels
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_only_the_two_products_are_saved_and_x_if_a_weight_needs_it(backend, frozen):
    x, *weights = gated_inputs(backend, grad=not frozen)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        ff.gated_feed_forward(x.requires_grad_(), *weights)
    assert [shape[1] for shape in shapes if shape[0] == len(x)] == [24, 150][frozen:]
