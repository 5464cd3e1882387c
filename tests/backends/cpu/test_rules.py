"""What `auto` hands to torch on a CPU, and that those calls keep the API's promises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fastformer as ff
from fastformer.backends import choice
from fastformer.backends.cpu import rules
from fastformer.backends.interface import Kind
from tests import oracle
from tests.accuracy import check
from tests.blocks.layers import build, count_nodes
from tests.ops import calls
from tests.ops.test_saved_tensors import spaced_and_unaligned
from tests.targets import Target

pytestmark = pytest.mark.hands_over
CPU = Target("cpu")

OPS = {
    "attention": lambda rows, **o: calls.qkv(CPU, 1, 2, rows, size=16, **o),
    "scaled_dot_product_attention": lambda rows, **o: calls.qkv(CPU, 1, 2, rows, size=16, **o),
    "add_layer_norm": lambda rows, **o: calls.layer_norm_inputs(CPU, rows, 1024, **o),
    "feed_forward": lambda rows, **o: calls.feed_forward_inputs(CPU, (rows,), 128, 128, **o),
    "gated_feed_forward": lambda rows, **o: calls.gated_inputs(CPU, (rows,), 128, 128, **o),
    "linear_cross_entropy": lambda rows, **o: calls.loss_inputs(CPU, (rows,), 128, 256, **o),
}
each_op = pytest.mark.parametrize("op", OPS)


def backend_of(function, *args, **options):
    with ff.trace() as made:
        function(*args, **options)
    return made[0].backend


@each_op
def test_a_small_call_goes_to_torch_and_is_accurate(monkeypatch, op):
    monkeypatch.setattr(rules, "_torch_shows_nan", lambda *sizes: True)
    function, inputs = getattr(ff, op), OPS[op](5)
    assert backend_of(check, function, getattr(oracle, op), *inputs) in ("sdpa", "reference")
    check(function, getattr(oracle, op), *inputs)  # with no trace open


@each_op
def test_the_kernels_keep_large_calls_half_precision_and_dropout(op):
    function = getattr(ff, op)
    assert backend_of(function, *OPS[op](1024)) == "cpu"
    assert backend_of(function, *OPS[op](5, dtype=torch.float16)) == "cpu"
    if op != "linear_cross_entropy":
        assert backend_of(function, *OPS[op](5), dropout_p=0.1) == "cpu"
    with ff.use_backend("cpu"):
        assert backend_of(function, *OPS[op](5)) == "cpu"


@each_op
def test_a_repeated_call_still_notices_a_freed_storage(op):
    first, *others = OPS[op](5)
    for _ in range(2):
        getattr(ff, op)(first, *others)
    first.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="has no memory for its elements"):
        getattr(ff, op)(first, *others)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda q, k, v: (q, k, v[:, :, 1:]), "value has length"),
        (lambda q, k, v: (q, k.double(), v), "key has dtype"),
        (lambda q, k, v: (q, k, None), "value must be a tensor"),
        (lambda q, k, v: (q, k.to("meta"), v), "key is on device meta"),
    ],
)
def test_a_wrong_call_after_a_right_one_names_its_argument(change, error):
    inputs = OPS["attention"](5)
    ff.attention(*inputs)
    with pytest.raises((ValueError, TypeError), match=error):
        ff.attention(*change(*inputs))


def test_a_repeated_call_notices_each_change_of_state():
    x, residual, weight, bias = OPS["add_layer_norm"](1024)

    def repeat(x=x):
        return ff.add_layer_norm(x, residual, weight, bias)

    def is_kernels(out):
        return "Kernel" in type(out.grad_fn).__name__

    expected = repeat()
    for state in (
        sdpa_kernel(SDPBackend.MATH),
        ff.use_backend("reference"),
        FlopCounterMode(display=False),
    ):
        assert is_kernels(repeat())
        with state:
            assert "LayerNorm" in type(repeat().grad_fn).__name__
    repeat()
    with torch.no_grad():
        assert not repeat().requires_grad
    repeat()
    torch.testing.assert_close(repeat(torch._neg_view(-x)), expected)
    repeat()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        repeat(forward_ad.make_dual(x, x))


@each_op
def test_a_saved_tensor_hook_may_give_back_any_layout(op):
    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(spaced_and_unaligned, lambda t: t):
            return getattr(ff, op)(*inputs)

    inputs = OPS[op](5)
    getattr(ff, op)(*inputs)
    check(hooked, getattr(oracle, op), *inputs)


def test_decoding_stays_on_its_kernel():
    inputs = calls.qkv(CPU, 1, 4, 1, 50, key_heads=4, grad=False)
    assert backend_of(ff.attention, *inputs) == "cpu"
    calls.check_attention(*inputs, mask=CPU.mask(50))


@pytest.mark.parametrize("keys", [5, 16, 70])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_small_call_does_not_hide_nan(keys, place, is_causal):
    inputs = calls.qkv(CPU, 1, 2, 5, keys, size=16)
    inputs[place].detach()[0, 0, 0, 0] = torch.nan
    assert ff.scaled_dot_product_attention(*inputs, is_causal=is_causal)[0, 0, 0, 0].isnan()


@pytest.mark.parametrize("causal", [False, True])
def test_a_vector_of_keys_is_enough_for_torch(causal):
    assert backend_of(ff.attention, *OPS["attention"](16), causal=causal) == "sdpa"


def test_a_small_call_keeps_its_options():
    calls.check_attention(*OPS["attention"](16), scale=0.7, causal=True)
    calls.check_loss(*OPS["linear_cross_entropy"](5), reduction="none", label_smoothing=0.1)


def test_the_output_has_the_querys_layout(monkeypatch):
    monkeypatch.setattr(rules, "_torch_shows_nan", lambda *sizes: True)
    query, key, value = (CPU.randn(2, 5, 3, 8).transpose(1, 2) for _ in range(3))
    assert backend_of(ff.attention, query, key, value) == "sdpa"
    assert ff.attention(query, key, value).stride() == query.stride()


def test_a_small_loss_still_leaves_out_ignored_rows_and_names_a_wrong_target():
    x, weight, target = OPS["linear_cross_entropy"](5)
    x.detach()[1], target[1] = torch.nan, -100
    ff.linear_cross_entropy(x, weight, target).backward()
    assert weight.grad.isfinite().all()
    target[1] = 256
    with pytest.raises(IndexError, match="target 256 is out of bounds for 256 classes"):
        ff.linear_cross_entropy(x, weight, target)


def test_a_small_layer_stays_one_node():
    case = build("llama", CPU)
    with ff.trace() as made:
        assert count_nodes(case.call(case.layer, *case.inputs)) == 1
    assert {call.backend for call in made} == {"cpu"}


@pytest.fixture
def amx(monkeypatch):
    monkeypatch.setattr(rules, "torch_has_tiles", lambda: True)


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ({"queries": 130}, {}, "sdpa"),
        ({"queries": 20}, {}, "reference"),
        ({"queries": 20, "grad": False}, {}, "sdpa"),
        ({"queries": 20, "key_heads": 1}, {"causal": True}, "sdpa"),
        ({"queries": 20}, {"mask": torch.arange(20) < 15}, "sdpa"),
        ({"queries": 20}, {"dropout_p": 0.1}, "cpu"),
        ({"queries": 20}, {"bias": CPU.randn(20, 20, dtype=torch.bfloat16)}, "cpu"),
        ({"queries": 20}, {"bias": torch.zeros(20, dtype=torch.bfloat16)}, "cpu"),
        ({"queries": 20, "grad": False}, {"bias": torch.zeros(20, dtype=torch.bfloat16)}, "sdpa"),
        ({"queries": 20}, {"mask": CPU.mask(2, 1, 20)}, "cpu"),
        ({"queries": 20}, {"window": (3, 3)}, "cpu"),
        ({"queries": 20, "value_size": 8}, {}, "cpu"),
        ({"queries": 1, "keys": 200, "grad": False}, {}, "cpu"),
    ],
)
def test_beside_amx_torch_gets_the_bf16_attention_that_it_fuses(amx, sizes, options, expected):
    inputs = calls.qkv(CPU, 1, size=16, dtype=torch.bfloat16, **sizes)
    with ff.trace() as made:
        calls.check_attention(*inputs, **options)
    assert made[-1].backend == expected


def test_beside_amx_a_layer_leaves_its_node_only_if_attention_is_large(amx):
    layer = ff.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    with torch.autocast("cpu"):
        assert [count_nodes(layer(CPU.randn(1, length, 16))) for length in (64, 512)] == [1, 0]


def test_beside_amx_the_layout_and_an_expanded_padding_mask_hold(amx):
    query, key = (CPU.randn(2, 9, 3, 8, dtype=torch.bfloat16).transpose(1, 2) for _ in range(2))
    assert ff.attention(query, key, key).stride() == query.stride()
    key.detach()[:, :, 6:], mask = torch.nan, (torch.arange(9) < 6).expand(2, 3, 9, 9)
    assert backend_of(ff.attention, query, key, key, mask=mask) == "sdpa"
    assert ff.attention(query, key, key, mask=mask).isfinite().all()


def test_our_own_tiles_and_compiled_graphs(amx):
    kind = Kind("attention", CPU.device, torch.bfloat16, 64)
    assert rules.for_tiles(kind, "amx") is None
    assert choice.select(kind, torch_can_run=True).backend == "sdpa"
