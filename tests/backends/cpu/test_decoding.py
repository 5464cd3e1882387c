"""The short way for one-query steps gives what the long way gives, and takes nothing else."""

import pytest
import torch

import fastformer as ff
from fastformer.ops.decoding import try_decoding_step
from tests.ops import calls


def step(cpu, **options):
    query, key, value = calls.qkv(cpu, 2, 4, 1, 90, key_heads=2, grad=False, **options)
    mask = cpu.mask(2, 1, 1, 90)
    return {"query": query, "key": key, "value": value, "mask": mask, "scale": None}


@pytest.mark.core
def test_it_equals_the_long_way(cpu, dtype):
    inputs = step(cpu, dtype=dtype)
    with ff.trace() as trace:
        short = try_decoding_step("attention", **inputs, grouped=True)
    assert [(call.op, call.backend) for call in trace] == [("attention", "cpu")]
    assert torch.equal(short, ff.attention(**inputs, window=(None, None)))
    calls.check_attention(*list(inputs.values())[:3], mask=inputs["mask"], causal=True)


@pytest.mark.parametrize("shape", [(1, 1, 1, 90), (2, 4, 1, 90), (2, 1, 1, 1)])
def test_its_mask_broadcasts(cpu, shape):
    inputs = step(cpu) | {"mask": cpu.mask(*shape), "scale": 0.3}
    short = try_decoding_step("attention", **inputs, grouped=True)
    assert torch.equal(short, ff.attention(**inputs, window=(None, None)))


@pytest.mark.core
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("query", lambda t: t.requires_grad_()),
        ("query", lambda t: t[:, :3]),
        ("query", lambda t: t[:1]),
        ("query", lambda t: t[..., :8]),
        ("query", lambda t: t.expand(-1, -1, 2, -1)),
        ("query", lambda t: t.double()),
        ("key", lambda t: t.half()),
        ("key", lambda t: t[0]),
        ("key", lambda t: t[None]),
        ("key", lambda t: t[:, :0]),
        ("key", lambda t: torch._efficientzerotensor(t.shape)),
        ("key", lambda t: torch.nested.as_nested_tensor(t)),
        ("key", lambda t: t.to("meta")),
        ("key", lambda t: t.to_sparse()),
        ("key", lambda t: t._neg_view()),
        ("value", lambda t: t[:, :, :5]),
        ("value", lambda t: None),
        ("mask", lambda t: t.float()),
        ("mask", lambda t: t[..., :5]),
        ("mask", lambda t: t.expand(-1, 2, -1, -1)),
        ("mask", lambda t: t.expand(-1, -1, 2, -1)),
        ("scale", lambda _: "1"),
        ("scale", lambda _: float("nan")),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_it_declines_anything_else(cpu, name, change):
    inputs = step(cpu)
    inputs[name] = change(inputs[name])
    assert try_decoding_step("attention", **inputs, grouped=True) is None


def test_it_respects_autocast_the_named_back_end_and_the_grouping_flag(cpu):
    inputs = step(cpu)
    assert try_decoding_step("attention", **inputs, grouped=False) is None
    for context in (torch.autocast("cpu"), ff.use_backend("reference")):
        with context:
            assert try_decoding_step("attention", **inputs, grouped=True) is None
