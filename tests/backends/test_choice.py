"""Which back end runs a call, and what `trace` says about it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import fastformer as ff
from fastformer.backends import choice, reference
from tests import oracle, targets
from tests.accuracy import check, run
from tests.ops import calls
from tests.ops.examples import EXAMPLES, each_example


@pytest.fixture
def cpu():
    """Inputs on the CPU, with no back end forced."""
    return targets.Target("cpu")


def only_call(function, *args, **options):
    with ff.trace() as traced:
        function(*args, **options)
    (call,) = traced
    return call


@each_example
def test_a_named_back_end_runs_and_only_the_forward_pass_is_traced(backend, example):
    call = only_call(run, example.function(), *example.inputs(backend))
    assert (call.op, call.backend) == (example.op, backend.name)
    assert "use_backend" in call.reason


@each_example
def test_auto_takes_the_cpu_kernels(cpu, example):
    assert only_call(example.function(0.1), *example.inputs(cpu)).backend == "cpu"


@each_example
def test_float64_runs_on_the_reference_at_full_precision(cpu, example):
    inputs = example.inputs(cpu, dtype=torch.float64)
    call = only_call(check, example.function(), example.formula(), *inputs)
    assert call.backend == "reference"
    assert "float64" in call.reason
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match=r"cpu back end.*float64"):
        example.function()(*inputs)


UNCOVERED = {
    "head size 264": lambda b: (calls.qkv(b, queries=3, size=264, value_size=8), {}),
    "head size 257": lambda b: (calls.qkv(b, queries=3, value_size=257), {}),
    "alibi_slopes": lambda b: (calls.qkv(b, queries=3), {"alibi_slopes": b.randn(2)}),
    "return_weights": lambda b: (
        calls.qkv(b, queries=3, key_heads=1),
        {"return_weights": True, "mask": b.tensor([[True], [False], [True]]), "bias": b.randn(3)},
    ),
}


@pytest.mark.parametrize("cause", UNCOVERED)
def test_what_no_kernel_covers_runs_on_the_reference_or_raises(cpu, cause):
    inputs, options = UNCOVERED[cause](cpu)
    call = only_call(calls.check_attention, *inputs, **options)
    assert call.backend == "reference"
    assert cause in call.reason
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match=cause):
        ff.attention(*inputs, **options)


def test_probability_targets_run_on_the_reference(cpu):
    input, weight, _ = calls.loss_inputs(cpu, (2, 3))
    call = only_call(calls.check_loss, input, weight, cpu.randn(2, 3, 131).softmax(-1))
    assert call.backend == "reference"
    assert "probability" in call.reason


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in ("packed", "relative")])
def test_a_device_without_kernels(cpu, name):
    example = EXAMPLES[name]
    inputs = example.inputs(cpu)
    with ff.trace() as traced:
        results = run(example.function(), *[tensor.to("meta") for tensor in inputs])
    expected = run(example.formula(), *inputs)
    assert [t.shape for t in results.tensors()] == [t.shape for t in expected.tensors()]
    assert [call.backend for call in traced] == ["sdpa" if name == "drop-in" else "reference"]
    assert "meta" in traced[0].reason
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match="cpu back end cannot"):
        example.function()(*[tensor.to("meta") for tensor in inputs])


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_gpu_back_end_refuses_cpu_tensors(cpu, name):
    if targets.is_simulated(name):
        pytest.skip("simulated kernels take CPU tensors")
    with ff.use_backend(name), pytest.raises(RuntimeError, match=f"{name} back end cannot"):
        ff.attention(*calls.qkv(cpu, queries=3))


def stand_in(refusal=None, deferral=None):
    return SimpleNamespace(
        refusal=lambda request: refusal,
        deferral=lambda request: deferral,
        settings=lambda device: None,
    )


@pytest.mark.parametrize(
    ("triton", "cuda", "torch_can_run", "expected", "reason"),
    [
        (stand_in(), stand_in(), True, "triton", "cover"),
        (stand_in("too old"), stand_in(), True, "cuda", "cover"),
        (stand_in(deferral="faster"), stand_in(), True, "sdpa", "faster"),
        (stand_in(deferral="faster"), stand_in(), False, "triton", "cover"),
        (stand_in("too old"), stand_in("no NVRTC"), True, "sdpa", "too old; cuda: no NVRTC"),
        (stand_in("too old"), stand_in("no NVRTC"), False, "reference", "triton: too old"),
    ],
)
def test_the_order_on_a_gpu(monkeypatch, triton, cuda, torch_can_run, expected, reason):
    monkeypatch.setattr(choice, "kernels", {"triton": triton, "cuda": cuda}.get)
    request = "attention", torch.device("cuda"), torch.float16, 64, ()
    name, given = choice.choose("auto", None, torch_can_run, *request)
    assert name == expected
    assert reason in given


HANDED_OVER = {
    "plain": ("sdpa", 5, lambda b: {"scale": 0.3}),
    "causal-square": ("sdpa", 3, lambda b: {"causal": True}),
    "mask": ("sdpa", 5, lambda b: {"mask": b.tensor([True, False, True, True, False])}),
    "bias": ("sdpa", 5, lambda b: {"bias": b.randn(3, 5)}),
    "causal-decoding": ("reference", 5, lambda b: {"causal": True}),
    "causal-and-mask": ("reference", 3, lambda b: {"causal": True, "mask": b.mask(3)}),
    "mask-and-bias": ("reference", 5, lambda b: {"mask": b.mask(5), "bias": b.randn(5)}),
    "left-window": ("reference", 3, lambda b: {"window": (1, None)}),
    "right-window": ("reference", 3, lambda b: {"window": (None, 1)}),
    "softcap": ("reference", 3, lambda b: {"softcap": 1.0}),
    "alibi": ("reference", 3, lambda b: {"alibi_slopes": calls.slopes(b, 4)}),
}


@pytest.mark.parametrize("case", calls.cases(HANDED_OVER))
def test_torch_gets_only_the_calls_that_it_can_express(cpu, monkeypatch, case):
    expected, keys, options = case
    monkeypatch.setattr(choice, "kernels", lambda name: stand_in("switched off"))
    inputs = calls.qkv(cpu, 2, 4, 3, keys, key_heads=2)
    assert (
        only_call(check, ff.attention, oracle.attention, *inputs, **options(cpu)).backend
        == expected
    )


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=r"'gpu'.*cuda, triton"), ff.use_backend("gpu"):
        pass


def test_blocks_nest_and_an_error_restores_the_setting(cpu):
    def backend_now():
        return only_call(ff.add_layer_norm, cpu.randn(8), None, None, None).backend

    with ff.use_backend("reference"):
        with ff.use_backend("auto"):
            assert backend_now() == "cpu"
        with pytest.raises(KeyError), ff.use_backend("cpu"):
            raise KeyError
        assert backend_now() == "reference"
    assert backend_now() == "cpu"


def test_blocks_on_two_threads_may_end_in_any_order():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with ff.use_backend("reference"):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait()
    with ff.use_backend("cpu"):
        may_leave.set()
        thread.join()
        assert choice.named_backend() == "cpu"
    assert choice.named_backend() == "auto"


def test_the_setting_and_the_trace_reach_other_threads(cpu):
    with ff.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        call = only_call(lambda: pool.submit(ff.attention, *calls.qkv(cpu, queries=3)).result())
    assert call.backend == "reference"


def test_traces_nest_and_end_with_their_block(cpu):
    inputs = calls.qkv(cpu, queries=3)
    with ff.trace() as outer:
        ff.attention(*inputs)
        with ff.trace() as inner:
            ff.scaled_dot_product_attention(*inputs)
    ff.attention(*inputs)
    assert [call.op for call in outer] == ["attention", "scaled_dot_product_attention"]
    assert inner == outer[1:]


def test_a_back_end_without_a_file_for_an_op_refuses_it(cpu, monkeypatch):
    monkeypatch.setattr(reference, "file_of", lambda op: "absent")
    inputs = calls.rotary_inputs(cpu)
    call = only_call(calls.check_rotary, *inputs)
    assert (call.backend, call.reason) == ("reference", "cpu: it has no rotary kernels")
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match="it has no rotary kernels"):
        ff.rotary(*inputs)
