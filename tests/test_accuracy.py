"""The suite's own instruments can fail."""

import math
from unittest.mock import Mock

import pytest
import torch

import fastformer as ff
from fastformer.backends import plans
from fastformer.backends.choice import kernels
from tests.accuracy import check
from tests.ops import calls


def with_wrong_gradient(x):
    return x.sin() + 3e-5 * (x - x.detach())


def overwriting_its_input(x):
    out = x.sin()
    x.data[0] += 1e-7
    return out


def overwriting_its_gradient(x):
    def negate(grad):
        negated = -grad
        grad.neg_()
        return -negated

    out = x.sin()
    out.register_hook(negate)
    return out


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x.sin() + 1e-5, "output 0.*above the bound"),
        (lambda x: x.sin().where(x > 0, math.nan), "output 0.*nan"),
        (lambda x: x.sin().double(), "output 0"),
        (lambda x: x.sin().half().float(), "output 0.*above the bound"),
        (with_wrong_gradient, "gradient of argument 0.*above the bound"),
        (overwriting_its_input, "an input.*was written to"),
        (overwriting_its_gradient, "an incoming gradient.*was written to"),
    ],
)
def test_the_rule_rejects_small_faults(function, complaint):
    x = torch.linspace(0, 3, 50, requires_grad=True)
    check(torch.sin, torch.sin, x)
    with pytest.raises(AssertionError, match=complaint):
        check(function, torch.sin, x)


@pytest.mark.framework
@pytest.mark.kernels
def test_a_result_that_no_kernel_wrote_is_nan(backend, monkeypatch):
    inputs = calls.qkv(backend, queries=3)
    assert ff.attention(*inputs).isfinite().all()
    idle = Mock(backend=kernels(backend.name))
    monkeypatch.setattr(type(idle.backend), "plan", lambda *_: idle)
    plans.forget()
    assert ff.attention(*inputs).isnan().all()
