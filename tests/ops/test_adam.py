"""The optimizer's kernels, against torch's optimizer in float64."""

import math

import pytest
import torch

import fastformer as ff
from fastformer.backends import choice, first_use
from fastformer.backends.reference import adam

SHAPES = [(adam.CHUNK + 37,), (3, 5), (1,), (2, 64)]


def weights_of(backend):
    """One starts at an address that no vector may be loaded from."""
    weights = [backend.randn(*shape) for shape in SHAPES]
    return [*weights, backend.randn(1100, grad=False)[1:].requires_grad_()]


def groups(weights):
    own = {"lr": 0.03, "betas": (0.5, 0.9), "weight_decay": 0.0, "maximize": True}
    return [{"params": weights[:2]}, {"params": weights[2:], **own}]


@pytest.mark.parametrize(
    ("name", "max_norm", "steps"),
    [
        pytest.param("AdamW", 9.0, 3, marks=pytest.mark.core),
        ("Adam", None, 3),
        pytest.param("AdamW", 130.0, 100, marks=pytest.mark.large),
    ],
)
def test_weights_and_moments_are_torchs(backend, name, max_norm, steps):
    ours = weights_of(backend)
    theirs = [weight.detach().double().requires_grad_() for weight in ours]
    options = {"lr": 0.01, "weight_decay": 0.1}
    fused = getattr(ff.optim, name)(groups(ours), **options, max_grad_norm=max_norm)
    stock = getattr(torch.optim, name)(groups(theirs), **options)
    for step in range(steps):
        for index, (weight, twin) in enumerate(zip(ours, theirs, strict=True)):
            grad = backend.randn(*weight.shape, std=1 + step % 3 - 0.5, grad=False)
            # Each tensor counts its own steps.
            weight.grad, twin.grad = (
                (None, None) if (step, index) == (1, 1) else (grad, grad.double())
            )
        if max_norm:
            norm = torch.nn.utils.clip_grad_norm_(theirs, max_norm)
        with ff.trace() as calls:
            fused.step()
        stock.step()
        assert [(call.op, call.backend) for call in calls] == [("optim", backend.name)]
        assert (
            fused.grad_norm is None if max_norm is None else fused.grad_norm.isclose(norm.float())
        )
    for weight, twin in zip(ours, theirs, strict=True):
        torch.testing.assert_close(weight, twin.float(), rtol=1e-5, atol=2e-6)
        expected = {key: value.to(weight) for key, value in stock.state[twin].items()}
        state = {key: value.to(weight) for key, value in fused.state[weight].items()}
        torch.testing.assert_close(state, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.kernels
def test_unscaling_skipping_and_copies(backend, dtype):
    kind = adam.Request(backend.device, dtype).kind()
    first_use.run_trial(choice.kernels(backend.name), kind)


@pytest.mark.parametrize("fault", [math.inf, math.nan])
def test_a_scaler_skips_a_step_for_all_tensors_alike(backend, fault):
    """The last is left to torch, and counts towards the norm."""
    ours = [backend.randn(70), backend.randn(4, 3), backend.randn(5, dtype=torch.float64)]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    fused, stock = ff.optim.AdamW(ours, max_grad_norm=1), torch.optim.AdamW(theirs)
    scalers = [torch.amp.GradScaler(backend.device.type, init_scale=64) for _ in range(2)]
    for broken in (None, 0, 2, None):
        slopes = [backend.randn(*w.shape, dtype=w.dtype, grad=False) for w in ours]
        if broken is not None:
            slopes[broken][3] = fault
        for weights, optimizer, scaler in zip((ours, theirs), (fused, stock), scalers, strict=True):
            scaler.scale(
                sum((w * s).sum() for w, s in zip(weights, slopes, strict=True))
            ).backward()
            if optimizer is stock:
                scaler.unscale_(stock)
                torch.nn.utils.clip_grad_norm_(theirs, 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scalers[0].get_scale() == 16
    assert [fused.state[weight]["step"] for weight in ours] == [2, 2, 2]
    for weight, twin in zip(ours, theirs, strict=True):
        torch.testing.assert_close(weight, twin)
        torch.testing.assert_close(fused.state[weight]["exp_avg"], stock.state[twin]["exp_avg"])
