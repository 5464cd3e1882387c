"""bf16 on AMX's tiles: real ones where the CPU has them, and emulated in the sanitized build."""

import pytest
import torch

import fastformer as ff
from fastformer.backends.cpu import BACKEND
from fastformer.backends.interface import Backend
from tests.accuracy import assert_identical, run
from tests.backends.cpu.test_matmul import LAYOUTS, own_product, whole_numbers
from tests.ops import calls

BF16 = torch.bfloat16
WITH_TILES = [name for name in BACKEND.instruction_sets if name.startswith("amx")]
pytestmark = [pytest.mark.core, pytest.mark.parametrize("cpu", WITH_TILES, indirect=True)]

# Alone, a small term is lost beside a large one. Tiles add every other term apart.
LARGE_AND_SMALL = [2.0**25, 1, -(2.0**25), 1]


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (LARGE_AND_SMALL, [1, 1, 1, 1], 2),
        ([2.0**-130], [2.0**100], 0),
        ([2.0**-65], [2.0**-65], 0),
        ([2.0**24, 3], [1, 1], 2.0**24 + 4),
    ],
    ids=["two sums", "subnormal operand", "subnormal product", "tie to even"],
)
def test_a_product_rounds_as_intels_manual_says(cpu, left, right, expected):
    a, b = torch.tensor([left], dtype=BF16), torch.tensor([right], dtype=BF16).T
    assert own_product(a, b, torch.float32).item() == expected


def test_both_passes_of_attention_run_on_tiles(cpu):
    query, terms = (
        torch.zeros(1, 1, 8, 4, dtype=BF16),
        torch.tensor(LARGE_AND_SMALL * 2, dtype=BF16),
    )
    value = terms.view(1, 1, 8, 1).requires_grad_()
    out = ff.attention(query, query, value)
    out.backward(value.detach())
    assert out.flatten().tolist() == value.grad.flatten().tolist() == [0.5] * 8


@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size"),
    [(5, 1, 1, 1), (16, 32, 32, 16), (17, 33, 33, 17), (47, 95, 8, 80), (130, 129, 64, 64)],
)
def test_attention_past_each_edge_of_a_tile(cpu, queries, keys, size, value_size):
    shapes = {"size": size, "value_size": value_size}
    calls.check_attention(*calls.qkv(cpu, 1, 1, queries, keys, **shapes, dtype=BF16, mean=0.5))


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "dropout_p": 0.2}, {"window": (21, 3), "softcap": 2.0}, {"scale": 1.0}],
    ids=str,
)
def test_attention_with_options(cpu, options):
    inputs = calls.qkv(cpu, 1, 2, 70, 75, size=40, key_heads=1, dtype=BF16)
    calls.check_attention(*inputs, **options, bias=cpu.randn(70, 75, dtype=BF16))


def test_padded_keys_never_enter_a_tile(cpu):
    inputs = calls.qkv(cpu, 1, 1, 20, 140, size=24, dtype=BF16)
    mask = cpu.mask(140)
    mask[:11] = mask[125:] = False
    clean = calls.check_attention(*inputs, mask=mask)
    for tensor in inputs[1:]:
        tensor.detach()[:, :, ~mask] = torch.nan
    assert_identical(clean, run(ff.attention, *inputs, mask=mask))


def test_packed_sequences(cpu):
    inputs = calls.packed_qkv(cpu, 100, heads=1, size=32, dtype=BF16)
    calls.check_packed(*inputs, calls.offsets(cpu, [13, 0, 1, 67, 16]), dropout_p=0.1)


def test_a_decoding_step_has_gradients(cpu):
    calls.check_attention(*calls.qkv(cpu, 1, 2, 1, 70, size=16, dtype=BF16))


def test_each_thread_configures_its_own_tiles(cpu, threads):
    calls.check_attention(*calls.qkv(cpu, 1, 1, 140, 270, size=16, dtype=BF16))


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_a_product_in_every_orientation(cpu, left, right):
    a, b = whole_numbers(cpu, 37, 546, dtype=BF16), whole_numbers(cpu, 546, 19, dtype=BF16)
    bias = whole_numbers(cpu, 19, dtype=BF16)
    out = own_product(LAYOUTS[left](a), LAYOUTS[right](b), BF16, bias)
    assert torch.equal(out, (a.double() @ b.double() + bias).to(BF16))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(49, 64, 300), (1061, 9, 17), (3, 520, 70)])
def test_a_product_rounds_fp32_weights_and_adds_to_fp32_sums(cpu, rows, depth, columns):
    a, b = whole_numbers(cpu, rows, depth, dtype=BF16), whole_numbers(cpu, columns, depth).T
    start = whole_numbers(cpu, rows, columns)
    out = own_product(a, b * (1 + 2**-10), torch.float32, start=start)
    assert torch.equal(out, a.float() @ b + start)


@pytest.mark.parametrize(
    ("rows", "weights", "result", "is_ours"),
    [
        (15, BF16, BF16, False),
        (512, BF16, BF16, True),
        (513, BF16, BF16, False),
        (513, torch.float32, BF16, True),
        (513, BF16, torch.float32, True),
    ],
    ids=str,
)
def test_which_products_are_left_to_torch(cpu, monkeypatch, rows, weights, result, is_ours):
    monkeypatch.setattr(Backend, "matmul", lambda *_: None)
    a, out = torch.ones(rows, 2, dtype=BF16), torch.zeros(rows, 3, dtype=result)
    BACKEND.matmul(a, torch.ones(2, 3, dtype=weights), out)
    assert out.unique().tolist() == [2 * is_ours]


def test_the_loop_of_the_peak_counts_whole_tiles(cpu):
    operations = BACKEND.kernels.spin_multiply_adds(BF16, 2)
    assert operations == 2 * 6 * (2 * 16 * 16 * 32) * torch.get_num_threads()
