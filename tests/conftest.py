"""One suite for every back end: a test that takes `backend` runs once on each, forced.

pytest tests/ops                          every back end that this machine can run
pytest tests/ops --backend cpu -k avx2    one back end, one instruction set
pytest tests/ops --backend cuda --ptx sm_60

docs/testing.md describes the options and the markers.
"""

import dataclasses
import gc
import math
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastformer as ff
from fastformer.backends import plans
from fastformer.backends.choice import kernels, kernels_first
from fastformer.backends.cuda.cards import parse_architecture
from fastformer.ops import direct
from fastformer.ops.operator import Operator
from tests import targets
from tests.ptx import cards

pytest.register_assert_rewrite("tests.accuracy")

MARKERS = (
    "core: a small subset that touches every kernel path, for the costly simulations",
    "large: skipped where a GPU is simulated, unless --large is given",
    "framework: tests the op layer within torch, so one CPU instruction set is enough; also large",
    "kernels: a promise of the kernels that the reference does not make",
    "gpu: needs a real card",
    "hands_over: `auto` gives calls to torch where that is faster, as it does for users",
    "thorough: a simulated or sanitized suite, or a sweep of compilations; needs --thorough",
    "exhaustive: a thorough test beyond the sample that CI has time for; needs --exhaustive",
)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the tests marked thorough too")
    parser.addoption("--exhaustive", action="store_true", help="and those marked exhaustive")
    parser.addoption(
        "--all-architectures", action="store_true", help="of transformers' text models"
    )
    parser.addoption(
        "--backend",
        action="append",
        choices=targets.NAMES,
        help="run only the tests that take the `backend` fixture, on this back end; repeatable",
    )
    parser.addoption(
        "--ptx",
        type=parse_architecture,
        metavar="sm_NN",
        help="compile the GPU back end that --backend names, and interpret its PTX on the CPU",
    )
    parser.addoption(
        "--large",
        action="store_true",
        help="run tests marked large or framework where a GPU is simulated too",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("dist", None) == "load":  # what -n implies; it never takes a test back
        config.option.dist = "worksteal"
    if targets.is_simulated("triton") and not targets.why_unavailable("triton"):
        _interpret_without_overflow_checks()
    if architecture := config.getoption("ptx"):
        _interpret_ptx(config, config.getoption("backend"), architecture)


def _interpret_without_overflow_checks():
    """As the kernels are compiled. They take a third of the time, and Triton drops the verdict."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _interpret_ptx(config, names, architecture):
    if not names or not {"cuda", "triton"}.issuperset(names):
        raise pytest.UsageError("--ptx needs --backend cuda or --backend triton")
    if "triton" in names and (architecture < 80 or targets.is_simulated("triton")):
        raise pytest.UsageError("Triton's PTX needs sm_80 or later, and no TRITON_INTERPRET")
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(targets, "on_ptx", names)
    for name in names:
        cards.install(patch, name, architecture)


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    marked = metafunc.definition.get_closest_marker
    names = metafunc.config.getoption("backend")
    if marked("gpu"):  # shown as skipped, not left out, where there is no card
        names = [name for name in names or targets.NAMES if name in ("cuda", "triton")]
    elif not names:
        names = [name for name in targets.NAMES if not targets.why_unavailable(name)]
    choices = {}
    for name in names:
        if name == "cpu":
            sets = kernels("cpu").instruction_sets[: 1 if marked("framework") else None]
            choices |= {f"cpu-{each}": (name, each) for each in sets}
        elif name != "reference" or not marked("kernels"):
            choices[name] = (name, None)
    metafunc.parametrize("backend", choices.values(), ids=list(choices), indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if "backend" not in item.fixturenames:
            return not config.getoption("backend")
        return isinstance(item.callspec.params["backend"], tuple)  # else no back end fits the test

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    if hasattr(config, "workerinput"):
        _start_with_long_tests(items, config.workerinput["workercount"])


def pytest_collection_finish(session):
    gc.freeze()  # what has been imported stays, so no collection need look at it
    session.config.add_cleanup(gc.unfreeze)  # or Triton reports leaks at exit


def _start_with_long_tests(items, workers):
    """Each worker is dealt an equal run of tests. Short ones, left for last, even out the end."""
    long, share = [item for item in items if _is_thorough(item)], len(items) // workers
    items[:] = [item for item in items if not _is_thorough(item)]
    for worker in range(workers):
        items[worker * share : worker * share] = long[worker::workers]


def _is_thorough(item):
    return item.get_closest_marker("thorough")


def pytest_runtest_setup(item):
    if item.config.getoption("exhaustive"):
        return
    if item.get_closest_marker("exhaustive"):
        pytest.skip("slow; --exhaustive runs it")
    if _is_thorough(item) and not item.config.getoption("thorough"):
        pytest.skip("slow; --thorough runs it")


@pytest.fixture(autouse=True)
def _no_plans_yet():
    """Tests replace parts of back ends, which plans and checked calls hold on to."""
    plans.forget()


@pytest.fixture(autouse=True)
def _kernels_first(request):
    """Or small inputs would test torch."""
    with nullcontext() if request.node.get_closest_marker("hands_over") else kernels_first():
        yield


@pytest.fixture
def backend(request, monkeypatch):
    """Forces one back end for the test, with every result poisoned before a kernel fills it."""
    target, marked = targets.Target(*request.param), request.node.get_closest_marker
    if marked("gpu") and (target.simulated or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if reason := targets.why_unavailable(target.name):
        pytest.skip(reason)
    is_large = marked("large") or marked("framework")
    if target.simulated and is_large and not request.config.getoption("large"):
        pytest.skip("slow where a GPU is simulated; --large runs it")
    if target.instruction_set:
        monkeypatch.setattr(kernels("cpu"), "instruction_set", target.instruction_set)
    monkeypatch.setattr(Operator, "_run", _run_poisoned)
    monkeypatch.setattr(direct, "differentiable", _differentiable_poisoned)
    monkeypatch.setattr(direct, "untracked", partial(partial, _poisoned))
    with ff.use_backend(target.name):
        yield target


def _run_poisoned(operator, *args, run=Operator._run):
    def allocate(*args):
        outputs = operator._allocate(*args)
        for output in outputs:
            if output is not None:
                output.fill_(math.nan)
        return outputs

    return run(SimpleNamespace(**vars(operator) | {"_allocate": allocate}), *args)


class _Poison(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_fresh = func in (torch.empty_like, torch.Tensor.new_empty)
        return result.fill_(math.nan) if is_fresh and result.is_floating_point() else result


def _poisoned(function, *tensors):
    with _Poison():
        return function(*tensors)


def _differentiable_poisoned(forward, backward, general, make=direct.differentiable):
    return make(partial(_poisoned, forward), partial(_poisoned, backward), general)


@pytest.fixture(params=targets.DTYPES)
def dtype(request):
    return targets.DTYPES[request.param]
