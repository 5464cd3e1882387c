"""The first-use check. The emulated kernels stand in for a card's, and are given faults."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastformer as ff
from fastformer.backends import choice, first_use, isolation, lengths, trials
from fastformer.backends.cuda import BACKEND, attention, backend
from fastformer.backends.cuda.backend import CudaBackend
from fastformer.backends.interface import Case, Kind
from tests.backends.cuda.probes import CPU

LAYER_NORM = Kind("add_layer_norm", CPU, torch.float32, 0, ("dropout",))
IN_BLOCK = LAYER_NORM._replace(features=("dropout", "block"))
FEED_FORWARD = Kind("feed_forward", CPU, torch.float32, 0, ("gelu", "dropout"))
RMS_NORM = LAYER_NORM._replace(op="add_rms_norm")
GATED = Kind("gated_feed_forward", CPU, torch.float32, 0, ("silu", "dropout"))
ROTARY = Kind("rotary", CPU, torch.float32)
LOSS = Kind("linear_cross_entropy", CPU, torch.float32)
ATTENTION = Kind(
    "attention",
    CPU,
    torch.float32,
    32,
    ("dropout", "bias", "bias_grad"),
    Case(False, True, ("bias",)),
)


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch, emulate):
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_warned", set())


class Watched(CudaBackend):
    """Counts the calls of one pass of one op, and lets `after` spoil what each call wrote."""

    def __init__(self, op="add_layer_norm", method="backward", after=lambda *arguments: None):
        self.calls, self.op, self.method, self.after = 0, op, method, after

    def plan(self, request):
        plan = super().plan(request)
        if request.kind().op != self.op:
            return plan
        passes = {
            name: getattr(plan, name, None) for name in ("forward", "backward", "empty_stats")
        }

        def watched(*arguments):
            self.calls += 1
            passes[self.method](*arguments)
            self.after(*arguments)

        return SimpleNamespace(backend=self, request=request, **passes | {self.method: watched})

    def refusal(self, request):
        return first_use.refusal("cuda", self, request)


def quiet_refusal(kernels, request):
    with ff.use_backend("cuda"):
        return kernels.refusal(request)


@pytest.mark.parametrize(
    ("op", "head_size", "features"),
    [
        ("attention", 64, ("mask",)),
        ("attention", 64, ("dropout", "packed", "causal", "grouped")),
        ("attention", 32, ("packed", "relative")),
        ("attention", 20, ("dropout", "mask", "bias", "bias_grad", "window", "alibi", "softcap")),
        ("add_layer_norm", 0, ()),
        ("add_layer_norm", 0, ("dropout",)),
        ("add_layer_norm", 0, ("dropout", "block")),
        ("feed_forward", 0, ("relu", "dropout")),
        ("feed_forward", 0, ("gelu",)),
        ("add_rms_norm", 0, ("dropout", "block")),
        ("gated_feed_forward", 0, ("silu", "dropout")),
        ("rotary", 0, ("interleaved",)),
        ("linear_cross_entropy", 0, ()),
    ],
)
def test_right_kernels_pass(op, head_size, features, dtype):
    assert first_use.refusal("cuda", BACKEND, Kind(op, CPU, dtype, head_size, features)) is None


@pytest.mark.parametrize(
    ("request_", "method", "results"),
    [
        (ATTENTION, "forward", [1]),
        (ATTENTION, "backward", [5, 6, 7, 8]),
        (LAYER_NORM, "forward", [5]),
        (LAYER_NORM, "backward", [8, 9, 10, 11]),
        (IN_BLOCK, "forward", [5, 8]),
        (IN_BLOCK, "backward", [12]),
        (FEED_FORWARD, "forward", [2]),
        (FEED_FORWARD, "backward", [2, 3, 4]),
        (RMS_NORM, "forward", [5]),
        (RMS_NORM, "backward", [8, 9, 10]),
        (GATED, "forward", [2]),
        (GATED, "backward", [3, 4]),
        (ROTARY, "forward", [3]),
        (LOSS, "forward", [0, 4]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_wrong_element_in_any_result_fails(request_, method, results):
    for index in results:

        def spoil(*arguments, index=index):
            result = arguments[index]
            result[(-1,) * result.dim()] += 0.5

        first_use._verdicts.clear()
        assert "is off by" in quiet_refusal(Watched(request_.op, method, spoil), request_)


def test_dropout_that_drops_nothing_fails():
    class NoDropout(Watched):
        def plan(self, request):
            return super().plan(request._replace(dropout_p=0.0))

    assert "dropped a share of 0" in quiet_refusal(NoDropout(), FEED_FORWARD)


def test_an_error_is_a_refusal_but_lack_of_memory_is_no_verdict():
    errors = [RuntimeError("no cubin"), torch.OutOfMemoryError()]

    def fail(*_):
        raise errors.pop()

    kernels = Watched(after=fail)
    with pytest.raises(torch.OutOfMemoryError):
        kernels.refusal(LAYER_NORM)
    assert "RuntimeError: no cubin" in quiet_refusal(kernels, LAYER_NORM)


def test_a_device_fault_raises_since_no_fallback_could_run(monkeypatch):
    def fault(*_):
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(isolation, "is_capturing", lambda device: False)
    monkeypatch.setattr(isolation, "_working_on", lambda device: nullcontext())
    monkeypatch.setattr(first_use, "run_trial", fault)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    with pytest.raises(RuntimeError, match=r"cuda:0 faulted.*add_layer_norm"):
        Watched().refusal(LAYER_NORM._replace(device=torch.device("cuda", 0)))


def test_a_named_back_end_raises_and_auto_warns_once_and_falls_back(monkeypatch):
    kernels = Watched(method="forward", after=lambda *arguments: arguments[5].fill_(torch.nan))
    monkeypatch.setattr(choice, "kernels", lambda name: kernels)
    monkeypatch.setitem(choice._PREFERENCE, "cpu", ("cuda",))
    arguments = torch.randn(3, 8), None, None, None
    with ff.use_backend("cuda"), pytest.raises(RuntimeError, match="first-use check"):
        ff.add_layer_norm(*arguments)
    with warnings.catch_warnings(record=True) as caught, ff.trace() as calls:
        warnings.simplefilter("always")
        assert all(ff.add_layer_norm(*arguments).isfinite().all() for _ in range(2))
    assert ["falls back from its cuda" in str(warning.message) for warning in caught] == [True]
    assert [call.backend for call in calls] == ["reference"] * 2
    assert "first-use check" in calls[0].reason


def test_threads_share_one_trial_that_leaves_the_generator_alone():
    kernels, together, state = Watched(), threading.Barrier(4), torch.get_rng_state()

    def ask(_):
        together.wait()
        return [kernels.refusal(request) for request in (LAYER_NORM, ATTENTION, FEED_FORWARD, LOSS)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [[None] * 4] * 4
    assert kernels.calls == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("length", "rows"), [(20, 1), (20, 20), (70, 1)])
def test_a_trial_meets_only_the_kernels_that_the_call_does(monkeypatch, trains, length, rows):
    met = []

    def note(plan, method, inputs, out, remainder, *_):
        met.append((method, lengths.are_short(inputs), inputs.mask.shape[2] > 1, remainder is None))

    for method in ("forward", "backward"):
        monkeypatch.setattr(attention.Plan, method, partialmethod(note, method))
    monkeypatch.setattr(trials.Trial, "compare", lambda *arguments: None)
    monkeypatch.setattr(CudaBackend, "refusal", Watched.refusal)
    x = torch.ones(1, 1, length, 8, dtype=torch.half, requires_grad=trains)
    with ff.use_backend("cuda"):
        out = ff.attention(x, x, x, mask=torch.ones(rows, length, dtype=torch.bool))
    if trains:
        out.backward(out)
    assert met[: len(met) // 2] == met[len(met) // 2 :] != []


def test_a_slow_trial_says_what_it_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(first_use, "run_trial", lambda *arguments: time.sleep(0.1))
    first_use.refusal("cuda", BACKEND, LOSS)
    assert not capsys.readouterr().err
    monkeypatch.setattr(isolation, "_LONGEST_SILENCE", 0.0)
    first_use.refusal("cuda", BACKEND, ROTARY)
    assert "compiling the torch.float32 rotary kernels" in capsys.readouterr().err


def test_a_capture_postpones_the_trial(monkeypatch):
    kernels = Watched()
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "is_capturing", lambda device: True)
        assert (kernels.refusal(LAYER_NORM), kernels.calls) == (None, 0)
    assert (kernels.refusal(LAYER_NORM), kernels.calls) == (None, 1)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: default_dtype(torch.bfloat16),
        lambda: torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail),
    ],
)
def test_the_callers_modes_do_not_reach_the_trial(context):
    kernels = Watched()
    with context():
        assert [kernels.refusal(r) for r in (LAYER_NORM, ATTENTION, LOSS)] == [None] * 3
    assert kernels.calls == 1


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.grad,
        lambda function: torch.compile(function, backend="eager", fullgraph=True),
    ],
    ids=["vmap", "grad", "compile"],
)
def test_a_first_use_inside_a_transform(monkeypatch, transform):
    monkeypatch.setattr(CudaBackend, "refusal", Watched.refusal)
    function = transform(lambda x: ff.add_layer_norm(x, None, None, None).square().sum())
    with ff.use_backend("cuda"):
        assert function(torch.randn(2, 8)).isfinite().all()
    assert list(first_use._verdicts.values()) == [None]


def test_what_is_no_nvidia_card_is_refused(monkeypatch):
    on_card = ATTENTION._replace(device=torch.device("cuda", 0))
    assert "not on meta" in BACKEND.refusal(ATTENTION._replace(device=torch.device("meta")))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(backend.launch, "_properties", lambda device: (52, 24))
    assert "not sm_52" in BACKEND.refusal(on_card)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(backend.launch, "_properties", lambda device: (90, 110))
    assert "ROCm" in BACKEND.refusal(on_card)
    assert BACKEND.deferral(on_card) is None
    monkeypatch.delenv(backend.launch.EMULATE)
    assert backend.launch.EMULATE in BACKEND.refusal(ATTENTION)


def test_a_card_that_no_nvrtc_knows_is_refused_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(backend.launch, "_properties", lambda device: (990, 1))
    with pytest.warns(UserWarning, match="no NVRTC"):
        assert "pip install" in BACKEND.refusal(LOSS._replace(device=torch.device("cuda", 0)))
