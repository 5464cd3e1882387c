"""Packed calls on torch's GPU kernels keep the promises of ours. The kernels are stand-ins."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fastformer as ff
from fastformer.backends import choice, first_use, torch_packed, verdicts
from fastformer.backends.interface import bound
from fastformer.backends.reference.attention import Inputs, Options, Request
from fastformer.blocks.layout import Layout
from tests import oracle
from tests.accuracy import assert_accurate, run
from tests.backends.stand_in_card import card
from tests.blocks import test_node
from tests.blocks.layers import build
from tests.ops import calls
from tests.targets import Target

__all__ = ["card"]
pytestmark = pytest.mark.hands_over
V100, A100 = 70, 80
OFFSETS = [2, 7, 7, 19, 20]  # of 23 rows


def tokens(rows=23, keys=None, **options):
    options = {"size": 8, "dtype": torch.float16} | options
    return calls.packed_qkv(Target("cpu"), rows, keys, **options)


def on_torch(*args, **options):
    with ff.trace() as made:
        results = run(ff.packed_attention, *args, **options)
    assert [call.backend for call in made] == ["sdpa"]
    return results


@pytest.mark.parametrize("architecture", [V100, A100])
@pytest.mark.parametrize("causal", [False, True])
def test_rows_outside_get_zeros_and_a_hint_may_be_too_small(card, architecture, causal):
    card.architecture = architecture
    inputs, offsets = tokens(heads=4, key_heads=2), torch.tensor(OFFSETS)
    spoilt = [t.detach().clone() for t in inputs]
    for tensor in spoilt:
        tensor[:2] = tensor[20:] = torch.nan
    results = on_torch(
        *map(torch.Tensor.requires_grad_, spoilt), offsets, max_seqlen_q=3, causal=causal
    )
    assert_accurate(results, oracle.packed_attention, *inputs, offsets, causal=causal)
    assert not any(t[:2].any() or t[20:].any() for t in results.tensors())


@pytest.mark.parametrize("architecture", [V100, A100])
def test_a_sequence_may_lack_queries_or_keys(card, architecture):
    card.architecture = architecture
    arguments = *tokens(12, 17), torch.tensor([0, 4, 4, 9, 12]), torch.tensor([1, 3, 9, 9, 16])
    assert_accurate(on_torch(*arguments), oracle.packed_attention, *arguments)


@pytest.mark.parametrize("window", [(2, None), (None, 1), (3, 0)])
def test_a_window_on_flash_attention(card, window):
    arguments = *tokens(), torch.tensor(OFFSETS)
    results = on_torch(*arguments, window=window)
    assert_accurate(results, oracle.packed_attention, *arguments, window=window)


@pytest.mark.parametrize(("architecture", "rate"), [(V100, 0.0), (V100, 0.5), (A100, 0.0)])
def test_wild_offsets_stay_in_bounds(card, monkeypatch, architecture, rate):
    inputs = Inputs(*tokens(), None, None, None, *[torch.tensor([-5, 9, 4, 2**40])] * 2)
    name = "flash" if architecture == A100 else "padded" if rate else "efficient"
    assert torch_packed.attention(inputs, Options(dropout_p=rate), name).isfinite().all()


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_on_a_v100_takes_padded_rows(card, causal):
    card.architecture = V100
    arguments = *tokens(heads=4, key_heads=2), torch.tensor(OFFSETS)
    results = on_torch(*arguments, max_seqlen_q=bound(12), causal=causal, dropout_p=1e-9)
    assert_accurate(results, oracle.packed_attention, *arguments, causal=causal)
    assert "against padded to 16" in verdicts.stored(torch.device("cpu"))[0].subject
    dropped = on_torch(*arguments, max_seqlen_q=bound(12), causal=causal, dropout_p=0.5)
    assert not torch.allclose(dropped.outputs[0], results.outputs[0], atol=0.1)


def test_padded_rows_across_two_layouts(card):
    card.architecture = V100
    arguments = *tokens(12, 17), torch.tensor([0, 4, 4, 9, 12]), torch.tensor([1, 3, 9, 9, 16])
    assert_accurate(on_torch(*arguments, dropout_p=1e-9), oracle.packed_attention, *arguments)


@pytest.mark.parametrize(
    ("architecture", "changes", "expected"),
    [
        (A100, {}, "flash"),
        (A100, {"dtype": torch.float32}, "efficient"),
        (A100, {"size": 256}, "efficient"),
        (A100, {"size": 20}, None),
        (A100, {"options": Options(scale=-1.0)}, None),
        (A100, {"options": Options(softcap=5.0)}, None),
        (A100, {"options": Options(window_right=0), "shares": False}, None),
        (A100, {"sequences": 2**16}, None),
        (V100, {}, "efficient"),
        (V100, {"options": Options(dropout_p=0.1)}, "padded"),
        (V100, {"options": Options(window_left=4)}, None),
        (V100, {"dtype": torch.bfloat16}, None),
        (V100, {"longest": 512}, None),  # a mere hint, so memory would be sequences × tokens
        (60, {}, None),
    ],
)
def test_which_kernel_can_take_a_call(card, architecture, changes, expected):
    card.architecture, get = architecture, changes.get
    x = torch.empty(8192, 12, get("size", 64), dtype=get("dtype", torch.float16), device="meta")
    offsets, longest = x.new_empty(get("sequences", 16) + 1), get("longest", bound(512))
    inputs = Inputs(x, x, x, None, None, None, offsets, offsets, None, longest, longest)
    request = Request.of(inputs, get("options", Options()))
    assert torch_packed.route(request, inputs, get("shares", True)) == expected


def test_the_race_shares_offsets_as_the_call_does(card):
    with mock.patch.object(torch_packed, "attention", wraps=torch_packed.attention) as attention:
        ff.packed_attention(*tokens(), torch.tensor(OFFSETS))
    raced, real = (call.args[0] for call in attention.call_args_list)
    assert raced.cu_seqlens_k is raced.cu_seqlens_q is not real.cu_seqlens_q


def test_a_kernel_of_torchs_that_fails_its_check_is_left_alone(card, monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(torch_packed, "_flash_options", lambda options: {"scale": 1.0})
    with pytest.warns(UserWarning, match="first-use check"), ff.trace() as made:
        ff.packed_attention(*tokens(), torch.tensor(OFFSETS))
    assert (made[0].backend, card.races) == ("cpu", 0)


@pytest.mark.parametrize("architecture", [V100, A100])
@pytest.mark.parametrize("name", ["bert", "closing-norm"])
def test_within_a_layers_node(card, architecture, name):
    card.architecture, case = architecture, build(name, Target("cpu"), dropout=0.0)
    with ff.trace() as made:
        results = test_node.results(case, 1, torch.float16)
    assert {call.backend for call in made if "attention" in call.op} == {"sdpa"}
    with choice.kernels_first():
        expected = test_node.results(case, 1, torch.float16)
    assert_close(results, expected, rtol=0, atol=4e-3 * max(t.abs().max().item() for t in expected))


def test_the_node_keeps_flash_attentions_generator_state(card):
    case = build("bert", Target("cpu"), dropout=0.0)
    for module in case.layer.modules():
        module.p = 0.5 if module is case.layer.attention.self.dropout else 0.0
    first_use_and_race = test_node.results(case, 1, torch.float16)
    # The stand-in's seed is the generator's next draw, which the node's own would come before.
    with mock.patch("torch.randint", return_value=torch.tensor([7, 7])):
        ours = test_node.results(case, 1, torch.float16)
        with test_node.composed():
            expected = test_node.results(case, 0, torch.float16)
    assert_close(ours, expected, rtol=0, atol=4e-3 * max(t.abs().max().item() for t in expected))
    assert not torch.equal(ours[0], first_use_and_race[0])


def test_a_recording_serves_only_batches_within_its_bound(card):
    """Both have 12 tokens and a mean length of 4. Three more rows lie outside every sequence."""
    case = build("bert", Target("cpu"), dropout=0.0)
    x = Target("cpu").randn(15, case.inputs[0].shape[1])
    for offsets in ([0, 4, 8, 12], [0, 10, 11, 12]):
        offsets = torch.tensor(offsets, dtype=torch.int32)
        layout = Layout.flattened(offsets, int(offsets.diff().max()))
        batch = case._replace(inputs=[x], call=lambda m, x, layout=layout: m(x, layout, None))
        results = test_node.results(batch, 1, torch.float16)
        with choice.kernels_first():
            assert_close(results, test_node.results(batch, 1, torch.float16), rtol=0.02, atol=0.05)


def test_dropout_on_a_v100_leaves_the_node(card):
    card.architecture = V100
    with ff.trace() as made:
        test_node.results(build("bert", Target("cpu")), 0, torch.float16)
    assert (made[0].op, made[0].backend) == ("packed_attention", "sdpa")
