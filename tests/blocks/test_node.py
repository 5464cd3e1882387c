"""A layer as one node gives what its composed ops give, on every back end and in every mode."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from fastformer.backends import choice
from fastformer.blocks import fused
from fastformer.blocks.program import Program
from tests.blocks.layers import CASES, WIDTH, build, count_nodes

pytestmark = pytest.mark.kernels
each_case = pytest.mark.parametrize("name", CASES)


def composed():
    return mock.patch.object(fused, "try_run", return_value=None)


@contextmanager
def poisoned():
    def new_empty(tensor, *args, allocate=torch.Tensor.new_empty, **options):
        result = allocate(tensor, *args, **options)
        return result.fill_(math.nan) if result.is_floating_point() else result

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield


def leaves_of(case):
    return [t for t in (*case.inputs, *case.layer.parameters()) if t.requires_grad]


def results(case, nodes=1, autocast=None, wrap=lambda call: call):
    torch.manual_seed(1)
    device = case.inputs[0].device.type
    with poisoned():
        with torch.autocast(device, autocast) if autocast else nullcontext():
            out = wrap(case.call)(case.layer, *case.inputs)
        assert nodes is None or count_nodes(out) == nodes
        direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
        return [out, *torch.autograd.grad(out, leaves_of(case), direction)]


def assert_as_composed(case, autocast=None, tolerance=2e-5):
    with ff.trace() as own_calls:
        ours = results(case, 1, autocast)
    with composed(), ff.trace() as composed_calls:
        expected = results(case, 0, autocast)
    assert own_calls == composed_calls
    scale = max(t.abs().max().item() for t in expected)
    assert_close(ours, expected, rtol=0, atol=tolerance * scale)


def rate(backend):
    """Only a CPU's generator gives several seeds in one draw as it gives them one by one."""
    return 0.2 if backend.device.type == "cpu" else 0.0


@pytest.mark.core
@each_case
def test_it_equals_the_composed_ops(backend, name):
    assert_as_composed(build(name, backend, rate(backend)))


@pytest.mark.large
@each_case
def test_without_dropout(backend, name):
    assert_as_composed(build(name, backend, 0.0))


@pytest.mark.parametrize("name", ["pre-norm-decoder", "bert", "closing-norm", "gemma"])
@pytest.mark.parametrize(
    "half", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.large)]
)
def test_under_autocast(backend, name, half):
    assert_as_composed(build(name, backend, rate(backend)), half, 2 * torch.finfo(half).eps)


@pytest.mark.large
@pytest.mark.parametrize("name", ["decoder", "bert"])
def test_a_layer_in_half_precision(backend, name):
    case = build(name, backend, rate(backend))
    inputs = [t.detach().half().requires_grad_() for t in case.inputs]
    assert_as_composed(case._replace(layer=case.layer.half(), inputs=inputs), tolerance=3e-3)


@pytest.mark.large
@pytest.mark.parametrize("name", ["decoder", "bert"])
def test_weights_that_the_product_rounds(backend, monkeypatch, name):
    if backend.name != "cpu":
        pytest.skip("only the CPU's product rounds")
    monkeypatch.setattr(choice.kernels("cpu"), "rounds_weights", True)
    assert_as_composed(build(name, backend), torch.bfloat16, 2**-6)


@pytest.mark.large
@each_case
@pytest.mark.parametrize("setting", [("pooled_bytes", 0), ("joins_weights", True)], ids=str)
def test_however_its_memory_is_arranged(backend, monkeypatch, name, setting):
    monkeypatch.setattr(choice.kernels(backend.name), *setting)
    assert_as_composed(build(name, backend, rate(backend)))


@pytest.mark.framework
@each_case
@pytest.mark.parametrize("step", [2, 3, 100])
def test_frozen_tensors_get_no_gradient(backend, name, step):
    case = build(name, backend, rate(backend))
    tensors = leaves_of(case)[::-1]
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index % step == 0)
    assert_as_composed(case)


@pytest.mark.framework
@each_case
def test_inference_gives_the_same_output(backend, name):
    case = build(name, backend, 0.0)
    expected = results(case)[0]
    with torch.inference_mode(), poisoned():
        assert_close(case.call(case.layer, *case.inputs), expected, rtol=0, atol=0)


@pytest.mark.framework
@each_case
def test_the_output_may_be_changed_in_place(backend, name):
    case = build(name, backend, rate(backend))
    halved = results(case, wrap=lambda call: lambda *inputs: call(*inputs).mul_(0.5))
    assert_close(halved, [t / 2 for t in results(case)])


@pytest.mark.framework
@pytest.mark.parametrize("path", [nullcontext, composed])
def test_a_pre_norm_layers_output_is_not_needed_for_its_gradient(backend, path):
    layer = ff.accelerate(torch.nn.TransformerEncoderLayer(16, 2, norm_first=True)).to(
        backend.device
    )
    x = backend.randn(4, 2, 16)
    with path():
        y = layer(x)
    y += 1
    y.sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("name", ["decoder", "closing-norm"])
def test_saved_tensors_may_come_back_in_another_layout(backend, name):
    def scattered(tensor):
        spread = tensor.new_zeros(2 * tensor.numel() + 1)[1::2]
        return spread.view(tensor.shape[::-1]).permute(*range(tensor.dim())[::-1]).copy_(tensor)

    case = build(name, backend, rate(backend))
    expected = results(case)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, scattered):
        assert_close(results(case), expected)


@pytest.mark.framework
@each_case
def test_checkpointing_draws_the_same_masks(backend, name):
    case = build(name, backend)
    wrap = lambda call: partial(checkpoint, call, use_reentrant=False)  # noqa: E731
    assert_close(results(case, wrap=wrap), results(case))


@pytest.mark.framework
def test_backward_twice_and_after_a_change(backend):
    case = build("bert", backend)
    loss = case.call(case.layer, *case.inputs).square().sum()
    first, second = (
        torch.autograd.grad(loss, leaves_of(case), retain_graph=True) for _ in range(2)
    )
    assert_close(first, second)
    with torch.no_grad():
        case.layer.output.dense.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.framework
@pytest.mark.parametrize("name", ["pre-norm", "closing-norm"])
def test_gradients_that_are_lazy_mapped_or_recorded(backend, name):
    case = build(name, backend, 0.0)
    x, out = case.inputs[0], case.call(case.layer, *case.inputs)

    def pull(direction, **options):
        return torch.autograd.grad(out, x, direction, retain_graph=True, **options)[0]

    directions = backend.randn(2, *out.shape, grad=False)
    expected = torch.stack(list(map(pull, directions)))
    assert_close(torch.vmap(pull)(directions), expected)
    assert_close(pull(directions, is_grads_batched=True), expected)
    assert_close(pull(directions[0]._neg_view()), -expected[0])
    assert not pull(torch._efficientzerotensor(out.shape, device=out.device)).any()
    recorded = pull(directions[0], create_graph=True)
    assert_close(recorded, expected[0])
    with pytest.raises(RuntimeError, match=r"second derivatives.*reference"):
        torch.autograd.grad(recorded.sum(), x, allow_unused=True)


@pytest.mark.framework
def test_a_tangent_is_never_dropped(backend):
    case = build("bert", backend)
    x = case.inputs[0].detach()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        case.call(case.layer, forward_ad.make_dual(x, x))


@pytest.mark.framework
def test_parameters_and_rates_are_read_on_every_call(backend):
    case = build("bert", backend, rate(backend))
    before = results(case)[0]
    dense = case.layer.output.dense
    dense.weight = torch.nn.Parameter(backend.randn(*dense.weight.shape[::-1]).detach().T)
    case.layer.output.dropout.p /= 2
    assert not torch.allclose(results(case)[0], before)
    assert_as_composed(case)
    dense.register_forward_hook(lambda module, inputs, out: out * 2)
    assert count_nodes(case.call(case.layer, *case.inputs)) == 0


@pytest.mark.framework
def test_parts_that_do_not_fit_are_named_and_never_launched(backend):
    case = build("post-norm", backend)
    with pytest.raises(ValueError, match=f"the last of size {WIDTH}"):
        case.call(case.layer, backend.randn(5, 3, WIDTH + 1))
    case.layer.norm2.bias = torch.nn.Parameter(backend.randn(WIDTH - 1).detach())
    with pytest.raises(ValueError, match="bias must have shape"):
        case.call(case.layer, *case.inputs)
    case.layer.linear1.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        case.call(case.layer, *case.inputs)


@pytest.mark.framework
def test_layers_and_threads_share_one_recording(backend):
    cases = [build("bert", backend, 0.0) for _ in range(4)]
    with mock.patch.object(Program, "record", autospec=True, side_effect=Program.record) as record:
        expected = cases[0].call(cases[0].layer, *cases[0].inputs)
        with ThreadPoolExecutor(4) as pool:
            outs = list(pool.map(lambda case: case.call(case.layer, *cases[0].inputs), cases * 5))
    assert record.call_count == 1
    assert all(torch.equal(out, expected) for out in outs)
