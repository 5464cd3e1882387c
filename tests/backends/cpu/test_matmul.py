"""The extension's own matrix product, called directly so that torch's cannot pass for it."""

import math

import pytest
import torch

import fastformer as ff
from fastformer.backends.cpu import BACKEND
from fastformer.ops.linear import linear

pytestmark = pytest.mark.core

LAYOUTS = {
    "rows": lambda t: t,
    "columns": lambda t: t.T.contiguous().T,
    "pages apart": lambda t: torch.empty(len(t), 1024, dtype=t.dtype)[:, : t.shape[1]].copy_(t),
    "scattered": lambda t: t.repeat_interleave(2, 1)[:, ::2],
}


def own_product(a, b, dtype, bias=None, start=None):
    out = (
        torch.full((len(a), b.shape[1]), math.nan, dtype=dtype) if start is None else start.clone()
    )
    BACKEND.kernels.matmul(a, b, out, bias, start is not None)
    return out


def whole_numbers(cpu, *shape, dtype=torch.float32):
    """Every partial sum of their products is exact in fp32, so results must be equal."""
    return (cpu.randint(9, *shape) - 4).to(dtype)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_every_orientation(cpu, dtype, left, right):
    a, b = whole_numbers(cpu, 23, 401, dtype=dtype), whole_numbers(cpu, 401, 83, dtype=dtype)
    bias = whole_numbers(cpu, 166, dtype=dtype)[::2]
    out = own_product(LAYOUTS[left](a), LAYOUTS[right](b), dtype, bias)
    assert torch.equal(out, (a.double() @ b.double() + bias).to(dtype))


@pytest.mark.parametrize("rows", [1, 4, 9, 16, 17, 32, 33])
@pytest.mark.parametrize(("depth", "columns"), [(2, 1), (21, 5), (385, 103), (800, 48)])
def test_a_few_rows_times_a_layers_weights(cpu, threads, rows, depth, columns):
    a, weights = whole_numbers(cpu, rows, depth), whole_numbers(cpu, columns, depth)
    bias, out = whole_numbers(cpu, columns), torch.full((rows, columns + 2), math.nan)
    BACKEND.kernels.matmul(a, weights.T, out[:, 1:-1], bias, False)
    assert torch.equal(out[:, 1:-1], a @ weights.T + bias)
    assert out[:, [0, -1]].isnan().all()


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (5, 769, 64), (1061, 9, 17), (8, 20, 2100), (50, 1560, 300)],
)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_sizes_past_each_block(cpu, threads, half, rows, depth, columns):
    a = whole_numbers(cpu, rows, depth, dtype=half)
    b = whole_numbers(cpu, depth, columns, dtype=half)
    for dtype in (torch.float32, half):
        start, product = whole_numbers(cpu, rows, columns, dtype=dtype), a.float() @ b.float()
        assert torch.equal(own_product(a, b, dtype), product.to(dtype))
        assert torch.equal(own_product(a, b, dtype, start=start), (product + start).to(dtype))


@pytest.mark.parametrize("columns", [slice(0, 32), slice(1, 33), slice(0, 31)], ids=str)
@pytest.mark.parametrize("row_stride", [34, 35])
def test_pairs_never_reach_beside_a_row(cpu, columns, row_stride):
    a = torch.full((7, row_stride), math.nan, dtype=torch.bfloat16)[:, columns]
    a.copy_(whole_numbers(cpu, *a.shape))
    b = whole_numbers(cpu, a.shape[1], 32, dtype=torch.bfloat16)
    assert torch.equal(own_product(a, b, torch.float32), a.float() @ b.float())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("columns", [80, 83])
def test_pairs_round_an_fp32_operand_as_a_cast_does(cpu, layout, columns):
    if BACKEND.instruction_set not in ("avx512_bf16", "avx512_emulated", "amx", "amx_emulated"):
        pytest.skip("this build multiplies no pairs")
    a, b = cpu.randn(9, 71, grad=False).bfloat16(), cpu.randn(71, columns, grad=False)
    b[:, ::2] = (b[:, ::2].view(torch.int32) & ~0xFFFF | 0x8000).view(torch.float32)  # ties
    out = own_product(a, LAYOUTS[layout](b), torch.float32)
    assert torch.equal(out, own_product(a, b.bfloat16(), torch.float32))


@pytest.mark.parametrize("rows", [0, 3, 40])
@pytest.mark.parametrize("op", ["linear", "feed_forward"])
def test_autocast_makes_no_copy_of_weights_that_the_product_rounds(cpu, monkeypatch, op, rows):
    x, bias = cpu.randn(rows, 24), cpu.randn(24)
    w1, w2 = (cpu.randn(24, 24, grad=False).bfloat16().float().requires_grad_() for _ in range(2))
    inputs = (x, w1, bias) if op == "linear" else (x, w1, bias, w2, None)

    def results(rounds_weights):
        monkeypatch.setattr(BACKEND, "rounds_weights", rounds_weights)
        saved = []
        keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        with keep, torch.autocast("cpu", torch.bfloat16):
            out = (linear if op == "linear" else ff.feed_forward)(*inputs)
        assert any(t is w1 for t in saved) == rounds_weights
        return out, *torch.autograd.grad(out.sum(), inputs[:3])

    for uncast, cast in zip(results(True), results(False), strict=True):
        torch.testing.assert_close(uncast, cast, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("op", [linear, ff.feed_forward])
def test_uncast_weights_compile_as_one_graph(monkeypatch, op):
    monkeypatch.setattr(BACKEND, "rounds_weights", True)
    x, weight = (torch.randn(24, 24, requires_grad=True) for _ in range(2))
    inputs = (x, weight) if op is linear else (x, weight, None, weight, None)

    def results(function):
        with torch.autocast("cpu", torch.bfloat16):
            out = function(*inputs)
        return out, *torch.autograd.grad(out.sum(), (x, weight))

    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled), results(op), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(40, 400, 1100), (1000, 400, 48)])
def test_tasks_shrink_either_way_without_changing_a_bit(cpu, threads, rows, depth, columns):
    a, b = cpu.randn(rows, depth, grad=False), cpu.randn(depth, columns, grad=False)
    out = own_product(a, b, torch.float32)
    torch.testing.assert_close(out, a @ b, rtol=0, atol=2e-4)
    assert torch.equal(out, own_product(LAYOUTS["columns"](a), b, torch.float32))  # a fixed cut


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_and_rounded_as_torch_does(cpu, half):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)[None]
    wide = values.float()
    tiny = torch.finfo(torch.float32).tiny
    values, wide = (t[~(wide.abs() < 2 * tiny)][None] for t in (values, wide))  # flushed to zero
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    one = torch.ones(1, 1)
    torch.testing.assert_close(own_product(one, values, torch.float32), wide, **exactly)

    ties = wide[:, :-1] / 2 + wide[:, 1:] / 2
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    edges = torch.tensor([[65519.0, 65520.0, 1e30, 2.0**-25, 1.5 * 2.0**-25]])
    wide = torch.cat([wide, ties, *beside, edges], 1)
    torch.testing.assert_close(own_product(one, wide, half), wide.to(half), **exactly)
