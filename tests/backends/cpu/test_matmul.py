"""The extension's own matrix product, called directly so that torch's cannot pass for it."""

import math

import pytest
import torch

from fastformer.backends.cpu import BACKEND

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
    BACKEND._kernels.matmul(a, b, out, bias, start is not None)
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


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (5, 769, 64), (1061, 9, 17), (8, 20, 2100), (50, 390, 300)],
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_sizes_past_each_block(cpu, threads, rows, depth, columns, accumulate):
    a = whole_numbers(cpu, rows, depth, dtype=torch.float16)
    b = whole_numbers(cpu, depth, columns, dtype=torch.float16)
    start = whole_numbers(cpu, rows, columns) if accumulate else None
    expected = a.float() @ b.float() + (start if accumulate else 0)
    assert torch.equal(own_product(a, b, torch.float32, start=start), expected)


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
