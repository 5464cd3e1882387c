"""The inline PTX against its definitions: emulated, interpreted, and on a card if there is one."""

import math

import pytest
import torch

from fastformer.backends.cuda.launch import architecture
from fastformer.backends.cuda.variant import ELEMENT_TYPES
from tests.backends.cuda.probes import CPU, probe, run
from tests.ptx import cards

LANES = range(32)
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(params=["emulated", "interpreted", "card"])
def device(request, emulate, monkeypatch):
    emulate(75)
    if request.param == "interpreted":
        request.getfixturevalue("pascal_compiler")
        cards.install(monkeypatch, "cuda", 75)
    return request.getfixturevalue("card") if request.param == "card" else CPU


@pytest.fixture
def turing(device):
    if architecture(device) < 75:
        pytest.skip("needs sm_75 or later")
    return device


# The (row, column) of a lane's element i, from "Matrix Fragments for mma.m16n8k8" in the PTX ISA.
def a_or_c_position(lane, i):
    group, in_group = lane >> 2, lane % 4
    return group if i in (0, 1) else group + 8, in_group * 2 + (i & 1)


def b_position(lane, i):
    group, in_group = lane >> 2, lane % 4
    return in_group * 2 + i, group


def fragments(matrix, position, count):
    rows = [[matrix[position(lane, i)] for i in range(count)] for lane in LANES]
    return torch.tensor(rows, dtype=matrix.dtype)


def mma(a, b, c, device):
    halves = [fragments(a, a_or_c_position, 4), fragments(b, b_position, 2), torch.zeros(32, 2)]
    words = torch.cat(halves, 1).half().view(torch.float32)
    registers = torch.cat([words, fragments(c, a_or_c_position, 4)], 1)
    return run(probe("matrix_product"), registers, torch.zeros(32, 4), device=device)


def ldmatrix(memory, offsets, count, transposed, device):
    """[lane, matrix, 2]: the two elements of each register."""
    words = torch.cat([memory.view(torch.int32).flatten(), offsets.int()])
    variant = probe(f"matrix_load<{count}, {str(transposed).lower()}>")
    return run(variant, words, torch.zeros(32, count, 2, dtype=torch.int16), device=device)


def test_mma_follows_the_fragment_tables(turing):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randint(-60, 60, (n, 8), generator=generator).float() for n in (16, 8, 16))
    assert torch.equal(mma(a, b, c, turing), fragments(a @ b + c, a_or_c_position, 4))


def test_mma_accumulates_in_fp32(turing):
    a, b = torch.full((16, 8), 60000.0), torch.full((8, 8), 2.0)
    assert (mma(a, b, torch.ones(16, 8), turing) == 8 * 120000 + 1).all()


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_follows_its_table(turing, count, transposed):
    """Lanes 8m to 8m + 7 address the rows of matrix m, and four lanes in turn receive a row."""
    memory = torch.arange(256, dtype=torch.int16).view(32, 8)
    rows = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    matrices = memory[rows].view(4, 8, 8)[:count]
    in_lane_order = (matrices.mT if transposed else matrices).reshape(count, 32, 2)
    out = ldmatrix(memory, 16 * rows, count, transposed, turing)
    assert torch.equal(out, in_lane_order.transpose(0, 1))


@pytest.mark.parametrize(
    ("offset", "message"), [(8, "misaligned"), (512, "outside"), (-16, "outside")]
)
def test_ldmatrix_checks_even_the_addresses_it_does_not_use(emulate, offset, message):
    emulate(75)
    offsets = torch.tensor([0] * 31 + [offset])
    with pytest.raises(RuntimeError, match=message):
        ldmatrix(torch.zeros(32, 8, dtype=torch.int16), offsets, 1, False, CPU)


def test_the_emulated_mma_agrees_with_the_real_one(emulate, card):
    if architecture(card) < 75:
        pytest.skip("needs sm_75 or later")
    emulate(75)
    a, b, c = torch.randn(16, 8), torch.randn(8, 8), torch.randn(16, 8)
    torch.testing.assert_close(mma(a, b, c, CPU), mma(a, b, c, card), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kernel", ["matrix_product", "matrix_load<1, true>"])
def test_pascal_has_no_tensor_cores(emulate, kernel):
    with pytest.raises(RuntimeError, match="needs sm_75"):
        run(probe(kernel), torch.zeros(32, 8), torch.zeros(32, 4))


def convert(values, dtype, singly, device):
    variant = probe(f"convert<{ELEMENT_TYPES[values.dtype]}, {ELEMENT_TYPES[dtype]}>")
    out = torch.zeros_like(values, dtype=dtype)
    out = run(variant, values, out, singly, (len(values) // 256,), device)
    expected = values.to(dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(out.signbit() | out.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("singly", [0, 1])
def test_every_16_bit_value_widens_and_every_tie_rounds_as_in_torch(device, half, singly):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(half)
    convert(values, torch.float32, singly, device)
    wide = values.float()
    ties = wide / 2 + wide.roll(-1) / 2
    ties[:4] = torch.tensor([65519.996, 65520, torch.finfo(torch.float32).max, 2**-25])
    near = [ties.nextafter(torch.tensor(bound)) for bound in (-math.inf, math.inf)]
    convert(torch.cat([wide, ties, *near]), half, singly, device)


def test_ex2_and_rcp(device):
    x = torch.cat([torch.linspace(-120, 120, 28), torch.tensor([-math.inf, -127, 0, 1e-40])])
    out = run(probe("approximations"), x, torch.zeros(32, 2), device=device)
    torch.testing.assert_close(out[:28, 0], x[:28].exp2(), rtol=3e-7, atol=0)
    torch.testing.assert_close(out[:28, 1], 1 / x[:28], rtol=2e-7, atol=0)
    assert out[28:, 0].tolist() == [0, 0, 1, 1]
    assert out[30:, 1].tolist() == [math.inf, math.inf]


# Known answers published with the Random123 library: the counter and the key, and the result.
PI = "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0"


@pytest.mark.parametrize("emulated", [60, 75])
@pytest.mark.parametrize(
    ("rounds", "given", "answer"),
    [
        (7, "0 0 0 0 0 0", "5f6fb709 0d893f64 4f121f81 4f730a48"),
        (7, PI, "4dfccaba 190a87f0 c47362ba b6b5242a"),
        (10, PI, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox(device, emulate, emulated, rounds, given, answer):
    emulate(emulated)
    words = torch.tensor([int(word, 16) for word in given.split()]).int()
    out = run(probe(f"random_bits<{rounds}>"), words, torch.zeros(4).int(), device=device)
    assert " ".join(f"{word % 2**32:08x}" for word in out.tolist()) == answer
