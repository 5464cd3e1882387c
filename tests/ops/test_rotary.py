"""`rotary` against the oracle."""

import pytest
import torch

import fastformer as ff
from fastformer.backends import plans
from fastformer.backends.reference.rotary import Request
from tests import layouts, oracle
from tests.accuracy import noise_like
from tests.ops.calls import cases, check_rotary, rotary_inputs

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@pytest.mark.core
@each_pairing
def test_each_dtype(backend, dtype, interleaved):
    x, cos, sin = rotary_inputs(backend, (2, 3, 9, 80), dtype=dtype)
    check_rotary(layouts.token_major(x), cos, sin, interleaved=interleaved)


SHAPES = {
    "one-pair": ((5, 2), (5, 1)),
    "vector": ((64,), (32,)),
    "odd": ((3, 7, 45), (7, 19)),
    "short-tail": ((3, 7, 22), (3, 1, 11)),
    "wide": ((2, 1100), (2, 550)),
    "per-sequence": ((2, 5, 3, 16), (2, 5, 1, 8)),
    "five-axes": ((2, 3, 2, 5, 16), (2, 1, 1, 5, 8)),
    "many-rows": ((3, 130, 5, 64), (130, 1, 32)),
    "no-pairs": ((3, 8), (3, 0)),
    "no-rows": ((2, 0, 8), (0, 4)),
}


@each_pairing
@pytest.mark.parametrize("shapes", cases(SHAPES, core=["odd"], large=["many-rows"]))
@pytest.mark.usefixtures("three_threads")
def test_shapes(backend, shapes, interleaved):
    check_rotary(*rotary_inputs(backend, *shapes), interleaved=interleaved)


@pytest.mark.parametrize("other", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_angles_have_their_own_dtypes_and_shapes(backend, other):
    x, cos, sin = rotary_inputs(backend, angles=(3, 9, 32), dtype=torch.bfloat16)
    assert check_rotary(x, cos.float(), sin[0].to(other)).outputs[0].dtype == torch.bfloat16


@each_pairing
@pytest.mark.parametrize("wanted", [1, 2], ids=["cos", "sin"])
def test_learned_angles(backend, wanted, interleaved):
    inputs = rotary_inputs(backend, (2, 3, 9, 80), grad=False)
    inputs[wanted].requires_grad_()
    check_rotary(*inputs, interleaved=interleaved)


@pytest.mark.parametrize("layout", layouts.UNUSUAL)
def test_unusual_strides(backend, layout):
    inputs = rotary_inputs(backend)
    check_rotary(*map(layout, inputs), grad_outputs=[layout(*noise_like(inputs[:1]))])


def test_stride_zero_input_and_gradient(backend):
    x, cos, sin = rotary_inputs(backend, (1, 3, 9, 64))
    grad = backend.tensor(1.0).expand(2, 3, 9, 64)
    check_rotary(x.expand(2, -1, -1, -1), cos, sin, grad_outputs=[grad])


@pytest.mark.kernels
def test_the_result_has_the_layout_of_x_and_only_angles_are_saved(backend):
    x, cos, sin = rotary_inputs(backend)
    x, shapes = layouts.token_major(x), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        assert ff.rotary(x, cos, sin).transpose(1, 2).is_contiguous()
    assert shapes == [cos.shape, sin.shape]


@pytest.mark.core
@pytest.mark.kernels
@each_pairing
def test_a_plan_turns_part_of_a_projection_in_place(backend, interleaved):
    packed, cos, sin = rotary_inputs(backend, (1, 9, 5, 80), (1, 9, 1, 32), grad=False)
    expected, heads = packed.clone(), packed[:, :, 1:4]
    expected[:, :, 1:4] = oracle.rotary(heads, cos, -sin, interleaved=interleaved)
    plan = plans.get(backend.name, Request(heads.device, heads.dtype, 80, 32, interleaved))
    plan.forward(heads, cos, sin, heads, True)
    torch.testing.assert_close(packed, expected)
