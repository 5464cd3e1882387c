"""What the shared suite cannot see of the CUDA attention kernels, on the emulator."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import fastformer as ff
from fastformer.backends import lengths
from fastformer.backends.cuda import BACKEND, attention, tiles
from fastformer.backends.cuda.launch import Kernel
from fastformer.backends.cuda.tiles import Tile
from fastformer.backends.interface import Kind
from fastformer.backends.lengths import MAX_ROWS
from fastformer.backends.reference.attention import Inputs, Options
from tests.ops import calls
from tests.targets import Target

PRODUCTS = {"fma": (60, torch.float32), "mma": (75, torch.float16)}


@pytest.fixture(params=PRODUCTS)
def product(request, emulate):
    """A source of inputs, their dtype, and a function that sets the thread order."""
    architecture, dtype = PRODUCTS[request.param]
    emulate(architecture)
    assert tiles.choose(architecture, dtype, 64).backward[0].product == request.param
    with ff.use_backend("cuda"):
        yield Target("cuda"), dtype, partial(emulate, architecture)


@pytest.fixture
def ordered_sums(monkeypatch):
    """Without torch's own switch, which would import its compiler."""
    monkeypatch.setattr(torch._C, "_get_deterministic_algorithms", lambda: True)
    monkeypatch.setattr(attention, "_MAX_SPLITS", 2)


def gradients_in_both_orders(set_order, function, *args, **options):
    inputs = [t for t in (*args, *options.values()) if torch.is_tensor(t) and t.requires_grad]
    out, results = function(*args, **options), []
    for order in ("forward", "reverse"):
        set_order(order)
        results.append(torch.autograd.grad(out, inputs, out.detach().sin(), retain_graph=True))
    return [torch.equal(*pair) for pair in zip(*results, strict=True)]


@pytest.mark.parametrize("shape", [(1, 4, 20, 270), (3, 1, 20, 270), (1, 1, 1, 270)], ids=str)
def test_a_deterministic_backward_ignores_the_order_of_blocks(product, ordered_sums, shape):
    source, dtype, set_order = product
    inputs = calls.qkv(source, 3, 4, 20, 270, key_heads=2, dtype=dtype)
    bias = source.randn(*shape)
    calls.check_attention(*inputs, bias=bias)
    assert all(gradients_in_both_orders(set_order, ff.attention, *inputs, bias=bias))


@pytest.mark.parametrize("longest", [None, 1], ids=["large-tiles", "small-tiles"])
def test_a_deterministic_packed_backward_ignores_the_order_of_blocks(
    product, ordered_sums, longest
):
    source, dtype, set_order = product
    attend = partial(ff.packed_attention, max_seqlen_k=longest)
    offsets = calls.offsets(source, [20, 0, 7]), calls.offsets(source, [390, 5, 70])
    inputs = calls.packed_qkv(source, 30, 470, heads=1, dtype=dtype)
    calls.check_packed(*inputs, *offsets, max_seqlen_k=longest)
    assert all(gradients_in_both_orders(set_order, attend, *inputs, *offsets))


def test_the_order_of_blocks_shows_in_the_fast_backward(product):
    source, dtype, set_order = product
    inputs, bias = calls.qkv(source, 3, 1, 20, 130, dtype=dtype), source.randn(1, 1, 20, 130)
    _, *key_and_value, same_bias = gradients_in_both_orders(
        set_order, ff.attention, *inputs, bias=bias
    )
    assert all(key_and_value)
    assert not same_bias


@pytest.mark.parametrize("by", ["pair mask", "window"])
def test_masked_tiles_are_not_read(product, by):
    """A weight of zero would not cancel a NaN, so finite results show that the tile was skipped."""
    source, dtype, _ = product
    query, key, value = calls.qkv(source, 1, 1, 256, dtype=dtype)
    position = torch.arange(256)
    if by == "window":
        options = {"window": (9, 0)}
    else:
        options = {"mask": position[:, None] // 128 == position // 128}
    late = (position >= 128)[:, None]

    out = ff.attention(query, key, value.masked_fill(late, torch.nan), **options)
    assert out[:, :, :128].isfinite().all()
    out = ff.attention(query, key, value, **options)
    grad_out = torch.ones_like(out).masked_fill(~late, torch.nan)
    assert torch.autograd.grad(out, value, grad_out)[0][:, :, 128:].isfinite().all()


@pytest.mark.parametrize(
    "offsets", [[-5, 30, 999], [60, 10, 70, 0], [2**40, -(2**40), 2**32 + 3]], ids=str
)
def test_bad_offsets_stay_within_the_buffers(product, offsets):
    _, dtype, _ = product
    margin, tokens = 200, 70
    # Inputs lie between NaNs, which a read would spread, and results between sevens.
    inputs = torch.full((4, tokens + 2 * margin, 1, 64), torch.nan, dtype=dtype)
    results = torch.full_like(inputs, 7)
    inside = slice(margin, -margin)
    query, key, value, grad_out = inputs[:, inside].fill_(0.5)
    out, *grads = results[:, inside]
    offsets, stats = torch.tensor(offsets), torch.empty(tokens, 1, 2)
    plan, inputs = calls.packed_plan(BACKEND, query, key, value, offsets)
    plan.forward(inputs, out, None, stats)
    stats.fill_(16)  # sequences that overlap leave each other's maxima, which may overflow
    plan.backward(inputs, out, None, stats, grad_out, *grads, None)
    assert results.isfinite().all()
    results[:, inside] = 7
    assert (results == 7).all()


def test_both_products_and_both_sizes_of_tile_drop_the_same_pairs(emulate):
    masks = []
    for architecture, dtype in PRODUCTS.values():
        emulate(architecture)
        with ff.use_backend("cuda"):
            for shape in ((140, 70), (60, 50)):
                inputs = calls.qkv(Target("cuda"), 1, 2, *shape, dtype=dtype)
                masks.append(calls.attention_keep(*inputs, dropout_p=0.5))
    assert torch.equal(masks[0], masks[2])
    assert all(torch.equal(masks[0][..., :60, :50], short) for short in masks[1::2])
    assert 0.48 < masks[0].float().mean() < 0.52


@pytest.fixture
def launches(monkeypatch):
    """The tile and the parameters of each launch of a tiled kernel."""
    found, launch = [], Kernel.launch

    def noting(kernel, params, *grid):
        if hasattr(kernel.variant, "tile"):
            found.append((kernel.variant.tile[1:3], params))
        launch(kernel, params, *grid)

    monkeypatch.setattr(Kernel, "launch", noting)
    return found


def test_one_plan_gives_each_length_its_tiles(product, launches):
    source, dtype, _ = product
    row = tiles.choose(75, dtype, 64)
    for length in (64, 65):
        calls.check_attention(*calls.qkv(source, 1, 1, length, dtype=dtype))
    large = row.forward[0][1:3], row.backward[0][1:3]
    assert [tile for tile, _ in launches] == [(32, 32), (32, 32), *large]


def test_many_short_sequences_need_one_deterministic_copy(product, ordered_sums, launches):
    source, dtype, _ = product
    inputs = calls.packed_qkv(source, 80, heads=1, dtype=dtype)
    calls.check_packed(*inputs, calls.offsets(source, [40, 40, *[0] * 254]))
    assert launches[-1][1].splits == 1


@pytest.mark.thorough
@pytest.mark.parametrize("short", [0, 100], ids=["then-large", "then-small"])
def test_the_passes_may_take_different_tiles_under_dropout(product, monkeypatch, short):
    """At head size 128, two warps of a small tile share each draw."""
    source, dtype, _ = product
    inputs = calls.qkv(source, 1, 1, 70, size=128, dtype=dtype)

    def attend_and_switch(function):
        def attend(*arguments, **options):
            monkeypatch.setattr(lengths, "SHORT", 100 - short)
            out = function(*arguments, **options)
            monkeypatch.setattr(lengths, "SHORT", short)
            return out

        return attend

    calls.check_attention(*inputs, dropout_p=0.3, through=attend_and_switch)


LEANER = [
    pytest.param(row, place, id=f"{row.forward[0].product}-{row.head_size}-{place}")
    for row in tiles.TABLE
    for place in range(1, max(len(row.forward), len(row.backward)))
]


@pytest.mark.thorough
@pytest.mark.parametrize(("row", "place"), LEANER)
def test_every_leaner_tile_with_every_option(emulate, monkeypatch, row, place):
    emulate(row.oldest_architecture, "reverse")
    only = row._replace(
        forward=row.forward[: place + 1][-1:], backward=row.backward[: place + 1][-1:]
    )
    monkeypatch.setattr(tiles, "TABLE", (only,))
    source = Target("cuda")
    inputs = calls.qkv(source, 1, 2, 135, 70, row.head_size, key_heads=1, dtype=row.dtypes[0])
    terms = {"mask": source.mask(135, 70), "bias": source.randn(1, 2, 1, 70)}
    with ff.use_backend("cuda"):
        calls.check_attention(*inputs, **terms, relative_bias=source.randn(2, 41), dropout_p=0.3)


def test_the_layouts_of_models_are_not_copied(product, monkeypatch):
    source, dtype, _ = product
    fused = source.randn(2, 9, 3, 2, 40, dtype=dtype)
    monkeypatch.setattr(attention, "_aligned_copy", None)
    calls.check_attention(*fused.permute(2, 0, 3, 1, 4))


def test_too_many_keys_are_refused(emulate):
    query = torch.zeros(1, 1, 1, 64)
    key = query.expand(1, 1, MAX_ROWS, 64)
    with ff.use_backend("cuda"), pytest.raises(ValueError, match=f"key {MAX_ROWS}; the CUDA"):
        ff.attention(query, key, key)


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_size", "features", "defers"),
    [
        (60, torch.float16, 64, (), False),
        (61, torch.float32, 64, ("mask",), False),
        (70, torch.float32, 64, (), False),
        (70, torch.float16, 64, ("mask", "dropout"), True),
        (70, torch.float16, 64, ("grouped",), False),
        (70, torch.float16, 20, (), False),
        (75, torch.float16, 128, ("mask",), False),
        (75, torch.float16, 256, (), True),
        (75, torch.bfloat16, 64, (), False),
        (86, torch.float16, 64, (), False),
        (86, torch.bfloat16, 64, (), True),
        (86, torch.bfloat16, 64, ("causal", "grouped"), True),
        (86, torch.bfloat16, 64, ("mask",), True),
        (86, torch.bfloat16, 64, ("mask", "grouped"), False),
        (86, torch.bfloat16, 20, ("mask",), False),
        (86, torch.bfloat16, 256, ("grouped",), False),
        (90, torch.float32, 64, (), True),
        (90, torch.float32, 64, ("grouped",), False),
        (90, torch.float32, 22, (), False),
    ],
)
def test_torch_gets_the_calls_where_it_alone_has_tensor_cores(
    architecture, dtype, head_size, features, defers
):
    request = Kind("attention", torch.device("cuda"), dtype, head_size, features)
    assert bool(attention.deferral(request, architecture)) == defers


@pytest.fixture(scope="module")
def sweep():
    return runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/sweep_tiles.py"))


def test_the_sweep_covers_the_table(sweep):
    for row in tiles.TABLE:
        for direction in tiles.DIRECTIONS:
            candidates = sweep["candidates"](row, direction, row.oldest_architecture)
            assert set(row.tiles(direction)) <= set(candidates)


def test_the_sweep_checks_and_times_other_tiles(product, sweep, monkeypatch, capsys):
    source, dtype, _ = product
    inputs = calls.qkv(source, 1, 1, 70, dtype=dtype, grad=False)
    problem = Inputs(*inputs, seed=torch.tensor([1])), Options(scale=0.125, dropout_p=0.25)
    row = tiles.choose(75, dtype, 64)
    other = row.backward[2]
    too_small = Tile(other.product, 32, 32, 8, other.panel)
    fastest = sweep["fastest"]
    monkeypatch.setitem(fastest.__globals__, "candidates", lambda *_: [too_small, other])
    assert fastest(sweep["Workload"](*problem, row), "backward", seconds=0) == other
    refusal, timing = capsys.readouterr().out.splitlines()
    assert "compiling" in refusal
    assert timing.endswith(" ms")
