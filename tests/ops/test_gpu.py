"""Streams, devices, graphs and synchronisation: what only a real card can show."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastformer as ff
from tests.accuracy import assert_accurate, check, run
from tests.ops import calls
from tests.ops.examples import EXAMPLES, each_example, total

pytestmark = pytest.mark.gpu


def loss_and_gradients(function, inputs):
    loss = total(function(*inputs))
    return loss.detach(), *torch.autograd.grad(loss, [t for t in inputs if t.requires_grad])


def capture(step):
    """The graph of `step`, after a warm-up that compiles its kernels, and its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


@each_example
def test_kernels_wait_for_the_current_stream(backend, example):
    first, *others = example.inputs(backend)
    late = torch.zeros_like(first).requires_grad_()
    run(example.function(), late, *others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        late.detach().copy_(first.detach())
        results = run(example.function(), late, *others)
    torch.cuda.synchronize()
    assert_accurate(results, example.formula(), first, *others)


@each_example
def test_tensors_on_a_device_that_is_not_current(backend, example):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = [t.detach().to(1).requires_grad_(t.requires_grad) for t in example.inputs(backend)]
    with torch.cuda.device(0):
        results = check(example.function(), example.formula(), *inputs)
        assert torch.cuda.current_device() == 0
    assert all(tensor.device.index == 1 for tensor in results.tensors())


@each_example
def test_a_thread_with_no_current_context(backend, example):
    inputs = example.inputs(backend, grad=False)
    expected = example.function()(*inputs)
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(example.function(), *inputs).result(), expected)


@each_example
def test_a_graph_replays_on_new_inputs(backend, example):
    function, inputs = example.function(), example.inputs(backend)
    graph, results = capture(lambda: loss_and_gradients(function, inputs))
    for _ in range(2):
        fresh = example.inputs(backend)
        for static, tensor in zip(inputs, fresh, strict=True):
            static.detach().copy_(tensor.detach())
        graph.replay()
        expected = loss_and_gradients(function, fresh)
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["drop-in", "packed", "post-norm", "gelu"])
def test_each_replay_draws_a_new_mask_and_its_backward_uses_it(backend, name):
    function, inputs = EXAMPLES[name].function(0.5), EXAMPLES[name].inputs(backend)
    graph, results = capture(lambda: loss_and_gradients(function, inputs))
    replays = []
    torch.manual_seed(0)
    for _ in range(2):
        graph.replay()
        replays.append([tensor.clone() for tensor in results])
    assert not torch.equal(replays[0][1], replays[1][1])
    torch.manual_seed(0)
    eager = loss_and_gradients(function, inputs)
    torch.testing.assert_close(replays[0], eager, atol=1e-4, rtol=1e-4)


@each_example
def test_only_dropping_ignored_targets_synchronises(backend, example, recwarn):
    function, inputs = example.function(0.1), example.inputs(backend)
    loss_and_gradients(function, inputs)
    torch.cuda.set_sync_debug_mode("warn")
    warnings.simplefilter("always")
    recwarn.clear()
    try:
        loss_and_gradients(function, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    count = sum("synchroniz" in str(warning.message) for warning in recwarn)
    assert count <= (example in (EXAMPLES["mean-loss"], EXAMPLES["row-losses"]))


def test_a_mask_left_on_the_cpu_is_named(backend):
    with pytest.raises(ValueError, match="mask is on device cpu"):
        ff.attention(*calls.qkv(backend), mask=torch.ones(70, dtype=torch.bool))
