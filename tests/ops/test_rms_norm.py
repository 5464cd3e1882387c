"""`add_rms_norm` against the oracle. LayerNorm's tests cover what the two share."""

import math

import pytest
import torch

import fastformer as ff
from fastformer.ops.rms_norm import add_offset_rms_norm
from tests import layouts, oracle
from tests.accuracy import check, noise_like, run
from tests.ops.calls import cases, check_rms_norm, layer_norm_inputs


def inputs_of(backend, *shape, **options):
    """Their mean is not zero, which is what tells the two norms apart."""
    x, _, weight, _ = layer_norm_inputs(backend, *shape, **options)
    return x, backend.randn(*shape, mean=1, **options), weight


@pytest.mark.core
@pytest.mark.parametrize("return_sum", [False, True], ids=["post-norm", "pre-norm"])
def test_each_dtype(backend, dtype, return_sum):
    inputs = inputs_of(backend, 3, 5, 104, dtype=dtype)
    check_rms_norm(*inputs, dropout_p=0.25 * return_sum, return_sum=return_sum)


@pytest.mark.parametrize(
    "width", cases({str(w): w for w in (1, 17, 576, 16385)}, core=["17", "16385"])
)
def test_widths(backend, width):
    check_rms_norm(*inputs_of(backend, 3, width), dropout_p=0.1)


@pytest.mark.large
@pytest.mark.usefixtures("three_threads")
def test_the_weights_gradient_sums_over_many_rows(backend, dtype):
    check_rms_norm(*inputs_of(backend, 4099, 40, dtype=dtype))


@pytest.mark.parametrize("eps", [0.0, 0.5])
def test_residual_and_weight_are_optional(backend, eps):
    check_rms_norm(backend.randn(5, 104, mean=1), None, None, eps=eps)


def test_dtypes_as_autocast_mixes_them(backend):
    x = backend.randn(5, 104, dtype=torch.bfloat16)
    results = check_rms_norm(x, *inputs_of(backend, 5, 104)[1:], return_sum=True)
    assert results.outputs[0].dtype == torch.float32


def test_an_offset_is_added_to_the_weight_in_fp32(backend):
    def formula(x, residual, weight):
        return oracle.add_rms_norm(x, residual, 1 + weight.to(x.dtype))

    x, residual, _ = inputs_of(backend, 5, 104)
    weight = backend.randn(104, std=1e-3, dtype=torch.bfloat16)  # which 1 would swallow
    check(lambda *inputs: add_offset_rms_norm(*inputs, 1.0), formula, x, residual, weight)


@pytest.mark.large
def test_squares_beyond_the_range_of_fp16(backend):
    check_rms_norm(backend.randn(5, 104, dtype=torch.float16, std=5000), None, None)


def test_nan_stays_in_its_row(backend):
    x = backend.randn(3, 104, grad=False)
    x[1, 7] = math.nan
    assert ff.add_rms_norm(x, None, None).isnan().sum(-1).tolist() == [0, 104, 0]


@pytest.mark.large
@pytest.mark.parametrize("layout", layouts.UNUSUAL)
def test_unusual_strides(backend, layout):
    inputs = inputs_of(backend, 2, 3, 96)
    check_rms_norm(*map(layout, inputs), grad_outputs=[layout(*noise_like(inputs[:1]))])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_input(backend, shape):
    results = run(ff.add_rms_norm, *inputs_of(backend, *shape), return_sum=True)
    assert [t.shape for t in results.tensors()] == [shape] * 4 + [shape[-1:]]
    assert not any(tensor.any() for tensor in results.tensors())
