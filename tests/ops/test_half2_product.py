"""The P100's product wherever its kernel runs: in the emulator, as PTX, or on that card."""

import pytest
import torch

from fastformer.backends.cuda import BACKEND, matmul, matmul_choice
from fastformer.backends.interface import Kind
from fastformer.backends.trials import Trial
from tests.backends.cuda.test_matmul import as_documented

pytestmark = [pytest.mark.core, pytest.mark.kernels]


@pytest.fixture
def p100(backend):
    if backend.name != "cuda" or not BACKEND.has_own_product(backend.device, torch.float16):
        pytest.skip("the kernel is for sm_60")
    return backend


@pytest.mark.parametrize("depth", [152, 568, 2072])
def test_each_layout_gives_the_documented_bits(p100, depth):
    a, b = (p100.randn(*s, dtype=torch.float16, grad=False) for s in ((129, depth), (depth, 128)))
    for layout in ("nt", "nn", "tn"):
        out = a.new_empty(129, 128, dtype=torch.float32)
        a, b = matmul.laid_out(layout, a, b)
        BACKEND.matmul(a, b, out)
        assert torch.equal(out.cpu(), as_documented(a, b)), layout


def test_the_first_use_trial(p100):
    """It has the epilogues, and sums that overflow on the way."""
    kind = Kind(matmul.OP, p100.device, torch.float16, 0, ("nt",))
    matmul_choice.trial(Trial(BACKEND, kind))
