import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from fastformer.nn import chains
from tests.nn.twins import accelerated, assert_near, assert_twins, assert_untouched, ops

WIDTH = 32


def tokens(**options):
    torch.manual_seed(1)
    return torch.randn(4, 128, WIDTH, **options)


class Parts(nn.Module):
    rate = 0.0

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.0)


class Mlp(Parts):
    def forward(self, x):
        return self.drop(self.down(self.act(self.up(x))))


class Wordy(Parts):
    def forward(self, tokens: torch.Tensor, unused=None) -> torch.Tensor:
        """The same, in other words."""
        wide = self.up(tokens)
        wide = F.gelu(wide, approximate="tanh")
        wide = F.dropout(wide, self.rate, self.training)
        if self.norm is not None:
            return self.norm(tokens + self.narrow(wide))
        return self.narrow(wide)

    def narrow(self, wide):
        return self.drop(self.down(wide))


class Output(Parts):
    def forward(self, x, residual):
        return self.norm(self.drop(x) + residual)


def sequential():
    up, down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
    return nn.Sequential(nn.LayerNorm(WIDTH), up, nn.ReLU(True), nn.Dropout(0.0), down, nn.Tanh())


def without_source():
    scope = {"Parts": Parts}
    exec("class Made(Parts):\n def forward(s, x): return s.down(s.act(s.up(x)))", scope)
    return scope["Made"]()


@pytest.mark.parametrize("make", [Mlp, Wordy, sequential, without_source])
def test_an_mlp_is_fused_however_it_is_written(make):
    stock = make()
    fused = accelerated(stock)
    assert assert_twins(fused, stock, lambda m: m(tokens())) == {"feed_forward": 1}
    assert type(fused).__name__ == type(stock).__name__
    assert list(map(type, fused.children())) == list(map(type, stock.children()))


CALLS = []


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down(m.act(m.up(x))) * 2,
        lambda m, x: m.down(m.act(m.up(x).mul_(2))),
        lambda m, x: (x.mul_(2), m.down(m.act(m.up(x))))[1],
        lambda m, x: (CALLS.append(1), m.down(m.act(m.up(x))))[1],
        lambda m, x: (setattr(m, "seen", x), m.down(m.act(m.up(x))))[1],
        lambda m, x: m.down(m.act(m.up(x))) if x.sum() > 0 else x,
        lambda m, x: m.down(m.act(m.up(x))) if x.grad is not None else x,
        lambda m, x: x if m.training is True else m.down(m.act(m.up(x))),
        lambda m, x: x if x.dtype == torch.float32 else m.down(m.act(m.up(x))),
        lambda m, x: x if isinstance(x, torch.Tensor) else m.down(m.act(m.up(x))),
        lambda m, x: m.down(F.dropout(m.act(m.up(x)), m.rate)),
        torch.no_grad()(lambda m, x: m.down(m.act(m.up(x)))),
    ],
)
def test_a_forward_that_does_more_is_left_alone_and_never_run(forward):
    model = type("Odd", (Parts,), {"forward": forward})()
    with pytest.warns(UserWarning, match="nothing to swap"):
        ff.accelerate(model)
    assert not CALLS
    assert not hasattr(model, "seen")


@pytest.mark.parametrize(
    ("change", "fuses"),
    [
        (lambda m: setattr(m, "norm", None), True),
        (lambda m: setattr(m, "narrow", lambda wide: 3 * m.down(wide)), False),
        (lambda m: setattr(m, "rate", 1.0), False),
        (lambda m: m.up.register_forward_hook(lambda *call: 2 * call[2]), False),
        (lambda m: nn.utils.parametrizations.weight_norm(m.down), False),
    ],
)
def test_later_changes_are_seen(change, fuses):
    stock = Wordy()
    fused = accelerated(stock)
    fused(tokens())
    change(stock), change(fused)
    assert assert_twins(fused, stock, lambda m: m(tokens()))["feed_forward"] == fuses


def test_a_class_that_is_patched_later_is_read_again(monkeypatch):
    stock = Mlp()
    fused = accelerated(stock)
    monkeypatch.setattr(Mlp, "forward", lambda m, x: m.down(m.up(x)))
    assert not assert_twins(fused, stock, lambda m: m(tokens()))


@pytest.mark.parametrize("alone", [False, True])
def test_dropout_runs_on_the_kernel(alone):
    model = nn.Dropout() if alone else Output()
    (model if alone else model.drop).p, model.norm = 0.25, nn.Identity()
    ff.accelerate(model)
    assert {type(m) for m in model.modules() if isinstance(m, nn.Dropout)} == {nn.Dropout}
    x = tokens(requires_grad=True)
    residual = torch.zeros(()) if alone else torch.ones_like(x)
    out = model(x) if alone else model(x, residual)
    assert "fastformer_add_dropout" in out.grad_fn.name()
    (kept,) = torch.autograd.grad(out.sum(), x)
    assert_near(out, residual + x * kept)
    assert_near(kept.unique(), torch.tensor([0, 4 / 3]))
    assert abs((kept == 0).float().mean() - 0.25) < 0.02

    twin = copy.deepcopy(model).eval()
    assert_near(twin(x) if alone else twin(x, residual), residual + x)


def test_dropout_keeps_strides_and_works_in_place():
    x, model = tokens(), ff.accelerate(nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5, True)))
    assert model[0](x.mT).stride() == x.mT.stride()
    assert model[1](x) is x
    assert not x.all()


@pytest.mark.parametrize(
    "run",
    [
        lambda m: m.double()(tokens().double()),
        lambda m: m(x=tokens()),
        lambda m: m(tokens()[:1, :2]),
        lambda m: torch.func.vmap(m)(tokens().expand(2, -1, -1, -1)),
        lambda m: torch.func.jvp(m, (tokens(),), (tokens(),))[1],
        lambda m: m(torch.nested.nested_tensor([*tokens()], layout=torch.jagged)).values(),
    ],
)
def test_other_calls_run_as_stock(run):
    stock = Mlp()
    assert not assert_twins(accelerated(stock), stock, run)


@pytest.mark.parametrize("make", [Mlp, Wordy, sequential])
def test_second_derivatives(make):
    def penalty(model):
        x = tokens(requires_grad=True)
        out = model(model(x))
        return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0] + out

    stock = make()
    assert assert_twins(accelerated(stock), stock, penalty, 1e-4) == {"feed_forward": 2}


def test_batched_gradients():
    model = Mlp()
    model.drop.p = 0.5
    x, directions = tokens(requires_grad=True), torch.randn(2, 4, 128, WIDTH)
    out = ff.accelerate(model)(x)
    each = [torch.autograd.grad(out, x, d, retain_graph=True)[0] for d in directions]
    assert_near(
        torch.autograd.grad(out, x, directions, is_grads_batched=True)[0], torch.stack(each)
    )


@pytest.mark.parametrize("case", ["output", "frozen", "autocast"])
def test_changes_in_place(case):
    def run(model):
        model.up.requires_grad_(case != "frozen")
        x = tokens(requires_grad=True) * 1
        with torch.autocast("cpu", enabled=case == "autocast"):
            return model(x).mul_(2) if case == "output" else x.add_(model(x))

    stock = Mlp()
    assert_twins(accelerated(stock), stock, run, 2e-2 if case == "autocast" else 2e-5)


def with_dropout():
    return nn.Sequential(Mlp(), sequential(), nn.Dropout(0.5)).eval()


def test_copies_pickles_and_restore():
    stock = with_dropout()
    fused = accelerated(stock)
    for twin in (ff.accelerate(copy.deepcopy(fused)), pickle.loads(pickle.dumps(fused))):
        assert assert_twins(twin, stock, lambda m: m(tokens())) == {"feed_forward": 2}
        assert_untouched(ff.restore(twin), stock)
    assert isinstance(fused[1][1:], chains.Sequential)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool",
    [
        lambda m: torch.export.export(m, (tokens(),)).module(),
        lambda m: torch.jit.trace(m, tokens()),
        torch.jit.script,
        torch.fx.symbolic_trace,
    ],
)
def test_exported_graphs_hold_torchs_ops_alone(tool):
    stock = with_dropout()
    graph = tool(accelerated(stock))
    with ff.trace() as calls:
        assert_near(graph(tokens()), stock(tokens()))
    assert not calls
    if isinstance(graph, torch.jit.ScriptModule):
        torch.jit.save(graph, io.BytesIO())


def test_compiles_as_one_graph():
    stock = with_dropout()
    fused = torch.compile(accelerated(stock), fullgraph=True, backend="aot_eager")
    with ff.trace() as calls:
        assert_near(fused(tokens()), stock(tokens()))
    assert ops(calls) == {"feed_forward": 2}
