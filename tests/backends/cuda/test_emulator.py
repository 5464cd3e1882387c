"""The emulator does what CUDA documents, and catches the faults that it is there to catch."""

import ctypes
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.backends import plans
from fastformer.backends.cuda import emulator, layer_norm, source
from fastformer.backends.cuda.launch import EMULATE
from tests.backends.cuda import processes
from tests.backends.cuda.probes import CPU, ProbeParams, launch, probe, run

pytestmark = pytest.mark.usefixtures("emulate")
ORDERS = ("forward", "reverse")


@pytest.mark.parametrize("order", ORDERS)
def test_every_thread_of_a_grid_runs_once(emulate, order):
    emulate(order=order)
    out = run(probe("positions", 64), out=torch.zeros(2 * 3 * 5 * 64, 4).int(), grid=(5, 3, 2))
    assert out.tolist() == list(map(list, itertools.product(*map(range, (2, 3, 5, 64)))))


@pytest.mark.parametrize("order", ORDERS)
def test_shuffles_votes_and_counting_barriers(emulate, order):
    emulate(order=order)
    out = run(probe("collectives", 64), torch.arange(64).int(), torch.zeros(64, 11).int())
    for t, results in enumerate(out.tolist()):
        shuffles = [t // 8 * 8 + 3, t - 2 * (t % 16 >= 2), t + 5 * (t % 32 < 27), t ^ 9]
        votes = [0xAAAAAAAA - 2**32, t >= 32, t < 32]
        assert results == [*shuffles, *votes, 22, 1, 0, t // 4 * 16 + 6]


@pytest.mark.parametrize(("shift", "exposing"), [(1, "forward"), (-1, "reverse")])
def test_one_of_the_two_orders_exposes_a_missing_barrier(emulate, shift, exposing):
    values = torch.arange(1.0, 65)
    for order in ORDERS:
        emulate(order=order)
        for barrier in ("true", "false"):
            out = run(probe(f"shift<{barrier}>", 64), values, torch.zeros(64), shift)
            is_right = torch.equal(out, (values + shift).clamp(1, 64))
            assert is_right == (barrier == "true" or order != exposing)


def test_layer_norm_goes_wrong_without_its_barrier(monkeypatch, tmp_path):
    x = torch.randn(4, 768)
    with ff.use_backend("cuda"):
        torch.testing.assert_close(ff.add_layer_norm(x, None, None, None), F.layer_norm(x, [768]))

        rows = source.CSRC / "cuda/rows"
        broken = (rows / "reduction.cuh").read_text().replace("__syncthreads();", "")
        (tmp_path / "rows").mkdir()
        (tmp_path / "rows/reduction.cuh").write_text(broken)
        (tmp_path / "kernel.cuh").write_text((rows / "layer_norm.cuh").read_text())

        def broken_variant(*facts, whole=layer_norm._variant):
            return dataclasses.replace(whole(*facts), source=str(tmp_path / "kernel.cuh"))

        monkeypatch.setattr(layer_norm, "_variant", broken_variant)
        plans.forget()
        out = ff.add_layer_norm(x, None, None, None)
    assert not torch.allclose(out, F.layer_norm(x, [768]), atol=0.1)


def test_shared_memory_starts_as_nan():
    run(probe("write_shared"), argument=5)
    assert run(probe("read_shared"), out=torch.zeros(1), argument=5).isnan().all()


@pytest.mark.parametrize("index", [-1, 128, 5000])
def test_a_write_outside_shared_memory_raises(index):
    run(probe("write_shared"), argument=127)
    with pytest.raises(RuntimeError, match="wrote outside shared memory"):
        run(probe("write_shared"), argument=index)


@pytest.mark.parametrize(
    ("kernel", "last_good", "first_bad", "report"),
    [
        ("copy_vector", 60, 64, "heap-buffer-overflow"),
        ("read_shared", 127, 128, "use-after-poison"),
    ],
)
def test_the_sanitizer_catches_an_overrun(kernel, last_good, first_bad, report):
    script = (
        "import torch; from tests.backends.cuda.probes import probe, run\n"
        f"for index in ({last_good}, {first_bad}):\n"
        f"    run(probe('{kernel}'), torch.ones(64), torch.ones(4), index)\n"
        "    print('read', index, flush=True)"
    )
    environment = processes.sanitizer_environment()
    environment["ASAN_OPTIONS"] += ":symbolize=0"
    status, output = processes.finish(processes.start("-c", script, **environment))
    assert status != 0
    assert f"read {last_good}" in output
    assert f"read {first_bad}" not in output
    assert f"AddressSanitizer: {report}" in output


def test_a_misaligned_vector_raises_and_the_next_launch_works():
    with pytest.raises(RuntimeError, match=r"misaligned address \(cuda/common/vector.cuh"):
        run(probe("copy_vector"), torch.arange(8.0), torch.zeros(4), 2)
    assert run(probe("copy_vector"), torch.arange(8.0), torch.zeros(4), 4).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("fault", "message"),
    list(enumerate(["different barriers", "not all lanes", "takes no part", "its own mask"])),
)
def test_divergence_raises(fault, message):
    with pytest.raises(RuntimeError, match=rf"{message}.*probes\.cuh:\d+, thread"):
        run(probe("diverge"), argument=fault)


@pytest.mark.parametrize(("architecture", "kilobytes"), [(60, 48), (70, 96), (75, 64)])
def test_the_cards_limit_on_shared_memory(emulate, architecture, kilobytes):
    emulate(architecture)
    run(probe("write_shared", shared_bytes=kilobytes * 1024), argument=kilobytes * 256 - 1)
    with pytest.raises(RuntimeError, match=f"above the limit of {kilobytes * 1024}"):
        run(probe("write_shared", shared_bytes=kilobytes * 1024 + 4))


@pytest.mark.parametrize("threads", [0, 48, 1056])
def test_the_limit_on_threads(threads):
    with pytest.raises(RuntimeError, match="whole warps"):
        run(probe("write_shared", threads))


@pytest.mark.parametrize("grid", [(2**31,), (1, 65536), (1, 1, 65536), (-1,)])
def test_the_limit_on_grids(grid):
    with pytest.raises(RuntimeError, match="outside the limits"):
        run(probe("write_shared"), grid=grid)


def test_an_empty_grid_does_nothing():
    assert not run(probe("positions"), out=torch.zeros(32, 4).int(), grid=(3, 0)).any()


def test_a_layout_larger_than_the_variants_shared_memory_does_not_compile():
    with pytest.raises(RuntimeError, match="too little shared memory"):
        run(probe("shift<true>", 64, shared_bytes=252))


@pytest.mark.parametrize(
    "fields",
    [
        [("out", ctypes.c_void_p), ("in", ctypes.c_void_p), ("argument", ctypes.c_int)],
        [*ProbeParams._fields_[:2], ("argument", ctypes.c_int64)],
        [*ProbeParams._fields_[:2], ("argument", ctypes.c_float)],
        ProbeParams._fields_[:2],
    ],
    ids=["order", "size", "type", "missing"],
)
def test_parameters_that_differ_between_the_languages_do_not_compile(fields):
    params = type("Params", (ctypes.Structure,), {"_fields_": fields})
    with pytest.raises(RuntimeError, match="in Python"):
        launch(probe("write_shared", params=params), CPU, (1,), params())
    with pytest.raises(TypeError, match="takes"):
        launch(probe("write_shared"), CPU, (1,), params())


def test_host_threads_take_turns():
    def shifted(start):
        return run(probe("shift<true>", 64), torch.arange(64.0) + start, torch.zeros(64), 1, (200,))

    with ThreadPoolExecutor(4) as pool:
        assert [float(out[0]) for out in pool.map(shifted, range(16))] == list(range(1, 17))


def test_the_fibers_of_other_processors():
    script = (
        "import torch; from tests.backends.cuda.probes import probe, run\n"
        "print(run(probe('shift<true>', 64), torch.arange(64.0), torch.zeros(64), 1).sum().item())"
    )
    compiler = " ".join([*emulator.host_compiler(), "-DFF_PORTABLE_FIBERS"])
    assert processes.finish(processes.start("-c", script, CXX=compiler)) == (0, "2079.0\n")


@pytest.mark.parametrize(
    ("name", "value"),
    [(EMULATE, "p100"), (EMULATE, "sm_52"), (EMULATE, "1"), (emulator.THREAD_ORDER, "random")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with ff.use_backend("cuda"), pytest.raises(ValueError, match=f"{name}.*{value}"):
        ff.add_layer_norm(torch.ones(2, 8), None, None, None)
