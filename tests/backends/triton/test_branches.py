"""The interpreter takes code that the compiler may refuse, and ignores what it is told of
alignment. So the branches that the usual variants miss are compiled here, from public calls.
"""

import pytest
import torch

pytest.importorskip("triton")

from fastformer.triton_kernels.view import View

import fastformer as ff
from fastformer.backends.triton import BACKEND, launch
from fastformer.backends.triton.ahead_of_time import Recorder
from fastformer.ops.rms_norm import add_offset_rms_norm

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("compiler")]


def leaf(*shape, dtype=torch.float16):
    """One element past an aligned address."""
    return torch.zeros(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape).requires_grad_()


def attention():
    query, key, value = leaf(2, 1, 5, 7), leaf(2, 1, 9, 7), leaf(2, 1, 9, 16)
    by_query = torch.ones(5, 1, dtype=torch.bool)
    return ff.attention(query, key, value, mask=by_query, bias=leaf(2, 1, 1, 9))


def wide_layer_norm():
    x, weight = leaf(2, 9000), leaf(9000, dtype=torch.float32)
    return sum(ff.add_layer_norm(x, None, weight, None, dropout_p=0.1, return_sum=True))


def narrow_layer_norm():
    return ff.add_layer_norm(leaf(3, 3), leaf(3, 3), None, leaf(3), dropout_p=0.1)


def feed_forwards():
    weights = leaf(20, 4), leaf(20), leaf(4, 20), None
    return sum(
        ff.feed_forward(leaf(3, 4), *weights, activation=name, dropout_p=0.1)
        for name in ("relu", "gelu_tanh", "silu", "relu_squared")
    )


def rms_norms():
    wide = add_offset_rms_norm(leaf(2, 9000), None, leaf(9000), 1.0, dropout_p=0.1)
    return wide.sum() + ff.add_rms_norm(leaf(3, 3), leaf(3, 3), None).sum()


def gated():
    weights = leaf(20, 4).detach(), leaf(20, 4), leaf(4, 20).detach()
    return ff.gated_feed_forward(leaf(3, 4), *weights, activation="gelu", dropout_p=0.1)


def rotations():
    angles, odd = torch.zeros(5, 16), leaf(5, 3).detach()
    x = torch.zeros(2, 5, 80, dtype=torch.float16, requires_grad=True)
    return ff.rotary(ff.rotary(x, angles, angles, interleaved=True), odd, odd)


def smoothed_loss():
    options = {"weight": torch.ones(11), "label_smoothing": 0.1, "reduction": "none"}
    input, weight = leaf(3, 4, dtype=torch.float32), leaf(11, 4, dtype=torch.float32)
    return ff.linear_cross_entropy(input, weight, torch.arange(3), **options)


def views_in(argument):
    if isinstance(argument, View):
        yield argument
    elif isinstance(argument, tuple):
        for member in argument:
            yield from views_in(member)


@pytest.mark.parametrize(
    "call",
    [
        attention,
        wide_layer_norm,
        narrow_layer_norm,
        feed_forwards,
        rms_norms,
        gated,
        rotations,
        smoothed_loss,
    ],
)
def test_it_compiles_and_is_as_aligned_as_it_says(monkeypatch, call):
    card = Recorder(80)
    monkeypatch.setattr(launch, "card_of", lambda device: card)
    monkeypatch.setattr(type(BACKEND), "refusal", lambda self, request: None)
    with ff.use_backend("triton"):
        call().sum().backward()
    assert len(card.launches) >= 2
    for job in card.launches:
        assert card.binary(job._replace(fallbacks=())).asm["cubin"]
        for view in views_in(job.arguments):
            address = view.pointer.data_ptr() // view.pointer.element_size()
            assert not any(offset % view.alignment for offset in (address, *view.strides))
