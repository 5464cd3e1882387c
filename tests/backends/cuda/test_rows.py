"""The row kernels' own seams, which the shared suite cannot know of."""

import pytest
import torch

import fastformer as ff
from fastformer.backends import activations
from fastformer.backends.cuda import BACKEND, launch, rows
from fastformer.backends.reference import cross_entropy
from tests.ops import calls
from tests.targets import Target


@pytest.fixture
def emulated(emulate, monkeypatch):
    """A card of one SM, so that every block takes many rows."""
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 1)
    with ff.use_backend("cuda"):
        yield Target("cuda")


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("width", [256, 264, 3073, 4096, 4104, 6145])
def test_layer_norm_where_spans_and_blocks_end(emulated, emulate, order, width):
    emulate(order=order)
    inputs = calls.layer_norm_inputs(emulated, 11 if width > 1000 else 150, width)
    calls.check_layer_norm(*inputs, dropout_p=0.2, return_sum=width % 16 == 0)


def test_a_constant_row_has_no_deviation(emulated):
    x = torch.randn(9, 1).expand(9, 777) * 1000
    assert not ff.add_layer_norm(x, None, None, None).any()


def test_more_spans_than_resident_warps(emulated):
    inputs = calls.feed_forward_inputs(emulated, rows=(6,), hidden=33 * rows.SPAN_WIDTH + 4)
    calls.check_feed_forward(*inputs, activation="gelu")


def test_the_mask_depends_on_neither_dtype_nor_alignment(emulated):
    def mask(dtype, offset):
        ones = torch.ones(offset + 5 * 520, dtype=dtype)[offset:].view(5, 520)
        calls.activation_plan(BACKEND, ones, "relu", 0.5).forward(ones, torch.tensor(7), ones)
        return ones != 0

    masks = [mask(dtype, offset) for dtype in (torch.float32, torch.float16) for offset in (0, 1)]
    assert 0.45 < masks[0].float().mean() < 0.55
    assert all(torch.equal(masks[0], other) for other in masks[1:])


@pytest.mark.parametrize(("dropout_p", "kept"), [(1e-6, 1), (1 - 1e-6, 0)])
def test_the_ends_of_the_threshold(emulated, dropout_p, kept):
    ones = torch.ones(1024, 256)
    calls.activation_plan(BACKEND, ones, "relu", dropout_p).forward(ones, torch.tensor(7), ones)
    assert ((ones != 0) == kept).all()


@pytest.mark.parametrize("name", activations.FUNCTIONS)
def test_activations_over_the_whole_line(emulated, name):
    x = torch.cat([torch.linspace(-12, 12, 4092), torch.tensor([-1e4, -100, 100, 1e4])])[None]
    hidden, grad = torch.empty_like(x), torch.ones_like(x)
    calls.activation_plan(BACKEND, x, name).backward(x, None, grad, hidden, None)
    exact = x.double().requires_grad_()
    value = activations.FUNCTIONS[name](exact)
    value.sum().backward()
    torch.testing.assert_close(hidden.double(), value, rtol=3e-7, atol=1e-6)
    torch.testing.assert_close(grad.double(), exact.grad, rtol=0, atol=3e-6)


@pytest.mark.parametrize("classes", [1, 3, 9, 4097])
def test_the_loss_at_every_alignment_of_a_row(emulated, dtype, classes):
    inputs = calls.loss_inputs(emulated, rows=(8,), classes=classes, dtype=dtype)
    calls.check_loss(*inputs, label_smoothing=0.1, reduction="none")


def test_a_target_out_of_range_spoils_only_its_own_row(emulated):
    target, losses = torch.tensor([2**40, 1, -1, 5, -100]), torch.empty(5)
    logits = torch.zeros(5, 5)
    plan = BACKEND.plan(cross_entropy.Request(logits.device, logits.dtype, 5, -100, 0.0))
    plan.forward(logits, target, torch.ones(5), torch.ones(5), losses)
    assert losses.isnan().tolist() == [True, False, True, True, False]
    assert logits[1].tolist() == pytest.approx([0.2, -0.8, 0.2, 0.2, 0.2])


def test_a_row_too_wide_for_32_bits_raises():
    with pytest.raises(ValueError, match="rows of 2147483648 elements"):
        calls.activation_plan(BACKEND, torch.empty(1, 2**31, device="meta"), "relu")
