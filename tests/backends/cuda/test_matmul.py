"""The P100's `half2` product on the emulator, called directly so that torch's cannot stand in."""

import dataclasses
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.backends import activations, first_use, isolation, recording, replay, verdicts
from fastformer.backends.cuda import BACKEND, launch, matmul
from fastformer.backends.reference import feed_forward
from fastformer.ops.linear import linear
from tests import accuracy
from tests.backends.cuda import probes
from tests.backends.cuda.probes import CPU
from tests.backends.cuda.test_attention_banks import worst_conflict
from tests.targets import Target

pytestmark = pytest.mark.usefixtures("emulate")
HALF, LAYOUTS = torch.float16, ("nt", "nn", "tn", "tt")


@pytest.fixture
def noise():
    target = Target("cuda")
    return lambda *shape, grad=False, **spread: target.randn(
        *shape, dtype=HALF, grad=grad, **spread
    )


@pytest.fixture
def products(monkeypatch):
    """Gains the sizes of each product that the kernel is given."""
    seen, multiply = [], matmul.multiply

    def spy(a, b, *rest, **options):
        seen.append((*a.shape, b.shape[1]))
        multiply(a, b, *rest, **options)

    monkeypatch.setattr(matmul, "multiply", spy)
    return seen


def product(a, b, dtype=HALF, **options):
    out = torch.full((len(a), b.shape[1]), math.nan, dtype=dtype)
    matmul.multiply(a, b, out, **options)
    return out


def schedule(a, b):
    return matmul.schedule(
        matmul.layout(a, b), len(a), b.shape[1], len(b), launch.multiprocessors(a.device)
    )


def whole_numbers(noise, *shape):
    """Every partial sum of their products is exact in fp16, so results must be equal."""
    return noise(*shape).round()


def as_documented(a, b):
    """In fp32. numpy rounds float64 straight to fp16, where torch would pass through fp32."""
    chain, split_depth = schedule(a, b)
    a, b, total = a.cpu().double().numpy(), b.cpu().double().numpy(), np.float32(0)
    for start in range(0, len(b), split_depth):
        depths, sums, partial = range(start, min(start + split_depth, len(b))), np.float32(0), 0
        chained = len(depths) - (0 if chain == 16 else len(depths) % chain)
        for count, k in enumerate(depths[:chained], 1):
            partial = (np.outer(a[:, k], b[k]) + partial).astype(np.float16)
            if count % chain == 0 or count == chained:
                sums, partial = sums + partial.astype(np.float32), 0
        for k in depths[chained:]:
            sums = sums + np.outer(a[:, k], b[k]).astype(np.float32)
        total = total + sums
    return torch.from_numpy(total)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loop_and_edge(emulate, noise, layout):
    for order, (rows, columns, depth) in itertools.product(
        ("forward", "reverse"), ((1, 1, 1), (131, 137, 205), (128, 128, 567), (128, 128, 2101))
    ):
        emulate(60, order)
        a, b = whole_numbers(noise, rows, depth), whole_numbers(noise, depth, columns)
        out = product(*matmul.laid_out(layout, a, b), torch.float32)
        assert torch.equal(out, a.float() @ b.float())


@pytest.mark.parametrize(
    ("depth", "chain", "multiprocessors", "scale"),
    [(2072, 64, 56, 1), (568, 32, 1, 1), (152, 16, 1, 1), (152, 16, 1, 2**-10)],
)
def test_each_bit_is_that_of_the_documented_rounding(
    monkeypatch, noise, depth, chain, multiprocessors, scale
):
    for module in (matmul, launch):
        monkeypatch.setattr(module, "multiprocessors", lambda _: multiprocessors)
    a, b = noise(128, depth, std=scale), noise(128, depth, std=scale).t()
    assert schedule(a, b).chain == chain
    assert (schedule(a, b).split_depth < depth) == (multiprocessors > 1)
    out = product(a, b, torch.float32)
    assert torch.equal(out, as_documented(a, b))
    assert not torch.equal(out.half(), (a.float() @ b.float()).half())


def test_a_term_is_rounded_once():
    """2049 + 2^-20 is a tie to fp32, and rounds up all the same."""
    a, b = torch.zeros(128, 128, dtype=HALF), torch.zeros(128, 128, dtype=HALF)
    a[0, :2], b[:2, 0] = torch.tensor([2**-10, 683]), torch.tensor([2**-10, 3])
    a[1] = -a[0]
    assert product(a, b, torch.float32)[:2, 0].tolist() == [2050, -2050]


@pytest.mark.parametrize("depth", [64, 128, 512, 2048, 8192])
@pytest.mark.parametrize(
    ("mean", "std", "flips"),
    [(0, 1, False), (1, 1, True), (5.3, 1, True), (0.7, 0, False)],
    ids=["mean-0", "mean-1", "mean-5", "constant"],
)
def test_the_accuracy_rule(noise, depth, mean, std, flips):
    """Each depth is the least for its chain. Results of both signs keep a tile out of fp32."""
    a, b = noise(128, depth, mean=mean, std=std), noise(128, depth, mean=mean, std=std).t() / 8
    b[:, ::2] *= -1 if flips else 1
    accuracy.check(product, lambda a, b: (a.double() @ b.double()).to(a.dtype), a, b)


@pytest.mark.parametrize("depth", [80, 1024], ids=["whole", "split"])
@pytest.mark.parametrize("left", [8, 3], ids=["aligned", "unaligned"])
@pytest.mark.parametrize(
    ("dtype", "addend"), [(HALF, "bias"), (HALF, "out"), (torch.float32, "out")], ids=str
)
def test_the_epilogue_adds_and_stays_inside(noise, depth, left, dtype, addend):
    a, b = whole_numbers(noise, 9, depth + 1)[:, 1:], whole_numbers(noise, depth, 42)[:, ::2]
    frame = torch.full((11, 40), math.nan, dtype=dtype)
    out, bias = frame[1:-1, left : left + 21], whole_numbers(noise, 21)
    if addend == "out":
        out.copy_(whole_numbers(noise, 9, 21))
    expected = a.float() @ b.float() + (out if addend == "out" else bias)
    matmul.multiply(a, b, out, bias if addend == "bias" else None, addend == "out")
    assert torch.equal(out, expected.to(dtype))
    assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("name", activations.FUNCTIONS)
@pytest.mark.parametrize("depth", [80, 1024], ids=["whole", "split"])
def test_the_epilogue_activates(noise, name, depth):
    a, b, bias = noise(9, depth), noise(depth, 21, std=depth**-0.5), noise(21)
    expected = product(a, b, bias=bias)
    hidden, in_place = (torch.full_like(expected, math.nan) for _ in range(2))
    assert torch.equal(
        product(a, b, bias=bias, activation=matmul.Activation(name, hidden)), expected
    )
    matmul.multiply(a, b, in_place, bias, activation=matmul.Activation(name, in_place))
    assert torch.equal(in_place, hidden)
    torch.testing.assert_close(hidden, activations.FUNCTIONS[name](expected.float()).half())


@pytest.mark.parametrize(("dropout_p", "launches"), [(0.0, 1), (0.5, 2)])
def test_only_dropout_takes_a_launch_of_its_own(dropout_p, launches):
    plan = BACKEND.plan(feed_forward.Request(CPU, HALF, 16, "gelu", dropout_p))
    with recording.recording(CPU) as record:
        x, weight, projected, hidden = (record.allocate((16, 16), HALF) for _ in range(4))
        plan.expand(x, weight, None, projected, record.allocate((1,), torch.int64), hidden)
    assert [type(step) for step in record.steps] == [recording.Launch] * launches


@pytest.mark.parametrize("depth", [128, 1024], ids=["whole", "split"])
@pytest.mark.parametrize("size", [70, 300], ids=["a-sum", "a-term"])
def test_an_overflow_on_the_way_redoes_its_tile_alone(noise, depth, size):
    a, b = noise(136, depth), noise(depth, 128)
    a[130, :64], b[:32, 5], b[32:64, 5] = size + 20, size, -size
    out, exact = product(a, b, torch.float32), a.double() @ b.double()
    assert (out - exact).abs().max() < 1e-3 * exact.abs().max()
    assert abs(out[130, 5] - exact[130, 5]) < 0.5
    a[130] = 0
    assert torch.equal(out[:128], product(a, b, torch.float32)[:128])
    assert not torch.equal(out[128], product(a, b, torch.float32)[128])


def test_true_infinities_and_nan_come_out_as_in_torch(noise):
    a, b = noise(128, 128), noise(128, 128)
    a[3, 7], a[5, 100], b[:, 9] = math.inf, math.nan, 30000
    expected = (a.float() @ b.float()).half()
    assert expected[8:, 9].isinf().any()
    torch.testing.assert_close(product(a, b), expected, equal_nan=True)


def test_a_record_replays_with_its_copies_and_partial_sums(noise):
    a, b = noise(9, 1021), noise(1021, 21)
    with recording.recording(CPU) as record:
        inputs = [record.allocate(each.shape, HALF) for each in (a, b)]
        out = record.allocate((9, 21), HALF)
        BACKEND.matmul(*inputs, out)
    assert sum(type(step) is recording.Launch for step in record.steps) == 2
    (forward,) = replay.arrange(record, [replay.Span(inputs, len(record.steps), [out])], 2**20, 16)
    assert torch.equal(forward.run([a, b], a)[0], product(a, b))


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "splits"),
    [(8192, 3072, 768, 1), (768, 768, 8192, 3), (400, 768, 768, 2), (400, 768, 3072, 2)],
)
def test_the_depth_is_split_where_tiles_would_leave_sms_idle(rows, columns, depth, splits):
    split_depth = matmul.schedule("nt", rows, columns, depth, 56).split_depth
    assert launch.ceil_div(depth, split_depth) == splits


@pytest.mark.parametrize(
    ("layout", "chains"), [("nt", [0, 32, 64]), ("nn", [0, 16, 32]), ("tn", [0, 16, 16])]
)
def test_gradients_take_shorter_chains(layout, chains):
    assert [matmul.schedule(layout, 768, 768, k, 56).chain for k in (64, 768, 3072)] == chains


@pytest.mark.parametrize(
    ("card", "dtype", "count"),
    [(60, HALF, 3), (60, torch.float32, 0), (60, torch.bfloat16, 0), (61, HALF, 0), (75, HALF, 0)],
    ids=str,
)
def test_only_a_p100_takes_it_and_only_in_fp16(emulate, noise, products, card, dtype, count):
    emulate(card)
    inputs = [noise(*shape).to(dtype).requires_grad_() for shape in ((2, 9, 72), (40, 72), (40,))]
    with ff.use_backend("cuda"):
        accuracy.check(linear, F.linear, *inputs)
    assert len(products) == count
    BACKEND.matmul(inputs[1].detach(), inputs[1].detach().t(), torch.empty(40, 40, dtype=dtype))
    assert len(products) == count + (count > 0)
    assert bool(list(matmul.usual_variants(card))) == (card == 60)


class TestOnACard:
    """The emulator stands in for one, and is told who wins."""

    @pytest.fixture(autouse=True)
    def races(self, monkeypatch):
        self.winner, self.subjects = "half2", []

        def race(subject, device, prepare):
            contenders = isolation.run(device, prepare, subject)
            assert list(contenders) == ["cuBLAS", "half2"]
            for run in [*contenders.values()] * 2:
                isolation.run(device, run, subject)
            self.subjects.append(subject)
            return self.winner and verdicts.Verdict(subject, self.winner, {})

        monkeypatch.setattr(verdicts, "can_time", lambda _: True)
        monkeypatch.setattr(verdicts, "race", race)
        monkeypatch.setattr(first_use, "_verdicts", {})
        monkeypatch.setattr(first_use, "_warned", set())

    def is_taken(self, layout="nt"):
        a, b = matmul.noise(layout, 9, 24, 40, CPU)
        return BACKEND.takes_product(a, b, torch.empty(9, 24, dtype=HALF))

    def test_it_has_to_win_unless_it_is_named(self):
        for self.winner in ("half2", "cuBLAS", None):
            assert self.is_taken() == (self.winner == "half2")
        with ff.use_backend("cuda"):
            assert self.is_taken("tn")
        assert self.subjects == ["fp16 product nt 16x32x64"] * 3

    def test_a_layers_product_is_timed_as_it_is_replayed(self, products):
        assert self.is_taken()
        products.clear()
        with recording.recording(CPU) as record:
            a, b = record.allocate((9, 40), HALF), record.allocate((24, 40), HALF).t()
            assert BACKEND.takes_product(a, b, record.allocate((9, 24), torch.float32))
        assert self.subjects[1] == "fp16 product nt 16x32x64 into fp32 in a layer"
        assert (products, record.steps) == ([(9, 40, 24)], [])  # once, however often it ran

    def test_a_wrong_kernel_is_caught_before_it_is_timed(self, monkeypatch):
        monkeypatch.setattr(matmul, "_ACTIVATIONS", ("gelu",))  # which the kernel takes for ReLU
        with pytest.warns(UserWarning, match="matmul kernels failed .* activation is off"):
            assert not self.is_taken()
        with ff.use_backend("cuda"), pytest.raises(RuntimeError, match="first-use check"):
            self.is_taken()
        assert not self.subjects


def test_shared_memory_has_no_bank_conflicts():
    variant = dataclasses.replace(
        probes.probe("spy", 256, shared_bytes=16 * 1024),
        source=str(Path(__file__).with_name("test_matmul_banks.cuh")),
    )
    conflicts = {}
    # For each access: the bytes of a lane, and the lanes that the hardware serves together.
    accesses = {"copy": (16, 8), "words": (4, 32), "halves": (2, 32), "multiply": (16, 16)}
    for index, (access, shape) in enumerate(accesses.items()):
        notes = probes.run(variant, out=torch.full((256, 32, 2), -1).int(), argument=index)
        notes = notes[:, notes[0, :, 0] >= 0]
        conflicts[access] = [worst_conflict(each, *shape) for each in notes.unbind(2)]
    assert conflicts == {"copy": [1, 1], "words": [1, 2], "halves": [1, 2], "multiply": [1, 1]}
