import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from fastformer.blocks import leaves
from tests.nn.test_leaves import WIDTH, tokens
from tests.nn.twins import (
    accelerated,
    assert_near,
    assert_twins,
    assert_untouched,
    ops,
    randomized,
)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.tiny = nn.Parameter(torch.ones(WIDTH)), 0.1

    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny)


class CastFirst(Norm):
    def forward(self, x):
        return self.weight * self.unit(x.to(torch.float32)).to(x.dtype)


class Offset(Norm):
    def forward(self, x):
        return (self.unit(x.float()) * (1 + self.weight.float())).type_as(x)


class LikeItsWeight(Norm):
    def forward(self, x):
        x = self.unit(x.float())
        if self.weight.dtype in (torch.float16, torch.bfloat16):
            x = x.to(self.weight.dtype)
        return self.weight * x


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 48, bias=False) for _ in range(2))
        self.down, self.act = nn.Linear(48, WIDTH, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Joint(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(WIDTH, 96, bias=False), nn.Linear(48, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(up * F.gelu(gate))


def torchs():
    return nn.RMSNorm(WIDTH, eps=0.1)


def layer():
    return randomized(nn.Sequential(CastFirst(), Gated(), Offset(), Joint(), torchs()))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("make", [CastFirst, Offset, LikeItsWeight, torchs])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_keeps_its_results_and_their_dtype(make, weights, dtype):
    stock = randomized(make()).to(weights)
    model, tolerance = accelerated(stock), 2e-5 if dtype == weights == torch.float32 else 3e-2
    ran = assert_twins(model, stock, lambda m: m(tokens(dtype=dtype)), tolerance)
    assert ran == ({"add_rms_norm": 1} if dtype == weights else {})
    assert leaves.NORMS[type(model)].offset == (make is Offset)


@pytest.mark.parametrize("make", [Gated, Joint])
@pytest.mark.parametrize("casts", [False, True])
def test_a_gated_net_is_fused(make, casts):
    def run(model):
        with torch.autocast("cpu", enabled=casts):
            return model(tokens())

    stock = make()
    ran = assert_twins(accelerated(stock), stock, run, 3e-2 if casts else 2e-5)
    assert ran == {"gated_feed_forward": 1}


@pytest.mark.parametrize(
    ("base", "forward"),
    [
        (Norm, lambda s, x: s.weight * s.unit(x.float())),  # half tokens come out in fp32
        (Norm, lambda s, x: s.weight * s.unit(x - x.mean(-1, keepdim=True))),
        (Norm, lambda s, x: s.weight * s.unit(x.clamp(-2, 2))),
        (Norm, lambda s, x: s.weight * s.unit(x.to(torch.bfloat16))),
        (Norm, lambda s, x: s.weight * s.unit(x) if s.training else x),
        (Norm, lambda s, x: s.weight * (x * torch.rsqrt(x.pow(2).mean(1, True) + s.tiny))),
        (Gated, lambda s, x: s.down(s.act(s.gate(x)) * s.up(s.act(x)))),
        (Gated, lambda s, x: s.down(s.act(s.gate(x)) + s.up(x))),
        (Joint, lambda s, x: s.down(F.gelu((h := s.both(x).chunk(2, -1))[1]) * h[0])),
    ],
)
def test_a_near_miss_is_left_alone(base, forward):
    module = type("Near", (base,), {"forward": forward})()
    with pytest.warns(UserWarning, match="nothing to swap"):
        ff.accelerate(module)
    assert type(module) not in leaves.NORMS


def test_a_later_hook_and_a_later_eps_are_obeyed():
    stock = layer()
    model = accelerated(stock)
    for each in (model, stock):
        each[0].tiny = 2.0
        each[1].up.register_forward_hook(lambda *call: 2 * call[2])
    ran = assert_twins(model, stock, lambda m: m(tokens()))
    assert ran == {"add_rms_norm": 3, "gated_feed_forward": 1}


def test_second_derivatives():
    def run(model):
        x = tokens(requires_grad=True)
        return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]

    stock = layer()
    assert assert_twins(accelerated(stock), stock, run, 1e-4)["add_rms_norm"] == 3


def test_pickles_and_restore():
    stock = layer()
    model = pickle.loads(pickle.dumps(accelerated(stock)))
    ran = assert_twins(model, stock, lambda m: m(tokens()))
    assert ran == {"add_rms_norm": 3, "gated_feed_forward": 2}
    assert_untouched(ff.restore(copy.deepcopy(model)), stock)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("tool", "fused"),
    [
        (lambda m: torch.export.export(m, (tokens(),)).module(), {}),
        (lambda m: torch.jit.trace(m, tokens()), {}),
        (torch.fx.symbolic_trace, {"add_rms_norm": 1}),  # it calls torch's module
        (lambda m: torch.compile(m, fullgraph=True, backend="eager"), {"gated_feed_forward": 2}),
    ],
)
def test_graphs(tool, fused):
    stock = layer()
    graph = tool(accelerated(stock))
    with ff.trace() as calls:
        assert_near(graph(tokens()), stock(tokens()))
    assert ops(calls) == fused
