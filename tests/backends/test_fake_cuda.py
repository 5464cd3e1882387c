"""The branches that only a CUDA tensor takes. A fake one has no values, so reading any raises."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fastformer as ff
from fastformer.backends import choice, first_use, interface, torch_packed
from fastformer.backends import triton as triton_backend
from fastformer.backends.cuda import backend as cuda_backend
from fastformer.backends.cuda import launch
from fastformer.backends.reference.attention import Inputs, Options
from fastformer.blocks import leaves, planning
from fastformer.ops.chunked_loss import ProjectedLoss
from fastformer.ops.dropout import add_dropout
from tests.blocks.layers import count_nodes

pytestmark = pytest.mark.hands_over


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op).removesuffix(".default"))
        kwargs = kwargs or {}
        return kwargs["out"] if "out" in kwargs else op(*args, **kwargs)


class WithoutDeviceGuards(TorchFunctionMode):
    """A few of a tensor's methods set the current card, which a CPU build of torch cannot do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            x, index = args
            view = torch.empty_strided(x.shape, x.stride(), device="meta")[index]
            return x.as_strided(
                view.shape, view.stride(), x.storage_offset() + view.storage_offset()
            )
        ops = {"copy_": torch.ops.aten.copy_, "__invert__": torch.bitwise_not}
        return ops.get(func.__name__, func)(*args, **(kwargs or {}))


def on_card(make, *args, **options):
    module = make(*args, device="meta", **options)
    for part in module.modules():
        for name, own in part.named_parameters(recurse=False):
            setattr(part, name, nn.Parameter(empty(*own.shape, dtype=own.dtype), False))
    return module


@pytest.fixture
def gpu(monkeypatch):
    """A T4 whose kernels have passed their checks. Set its `capability` and `is_capturing`."""
    gpu = SimpleNamespace(capability=(7, 5), is_capturing=False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu.capability)
    monkeypatch.setattr(
        launch, "_properties", lambda d: (10 * gpu.capability[0] + gpu.capability[1], 40)
    )
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: gpu.is_capturing, False)
    monkeypatch.setattr(first_use, "refusal", lambda *arguments: None)
    monkeypatch.setattr(cuda_backend, "_missing_tool", lambda architecture: None)
    monkeypatch.setattr(triton_backend, "_triton_refusal", lambda: None)
    for owner, name in ((triton_backend, "_card_refusal"), (interface, "_has_bf16_products")):
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    with FakeTensorMode(), WithoutDeviceGuards(), torch.no_grad():
        yield gpu
    torch.set_autocast_enabled("cuda", False)


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda:0")


def ops_of(function, *args, **options):
    with Ops() as ops:
        function(*args, **options)
    return ops.names


def test_no_op_reads_a_value(gpu):
    x, weight, offsets = empty(6, 16), empty(16, 16), empty(3, dtype=torch.int32)
    heads = x.view(6, 2, 8)
    for op, arguments in (
        (ff.packed_attention, (heads, heads, heads, offsets)),
        (ff.add_layer_norm, (x, x, None, None)),
        (ff.add_rms_norm, (x, x, None)),
        (ff.feed_forward, (x, weight, None, weight, None)),
        (ff.gated_feed_forward, (x, weight, weight, weight)),
    ):
        assert any("fastformer." in name for name in ops_of(op, *arguments, dropout_p=0.1))


@pytest.mark.parametrize("name", ["flash", "efficient", "padded"])
@pytest.mark.parametrize("window_right", [-1, 0])
def test_torchs_packed_kernels_take_our_calls_with_no_value_read(gpu, name, window_right):
    query, key, offsets = empty(50, 4, 8), empty(50, 2, 8), empty(4, dtype=torch.int64)
    inputs = Inputs(query, key, key, None, None, None, offsets, offsets)
    options = Options(window_right=window_right, dropout_p=0.1 * (name != "efficient"))
    out = torch_packed.attention(inputs, options, name)
    assert (out.shape, out.dtype, out.device) == (query.shape, query.dtype, query.device)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 0), "cuda"), ((7, 0), "sdpa"), ((7, 5), "cuda"), ((9, 0), "sdpa")],
)
def test_the_rule_where_nothing_is_timed(gpu, capability, expected):
    gpu.capability = capability
    kind = interface.Kind("attention", torch.device("cuda", 0), torch.float16, 64)
    assert choice.select(kind, torch_can_run=True).backend == expected


def test_a_choice_does_not_outlive_a_capture_or_a_switch(gpu, monkeypatch):
    settings = functools.partial(choice.settings, torch.device("cuda", 0))
    seen = [settings()]
    gpu.is_capturing = True
    seen.append(settings())
    for switch in ("_get_deterministic_algorithms", "_get_cudnn_sdp_enabled"):
        monkeypatch.setattr(
            torch._C, switch, functools.partial(bool, not getattr(torch._C, switch)())
        )
        seen.append(settings())
    assert len(set(seen)) == 4


@pytest.mark.parametrize(
    ("capability", "dtype", "widens"),
    [
        ((6, 0), torch.float16, True),
        ((6, 0), torch.bfloat16, False),
        ((8, 0), torch.bfloat16, True),
    ],
)
def test_cublas_gives_fp32_weight_gradients_where_it_can(gpu, capability, dtype, widens):
    gpu.capability, a = capability, empty(8, 8, dtype=dtype)
    product = functools.partial(
        interface.Backend.matmul, None, a, a, empty(8, 8, dtype=torch.float)
    )
    assert ("aten.mm.dtype_out" in ops_of(product)) == widens


@pytest.mark.parametrize("in_place", [False, True])
def test_and_adds_to_them_in_place_if_torch_can(gpu, monkeypatch, in_place):
    a, total = empty(8, 8), empty(8, 8, dtype=torch.float32)
    monkeypatch.setitem(interface._adds_widened, (a.device, a.dtype), in_place)
    names = ops_of(interface.Backend.matmul, None, a, a, total, accumulate=True)
    assert ("aten.addmm.dtype_out" in names, "aten.add_.Tensor" in names) == (
        in_place,
        not in_place,
    )


def test_a_causal_hint_beside_padding_takes_the_causal_kernel(gpu):
    module, x = on_card(ff.nn.MultiheadAttention, 16, 2), empty(5, 3, 16)
    keys = module.layouts(x, x, empty(3, 5, dtype=torch.bool), empty(5, 5), is_causal=True).keys
    assert (keys.causal, keys.bias, keys.mask.shape) == (True, None, (3, 1, 1, 5))


def test_a_stack_detects_a_causal_mask_as_stock_does(monkeypatch):
    seen = []
    monkeypatch.setattr(planning._Planner, "contest", lambda _, stage, place: seen.append(stage))
    encoder = ff.nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, 0.0), 1)
    encoder(torch.randn(5, 3, 16), mask=nn.Transformer.generate_square_subsequent_mask(5))
    assert [stage.plan.request.kind().features for stage in seen] == [("causal",)]


def test_a_post_norm_gives_fp32_under_cudas_autocast(gpu):
    torch.set_autocast_enabled("cuda", True)
    x, norm = empty(5, 3, 16), nn.LayerNorm(16, device="cuda:0")
    assert leaves.add_and_normalize(x, 0.1, x, norm).dtype == norm(x).dtype == torch.float32
    for norm_first, dtype in ((False, torch.float32), (True, torch.float16)):
        layer = on_card(ff.nn.TransformerEncoderLayer, 16, 2, 16, norm_first=norm_first)
        assert layer(x).dtype == dtype


@pytest.mark.parametrize(("norm_first", "nodes"), [(False, 0), (True, 1)])
def test_the_node_leaves_such_a_post_norm_to_the_composed_ops(monkeypatch, norm_first, nodes):
    monkeypatch.setattr(planning, "autocast_widens", lambda x, centred: True)
    layer = ff.nn.TransformerEncoderLayer(16, 2, 16, norm_first=norm_first)
    assert count_nodes(layer(torch.randn(5, 3, 16))) == nodes


def test_a_backward_pass_under_autocast_sums_grouped_heads_in_their_dtype(gpu):
    torch.set_autocast_enabled("cuda", True)
    assert torch_packed._summed(empty(5, 4, 8), empty(5, 2, 8)).dtype == torch.float16


def test_dropout_alone_is_one_launch_of_torchs(gpu):
    x = empty(4, 8)
    assert not any("fastformer" in name for name in ops_of(add_dropout, x, None, 0.1))


def test_a_capture_reads_nothing(gpu):
    gpu.is_capturing = True
    loss = ProjectedLoss(empty(4, 8), empty(9, 8), None, empty(4, dtype=torch.long), *[None] * 5)
    assert loss.count_rows() is None
