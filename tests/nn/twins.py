"""Comparing a fused model with its stock twin."""

import copy
import pickle
from collections import Counter

import torch
from torch.testing import assert_close

import fastformer as ff


def randomized(model):
    """Zero biases and unit norms would hide a mix-up between them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def accelerated(stock, **flags):
    return ff.accelerate(copy.deepcopy(stock), **flags)


def assert_near(actual, expected, tolerance=2e-5):
    scale = max(1.0, expected.detach().abs().max().item()) if expected.numel() else 1.0
    assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def assert_same_gradients(fused, stock, tolerance=2e-5):
    pairs = list(zip(fused.named_parameters(), stock.named_parameters(), strict=True))
    assert any(theirs.grad is not None for _, (_, theirs) in pairs)
    for (name, ours), (stock_name, theirs) in pairs:
        assert name == stock_name
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, tolerance)


def assert_twins(fused, stock, run, tolerance=2e-5):
    """`run(model)` and its gradients agree. Returns how often each fused op ran."""
    fused.zero_grad()
    stock.zero_grad()
    with ff.trace() as calls:
        ours = run(fused)
    theirs = run(stock)
    assert_near(ours, theirs, tolerance)
    direction = torch.randn_like(theirs)
    ours.backward(direction)
    theirs.backward(direction)
    assert_same_gradients(fused, stock, tolerance)
    return ops(calls)


def assert_untouched(model, stock):
    def describe(module):
        hooks = [len(table) for name, table in vars(module).items() if name.startswith("_forward")]
        config = getattr(module, "config", None)
        return type(module), set(vars(module)), hooks, config and vars(config)

    assert list(map(describe, model.modules())) == list(map(describe, stock.modules()))
    assert b"fastformer" not in pickle.dumps(model)


def ops(calls):
    return Counter(call.op for call in calls)


def assert_train_alike(stock, loss_at_step, **flags):
    """30 steps, each with an optimizer made before the swap. Returns the fused ops that ran."""
    fused = copy.deepcopy(stock)
    start = copy.deepcopy(stock.state_dict())
    # With the default eps, Adam turns the rounding noise in a zero gradient into full steps.
    optimizers = [torch.optim.AdamW(m.parameters(), lr=3e-3, eps=1e-4) for m in (fused, stock)]
    ff.accelerate(fused, **flags)
    histories = [], []
    with ff.trace() as calls:
        for model, optimizer, history in zip((fused, stock), optimizers, histories, strict=True):
            for step in range(30):
                torch.manual_seed(step % 3)
                loss = loss_at_step(model.train())
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                history.append(loss.detach())
    ours, theirs = map(torch.stack, histories)
    assert theirs[-3:].mean() < 0.8 * theirs[:3].mean()
    assert_near(ours, theirs)
    assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=1e-4)
    assert max((start[name] - p).abs().max() for name, p in fused.state_dict().items()) > 1e-2
    return ops(calls)


def real_tokens(side="right", lengths=(7, 3, 5)):
    """bool [batch, longest], True at real tokens."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    if side == "holes":
        return real.roll(2, 1)
    return real.flip(1) if side == "left" else real
