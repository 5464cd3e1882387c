"""The interpreter's arithmetic against Python's and torch's, and its control flow.

tests/backends/cuda/test_instructions.py holds its matrix instructions to the PTX manual.
"""

import math
from fractions import Fraction

import pytest
import torch

from tests.ptx.snippets import run

U32, S32, F32 = torch.uint32, torch.int32, torch.float32
INTEGERS = {"u16": torch.uint16, "s16": torch.int16, "u32": U32, "s32": S32}
INTEGERS |= {"u64": torch.uint64, "s64": torch.int64}
FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": F32, "f64": torch.float64}


def apply(opcode, dtype, *sources):
    """One thread for each row, as a register of the row's size. Booleans are predicates."""
    count = len(sources[0])
    tensors = [torch.zeros(sources[0].shape, dtype=dtype), *sources]
    tensors = [tensor[torch.arange(count + -count % 32) % count] for tensor in tensors]
    sizes = [tensor[0].nbytes for tensor in tensors]
    names = [f"%{'phrd'[size.bit_length() - 1]}{i}" for i, size in enumerate(sizes)]
    lines = [f"ld.b{8 * size} {names[i]}, [at{i}];" for i, size in enumerate(sizes)]
    lines += [f"{opcode} {', '.join(names)};", f"st.b{8 * sizes[0]} [at0], {names[0]};"]
    for start in range(0, count, 1024):
        pieces = [tensor[start : start + 1024] for tensor in tensors]
        run("\n".join(lines), *pieces, threads=len(pieces[0]))
    return tensors[0][:count]


def wrapped(numbers, dtype):
    low = torch.iinfo(dtype).min
    values = [(number - low) % 2 ** (8 * dtype.itemsize) + low for number in numbers]
    return torch.tensor(values, dtype=dtype)


def edges(dtype):
    info = torch.iinfo(dtype)
    return wrapped(
        [1, 2, 7, 100, -1, -7, info.max // 3, info.max, info.max // 2 + 1, ~info.max | 1], dtype
    )


def combinations(*choices):
    places = torch.cartesian_prod(*(torch.arange(len(each)) for each in choices))
    return [each[at] for each, at in zip(choices, places.view(len(places), -1).T, strict=True)]


def assert_gives(opcode, dtype, formula, *choices):
    sources = combinations(*choices)
    expected = wrapped(map(formula, *(source.tolist() for source in sources)), dtype)
    assert apply(opcode, dtype, *sources).tolist() == expected.tolist(), opcode


def assert_same_floats(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize(("name", "dtype"), INTEGERS.items(), ids=INTEGERS)
def test_integers(name, dtype):
    bits, values = 8 * dtype.itemsize, edges(dtype)
    counts = torch.tensor([0, 1, 5, bits - 1, bits, 70], dtype=U32)
    binary = {"add": int.__add__, "sub": int.__sub__, "mul.lo": int.__mul__, "min": min, "max": max}
    binary |= {"and": int.__and__, "or": int.__or__, "xor": int.__xor__}
    binary["mul.hi"] = lambda a, b: a * b >> bits
    binary["div"] = lambda a, b: int(Fraction(a, b))
    binary["rem"] = lambda a, b: a - b * int(Fraction(a, b))
    for opcode, formula in binary.items():
        assert_gives(f"{opcode}.{name}", dtype, formula, values, values)
    for opcode, formula in {"neg": int.__neg__, "not": int.__invert__, "abs": abs}.items():
        assert_gives(f"{opcode}.{name}", dtype, formula, values)
    assert_gives(f"mad.lo.{name}", dtype, lambda a, b, c: a * b + c, values, values, values)
    assert_gives(f"shl.{name}", dtype, int.__lshift__, values, counts)
    assert_gives(f"shr.{name}", dtype, int.__rshift__, values, counts)
    for other, target in INTEGERS.items():
        assert_gives(f"cvt.{other}.{name}", target, int, values)
        if other == f"{name[0]}{2 * bits}":
            assert_gives(f"mul.wide.{name}", target, int.__mul__, values, values)
    for relation in ("lt", "le", "eq", "ne", "ge", "gt"):
        formula = getattr(int, f"__{relation}__")
        assert_gives(f"setp.{relation}.{name}", torch.uint8, formula, values, values)


def test_bits():
    words, small = edges(U32), torch.tensor([0, 3, 8, 31, 32, 40], dtype=U32)
    assert_gives("popc.b32", U32, int.bit_count, words)
    assert_gives("clz.b32", U32, lambda a: 32 - a.bit_length(), words)
    assert_gives("bfe.u32", U32, lambda a, at, n: (a >> at) % 2**n, words, small, small)

    def signed_field(a, at, n):
        return n and ((a >> at) + 2 ** (n - 1)) % 2**n - 2 ** (n - 1)

    def inserted(field, base, at, n):
        return base & ~(2**n - 1 << at) | field % 2**n << at

    def rotated(low, high, n):
        return (high << 32 | low) << n % 32 >> 32

    def clamped(low, high, n):
        return (high << 32 | low) >> min(n, 32)

    assert_gives("bfe.s32", S32, signed_field, edges(S32), small, small)
    assert_gives("bfi.b32", U32, inserted, words, words, small, small)
    assert_gives("shf.l.wrap.b32", U32, rotated, words, words, small)
    assert_gives("shf.r.clamp.b32", U32, clamped, words, words, small)
    majority = torch.tensor([0xE8], dtype=U32)
    assert_gives("lop3.b32", U32, lambda a, b, c, _: a & b | c & (a | b), *[words] * 3, majority)
    sources = [0x33221100] * 2, [0x77E65544] * 2, [0x7610, 0x0E9A]
    permuted = apply("prmt.b32", U32, *(torch.tensor(each, dtype=U32) for each in sources))
    assert permuted.tolist() == [0x77E61100, 0x00FF0000]


def floats(dtype):
    info = torch.finfo(dtype)
    values = [0.0, -0.0, 1, -1.5, 2.5, 1 / 3, -777.7, info.tiny / 4, info.max, -math.inf, math.nan]
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(("name", "dtype"), FLOATS.items(), ids=FLOATS)
def test_floats(name, dtype):
    a, b = combinations(floats(dtype), floats(dtype))
    formulas = {"add": torch.add, "sub": torch.sub, "mul": torch.mul}
    formulas |= {"div.rn": torch.div} if dtype.itemsize > 2 else {}
    for opcode, formula in formulas.items():
        assert_same_floats(apply(f"{opcode}.{name}", dtype, a, b), formula(a, b))
    for opcode, formula in {"neg": torch.neg, "abs": torch.abs}.items():
        assert_same_floats(apply(f"{opcode}.{name}", dtype, a), formula(a))
    formulas = {"min": torch.fmin, "max": torch.fmax}
    formulas |= {"min.NaN": torch.minimum, "max.NaN": torch.maximum} if dtype == F32 else {}
    for opcode, formula in formulas.items():  # torch has no rule for the sign of a zero
        assert_same_floats(apply(f"{opcode}.{name}", dtype, a, b) + 0, formula(a, b) + 0)
    is_nan = a.isnan() | b.isnan()
    relations = {"lt": a < b, "ne": (a != b) & ~is_nan, "geu": ~(a < b), "nan": is_nan}
    for relation, expected in relations.items():
        assert torch.equal(apply(f"setp.{relation}.{name}", torch.bool, a, b), expected)
    assert_same_floats(apply(f"selp.{name}", dtype, a, b, a < b), a.where(a < b, b))
    assert_same_floats(apply(f"cvt.rn.{name}.f32", dtype, floats(F32)), floats(F32).to(dtype))


@pytest.mark.parametrize(
    ("opcode", "sources", "expected"),
    [
        ("fma.rn.f32", (1 + 2**-12, 1 + 2**-12, -1.0), 2**-11 + 2**-24),
        ("fma.rm.f32", (-1.0, 2**-30, 1.0), 1 - 2**-24),
        ("add.rp.f32", (1.0, 2**-30), 1 + 2**-23),
        ("add.rz.f32", (-1.0, 2**-30), 2**-24 - 1),
        ("mul.ftz.f32", (2**-130, 2.0**100), 0.0),
        ("ex2.approx.ftz.f32", (-130.0,), 0.0),
        ("ex2.approx.f32", (-130.0,), 2**-130),
        ("lg2.approx.f32", (8.0,), 3.0),
        ("rsqrt.approx.f32", (4.0,), 0.5),
        ("sqrt.rn.f32", (9.0,), 3.0),
        ("tanh.approx.f32", (-20.0,), -1.0),
        ("div.full.f32", (2.0**127, 2.0**127), 1.0),
        ("copysign.f32", (-1.0, 3.0), -3.0),
        ("max.f32", (-0.0, 0.0), 0.0),
        ("min.f32", (-0.0, 0.0), -0.0),
        ("cvt.sat.f32.f32", (1.5,), 1.0),
        ("cvt.rni.f32.f32", (2.5,), 2.0),
        ("cvt.rmi.f32.f32", (-2.5,), -3.0),
        ("cvt.rzi.s32.f32", (-2.9,), -2),
        ("cvt.rzi.s32.f32", (1e20,), 2**31 - 1),
        ("cvt.rzi.s32.f32", (math.nan,), 0),
        ("cvt.rn.f32.s32", (-(2**24) - 3,), -(2.0**24) - 4),
    ],
    ids=str,
)
def test_rounding_and_range(opcode, sources, expected):
    def tensor(value):
        return torch.tensor([value], dtype=F32 if isinstance(value, float) else S32)

    result = apply(opcode, tensor(expected).dtype, *map(tensor, sources))
    assert_same_floats(result, tensor(expected))


@pytest.mark.parametrize(("name", "step"), [("f16", 2**-10), ("bf16", 2**-7)])
def test_pairs_are_multiplied_and_added_with_one_rounding(name, step):
    """The product is a tie, and the term that breaks it is lost in fp32."""
    dtype = FLOATS[name]
    a, b, c = torch.tensor([[[1 + step] * 2], [[96] * 2], [[2**-24, -(2**-24)]]], dtype=dtype)
    result = apply(f"fma.rn.{name}x2", dtype, a, b, c)
    assert result.tolist() == [[96 + 128 * step, 96 + 64 * step]]

    a, b, c = (each.view(-1, 2) for each in combinations(*[floats(dtype)[1:]] * 3))
    expected = (a.double() * b.double() + c.double()).to(dtype)
    assert_same_floats(apply(f"fma.rn.{name}x2", dtype, a, b, c), expected)


@pytest.mark.parametrize(
    ("fold", "name", "expected"),
    [
        ("add", "s32", -32),
        ("min", "s32", -32),
        ("min", "u32", 0),
        ("max", "u32", -1),
        ("or", "b32", -1),
    ],
)
def test_folds(fold, name, expected):
    values, totals = torch.arange(-32, 32, dtype=S32)[:, None], torch.zeros(1, 1, dtype=S32)
    code = f"""
        ld.u32 %r0, [at0]; redux.sync.{fold}.{name} %r0, %r0, -1;
        setp.eq.u32 %p0, %laneid, 0; ld.param.u64 %d0, [tensor1];
        @%p0 red.{fold}.{name} [%d0], %r0;
    """
    run(code, values, totals, threads=64)
    assert totals.item() == expected


def test_lanes_part_in_loops_and_meet_again():
    """Each counts the steps of its own Collatz sequence, then takes its neighbour's count."""
    code = """
        add.u32 %r0, thread, 1; mov.u32 %r1, 0;
    again:
        setp.eq.u32 %p0, %r0, 1; @%p0 bra done;
        add.u32 %r1, %r1, 1; and.b32 %r2, %r0, 1; setp.eq.u32 %p1, %r2, 1; @%p1 bra odd;
        shr.u32 %r0, %r0, 1; bra again;
    done:
        { .reg .b32 %r0; shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1; mov.u32 %r1, %r0; }
        mul.lo.u32 %r1, %r1, %r0; st.u32 [at0], %r1; ret;
    odd:
        mad.lo.u32 %r0, %r0, 3, 1; bra again;
    """

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    counts = torch.zeros(64, dtype=S32)
    run(code, counts, threads=64)
    assert counts.tolist() == [steps((thread ^ 1) + 1) for thread in range(64)]
