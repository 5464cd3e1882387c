"""Corners of the kernels' arithmetic, against independent formulas."""

import pytest
import torch

from fastformer.backends import activations
from fastformer.backends.cpu import BACKEND
from fastformer.backends.dropout import drop_threshold
from tests.ops import calls

pytestmark = pytest.mark.core


def philox(counter, key, rounds):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32) ^ b ^ low,
            second % 2**32,
            (first >> 32) ^ d ^ high,
            first % 2**32,
        )
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return a, b, c, d


def test_the_model_of_philox_gives_the_published_answer():
    assert philox((0, 0, 0, 0), (0, 0), 10) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


def test_the_mask_is_philox_of_the_position(cpu):
    key, dropout_p, hidden = (0x89ABCDEF, 0x01234567), 0.5, torch.ones(3, 300)
    seed = torch.tensor([key[0] | key[1] << 32])
    calls.activation_plan(BACKEND, hidden, "relu", dropout_p).forward(hidden, seed, hidden)

    def is_kept(row, column):
        draw = column % 128 // 16
        word = philox((column // 128 * 16 + column % 16, row, 0, 0), key, 7)[draw // 2]
        return (word >> 16 * (draw % 2)) % 2**16 >= drop_threshold(dropout_p)

    assert hidden.tolist() == [[2 * is_kept(i, j) for j in range(300)] for i in range(3)]


@pytest.mark.parametrize("activation", activations.FUNCTIONS)
def test_activations_over_their_whole_range(cpu, activation):
    x = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([-1e9, -200, 200, 1e9])])[None]
    hidden, grad = torch.empty_like(x), torch.ones_like(x)
    calls.activation_plan(BACKEND, x, activation).backward(x, None, grad, hidden, None)
    exact_x = x.double().requires_grad_()
    exact = activations.FUNCTIONS[activation](exact_x)
    exact.sum().backward()
    torch.testing.assert_close(hidden.double(), exact.detach(), rtol=5e-7, atol=2e-7)
    torch.testing.assert_close(grad.double(), exact_x.grad, rtol=0, atol=2e-6)


@pytest.mark.parametrize("length", [20, 200])
def test_a_lone_key_gives_the_scores_no_gradient(cpu, length):
    inputs = calls.qkv(cpu, 1, 1, length, size=120)
    grads = calls.check_attention(*inputs, window=(0, 0), dropout_p=0.1).grads
    assert not grads[0].any()
    assert not grads[1].any()


def test_layer_norm_results_large_enough_to_be_streamed(cpu):
    x, residual, weight, bias = calls.layer_norm_inputs(cpu, 2048, 1024)
    calls.check_layer_norm(x, residual, weight, bias, dropout_p=0.1)
