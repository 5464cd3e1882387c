"""peft's plain LoRA inside the node, and the kept casts of frozen weights."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fastformer as ff
from fastformer.blocks import frozen
from tests.blocks.layers import build, count_nodes
from tests.blocks.test_node import composed, leaves_of, results

pytestmark = pytest.mark.kernels

EVERY = "q|k|v|qkv|o|gate|up|gate_up|down|.*(query|key|value|dense)"


def adapted(backend, name="llama", targets=EVERY, **options):
    peft = pytest.importorskip("peft")  # which takes seconds, and most runs leave these tests out
    case = build(name, backend, 0.0)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False, **options
    )
    peft.inject_adapter_in_model(config, case.layer)
    return case


def assert_as_peft(case, nodes=1, autocast=None, tolerance=2e-5):
    ours = results(case, nodes, autocast)
    with composed():
        expected = results(case, 0, autocast)
    scale = max(t.abs().max().item() for t in expected)
    assert_close(ours, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("name", ["llama", "gemma", "joined", "bert"])
def test_it_equals_pefts_own_layers(backend, name):
    assert_as_peft(adapted(backend, name))


@pytest.mark.framework
@pytest.mark.parametrize("targets", ["q|v", "k|up", "down"])
def test_on_some_projections_of_a_first_layer(backend, targets):
    case = adapted(backend, targets=targets)
    case.inputs[0].requires_grad_(False)
    assert_as_peft(case)


@pytest.mark.large
def test_fp32_adapters_beside_a_half_precision_base(backend):
    case = adapted(backend)
    for parameter in case.layer.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.half()
    inputs = [t.detach().half().requires_grad_() for t in case.inputs]
    assert_as_peft(case._replace(inputs=inputs), tolerance=5e-3)


def test_the_gradient_has_the_dropout_of_the_forward_pass(backend):
    case = adapted(backend, lora_dropout=0.5)
    out, *grads = results(case)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    steps = [1e-3 * torch.randn_like(tensor) for tensor in leaves_of(case)]

    def moved(times):
        for tensor, step in zip(leaves_of(case), steps, strict=True):
            tensor.data.add_(step, alpha=times)
        return (results(case)[0].double() * weights).sum().item()

    expected = sum((grad * step).sum().item() for grad, step in zip(grads, steps, strict=True))
    assert (moved(1) - moved(-2)) / 2 == pytest.approx(expected, rel=5e-3)
    case.layer.eval()
    assert not torch.allclose(results(case)[0], out, atol=0.1)
    assert_as_peft(case)


@pytest.mark.framework
def test_adapters_that_are_switched_off_merged_or_of_another_kind(backend):
    case = adapted(backend)
    case.layer.q.enable_adapters(False)
    case.layer.up.merge()
    case.layer.up.requires_grad_(False)
    assert_as_peft(case)
    case.layer.v.lora_A["default"].register_forward_hook(lambda module, inputs, out: out * 2)
    assert count_nodes(case.call(case.layer, *case.inputs)) == 0
    assert_as_peft(adapted(backend, use_dora=True), nodes=0)


@pytest.mark.framework
def test_frozen_weights_are_cast_until_they_rest_and_again_after_any_write(backend):
    case, half = adapted(backend), torch.float16
    weight = case.layer.q.base_layer.weight

    def casts_in_a_step():
        seen = []

        def to(tensor, *args, cast=torch.Tensor.to):
            seen.append(tensor is weight)
            return cast(tensor, *args)

        with mock.patch.object(torch.Tensor, "to", to):
            results(case, 1, half)
        return sum(seen)

    assert [casts_in_a_step() for _ in range(4)] == [1, 1, 0, 0]
    for write in (lambda: weight.data.mul_(-2), lambda: weight.detach()[0].zero_()):
        write()
        assert_as_peft(case, 1, half, 4e-3)
        assert [casts_in_a_step() for _ in range(2)] == [1, 0]
    ff.restore(case.layer)
    assert weight.untyped_storage() not in frozen._copies


def test_a_weight_that_numpy_shares_is_never_kept():
    weight = torch.ones(2, 2)
    shared = weight.numpy()
    for value in range(4):
        shared[:] = value
        assert frozen.cast(weight, torch.float16).eq(value).all()
