"""Tensors that are not their memory, and calls that only torch runs well."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import fastformer as ff
from tests import accuracy, oracle
from tests.ops.calls import qkv
from tests.ops.examples import EXAMPLES, each_example
from tests.targets import Target


@pytest.fixture
def cpu():
    """Inputs, with no back end forced."""
    return Target("cpu")


class Doubled(torch.Tensor):
    """Stores half of each value, and decodes itself for torch's functions, as quantisers do."""

    @staticmethod
    def of(tensor):
        return (tensor / 2).as_subclass(Doubled)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, lambda t: t * 2, (args, kwargs or {}))
            return function(*args, **kwargs)


class Wrapper(torch.Tensor):
    """Has no memory, and knows torch's operators alone."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op.namespace in ("aten", "prim")
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))

    __torch_function__ = torch._C._disabled_torch_function_impl


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("lengths", [(16, 16), (5, 70)], ids=str)
def test_torchs_causal_biases_run_on_the_causal_kernels(backend, make, lengths):
    inputs, symbol = qkv(backend, 1, 2, *lengths, size=16), make(*lengths)
    with ff.trace() as calls:
        accuracy.check(
            lambda *inputs: ff.scaled_dot_product_attention(*inputs, symbol),
            lambda *inputs: oracle.attention(*inputs, mask=symbol._materialize(backend.device)),
            *inputs,
        )
    assert [call.backend for call in calls] == [backend.name]


def test_a_causal_bias_where_it_cannot_stand_is_named(cpu):
    inputs = qkv(cpu, queries=4, keys=6)
    with pytest.raises(ValueError, match="attn_mask is a CausalBias, so is_causal"):
        ff.scaled_dot_product_attention(*inputs, causal_upper_left(4, 6), is_causal=True)
    with pytest.raises(RuntimeError, match=r"attn_mask is for \[4, 7\] scores"):
        ff.scaled_dot_product_attention(*inputs, causal_lower_right(4, 7))
    with pytest.raises(TypeError, match="bias is a CausalBias"):
        ff.attention(*inputs, bias=causal_upper_left(4, 6))


def test_a_causal_bias_compiles(cpu):
    inputs, symbol = qkv(cpu, queries=4, keys=6), causal_lower_right(4, 6)
    compiled = torch.compile(ff.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs, symbol), F.scaled_dot_product_attention(*inputs, symbol))


@each_example
@pytest.mark.parametrize("wrap", [Doubled.of, Wrapper], ids=["function", "dispatch"])
def test_any_argument_of_any_op_may_be_a_subclass(cpu, example, wrap):
    inputs = example.inputs(cpu, grad=False)
    expected = example.formula()(*inputs)
    for place, tensor in enumerate(inputs):
        if tensor.is_floating_point():
            wrapped = *inputs[:place], wrap(tensor), *inputs[place + 1 :]
            actual = example.function()(*wrapped)
            assert_close(tree_map_only(Wrapper, lambda t: t.inner, actual), expected)
    with ff.trace() as calls:
        example.function()(wrap(inputs[0]), *inputs[1:])
    assert ["tensor subclass" in call.reason for call in calls] == [True]
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match="tensor subclass"):
        example.function()(wrap(inputs[0]), *inputs[1:])


def test_a_named_back_end_takes_a_subclass_that_overrides_nothing(cpu):
    first, *others = EXAMPLES["gelu"].inputs(cpu)
    with ff.use_backend("cpu"):
        actual = EXAMPLES["gelu"].function()(first.as_subclass(Tagged), *others)
    assert_close(actual.as_subclass(torch.Tensor), EXAMPLES["gelu"].formula()(first, *others))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["gelu", "post-norm"])
def test_sharded_tensors_train(cpu, mesh, name):
    """torch has no sharding rule for its fused attention on a CPU."""
    inputs, example = EXAMPLES[name].inputs(cpu), EXAMPLES[name]
    shards = [distribute_tensor(t.detach(), mesh, [Shard(0)]).requires_grad_() for t in inputs]
    actual, expected = example.function()(*shards).full_tensor(), example.formula()(*inputs)
    assert_close(actual, expected)
    grads = torch.autograd.grad(actual.sin().sum(), shards)
    expected_grads = torch.autograd.grad(expected.sin().sum(), inputs)
    assert_close(tuple(g.full_tensor() for g in grads), expected_grads, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors_go_to_torch(cpu, layout):
    rows = [cpu.randn(length, 2, 8, grad=False) for length in (3, 5)]
    inputs = [torch.nested.nested_tensor(rows, layout=layout).transpose(1, 2)] * 3
    if layout == torch.strided:
        inputs = [tensor.contiguous() for tensor in inputs]
    with ff.trace() as calls:
        actual = ff.scaled_dot_product_attention(*inputs, scale=0.2)
    assert_close(actual.unbind(), F.scaled_dot_product_attention(*inputs, scale=0.2).unbind())
    assert [(c.backend, c.reason) for c in calls] == [("sdpa", "no kernel takes nested tensors")]


UNCOVERED = [{"size": 320}, {"size": 8, "dtype": torch.float64}]


@pytest.mark.parametrize("kind", UNCOVERED, ids=["wide", "float64"])
@pytest.mark.parametrize("terms", ["", "causal", "mask", "window mask bias"])
def test_a_large_call_that_no_kernel_covers_goes_to_torch(cpu, kind, terms):
    inputs = qkv(cpu, 1, 2, 150, 250, key_heads=1, **kind)
    given = {"causal": True, "window": (30, 4), "mask": cpu.mask(250), "bias": cpu.randn(150, 250)}
    with ff.trace() as calls:
        options = {name: given[name] for name in terms.split()}
        accuracy.check(ff.attention, oracle.attention, *inputs, **options)
    assert [call.backend for call in calls] == ["sdpa"]


@pytest.mark.parametrize("kind", UNCOVERED, ids=["wide", "float64"])
def test_it_keeps_no_matrix_of_scores(cpu, kind):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: _):
        ff.scaled_dot_product_attention(*qkv(cpu, 1, 1, 512, **kind), is_causal=True)
    assert 0 < max(sizes) < 512 * 512


def test_it_still_ignores_what_padded_keys_hold(cpu):
    query, key, value = qkv(cpu, 1, 1, 300, size=8, dtype=torch.float64, grad=False)
    key[:, :, 200:] = value[:, :, 200:] = math.nan
    expected = oracle.attention(query, key[:, :, :200], value[:, :, :200])
    assert_close(ff.attention(query, key, value, mask=torch.arange(300) < 200), expected)


def test_a_small_one_keeps_its_second_derivative(cpu):
    inputs = qkv(cpu, 1, 1, 3, size=2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(ff.scaled_dot_product_attention, inputs)
