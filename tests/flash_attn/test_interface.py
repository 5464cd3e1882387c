"""The attention functions, against the formulas in flash-attn's documentation."""

import inspect
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastformer import flash_attn as fa
from tests.accuracy import check
from tests.flash_attn import formulas
from tests.targets import Target

randn = Target("cpu").randn
SLOPES = torch.linspace(0.1, 1.8, 18).view(3, 6)
OPTIONS = {
    "plain": {},
    "causal, scaled": {"causal": True, "softmax_scale": 0.7},
    "left window, capped": {"window_size": (1, -1), "softcap": 0.5},
    "right window": {"window_size": [-1, 0]},
    "shared slopes": {"window_size": (2, 1), "causal": True, "alibi_slopes": SLOPES[0]},
    "expanded slopes": {"alibi_slopes": SLOPES[1].expand(3, 6)},
    "own slopes": {"alibi_slopes": SLOPES, "softcap": 2.0},
    "own slopes, causal": {"alibi_slopes": SLOPES, "causal": True, "window_size": (3, -1)},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


@each_option
@pytest.mark.parametrize(("queries", "keys"), [(1, 4), (2, 5), (5, 2), (6, 6)])
def test_padded(queries, keys, options):
    q, k, v = randn(3, queries, 6, 8), randn(3, keys, 2, 8), randn(3, keys, 2, 8)
    (out,) = check(fa.flash_attn_func, formulas.attention, q, k, v, **options).outputs
    assert out.is_contiguous()


@each_option
@pytest.mark.parametrize(
    ("of_queries", "of_keys"),
    [((0, 2, 7, 9), (0, 5, 7, 11)), ((0, 0, 4, 9), (0, 3, 3, 11)), ((1, 3, 4, 7), (2, 3, 6, 9))],
    ids=["ragged", "empty sequences", "rows outside"],
)
def test_varlen(of_queries, of_keys, options):
    tensors = randn(9, 6, 8), randn(11, 2, 8), randn(11, 2, 8)
    sequences = offsets(*of_queries), offsets(*of_keys), torch.tensor(5), 8
    results = check(fa.flash_attn_varlen_func, formulas.varlen, *tensors, *sequences, **options)
    assert results.outputs[0].is_contiguous()


def test_half_precision_with_own_slopes(dtype):
    q, k, v = (randn(3, 5, 6, 8).detach().to(dtype).requires_grad_() for _ in range(3))
    check(fa.flash_attn_func, formulas.attention, q, k, v, alibi_slopes=SLOPES)


CU = offsets(0, 5, 10, 15)
STACKED = {  # from [3, 5, 3, H, D]
    fa.flash_attn_qkvpacked_func: lambda t: (t,),
    fa.flash_attn_kvpacked_func: lambda t: (t[:, :, 0], t[:, :, 1:]),
    fa.flash_attn_func: lambda t: t.unbind(2),
    fa.flash_attn_varlen_qkvpacked_func: lambda t: (t.flatten(0, 1), CU, 5),
    fa.flash_attn_varlen_kvpacked_func: lambda t: (
        *(part.flatten(0, 1) for part in (t[:, :, 0], t[:, :, 1:])),
        *(CU, CU, 5, 5),
    ),
    fa.flash_attn_varlen_func: lambda t: (*t.flatten(0, 1).unbind(1), CU, CU, 5, 5),
}
each_function = pytest.mark.parametrize("function", STACKED, ids=lambda f: f.__name__)


@each_function
def test_every_function_takes_the_options_by_position_and_name(function):
    qkv, options = randn(3, 5, 3, 6, 8), (0.7, True, (2, -1), 1.5, SLOPES)
    check(
        lambda qkv: function(*STACKED[function](qkv), 0.0, *options, True, False).view(3, 5, 6, 8),
        lambda qkv: formulas.attention(*qkv.unbind(2), *options),
        qkv,
    )
    names = " ".join(inspect.signature(function).parameters)
    assert (
        "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
        "return_attn_probs" in names
    )


@each_function
@pytest.mark.parametrize("slopes", [None, SLOPES], ids=["plain", "own slopes"])
def test_dropout_differs_between_sequences(function, slopes):
    qkv = torch.ones(3, 5, 3, 6, 8)
    slopes = None if slopes is None else slopes * 0
    out = function(*STACKED[function](qkv), 0.5, alibi_slopes=slopes).view(3, -1)
    assert not torch.equal(out[0], out[1])
    assert out.mean() == pytest.approx(1, abs=0.2)


@each_function
def test_own_slopes_need_no_tensor_of_scores(function):
    length, largest = 256, [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            largest.extend(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))
            return result

    qkv = randn(3, length, 3, 6, 2)
    arguments = [CU // 5 * length if a is CU else a for a in STACKED[function](qkv)]
    with Watch():
        function(*arguments, alibi_slopes=SLOPES).sum().backward()
    assert qkv.numel() <= max(largest) < length**2


@each_function
def test_what_is_not_supported_is_named(function):
    arguments = STACKED[function](randn(3, 5, 3, 6, 8))
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        function(*arguments, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"alibi_slopes must have shape \[6\] or \[3, 6\]"):
        function(*arguments, alibi_slopes=SLOPES[:2])
    with pytest.raises(ValueError, match=r"^(q|qkv) must be \[(batch|tokens), "):
        function(arguments[0][None], *arguments[1:])


def test_a_gpu_is_deterministic_only_by_torchs_switch():
    qkv = randn(1, 2, 3, 1, 8)
    on_a_gpu = mock.patch.object(torch.Tensor, "is_cuda", True)
    with on_a_gpu, pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
        fa.flash_attn_qkvpacked_func(qkv, deterministic=True)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"block_table": CU}, NotImplementedError, "block_table"),
        ({"window_size": (1,)}, ValueError, "window_size must be a pair"),
        ({"cu_seqlens_q": [0, 5, 10, 15]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": offsets(0, 9, 5, 15)}, ValueError, "cu_seqlens_q must not fall"),
        ({"cu_seqlens_k": offsets(0, 5, 9, 16)}, ValueError, r"cu_seqlens_k .* 0\.\.15"),
        ({"cu_seqlens_k": offsets(0, 15)}, ValueError, "cu_seqlens_k must have 4"),
    ],
)
def test_bad_varlen_calls(changes, error, cause):
    good = {"cu_seqlens_q": CU, "cu_seqlens_k": CU, "max_seqlen_q": 5, "max_seqlen_k": 5}
    with pytest.raises(error, match=cause):
        fa.flash_attn_varlen_func(*randn(3, 15, 6, 8), alibi_slopes=SLOPES, **good | changes)


def test_stacks_and_batches_of_the_wrong_size():
    with pytest.raises(ValueError, match=r"qkv must be \[batch, length, 3, heads, size\]"):
        fa.flash_attn_qkvpacked_func(randn(3, 5, 2, 6, 8))
    with pytest.raises(ValueError, match="batch sizes 3, 1 and 1"):
        fa.flash_attn_func(randn(3, 5, 6, 8), *randn(2, 1, 5, 6, 8), alibi_slopes=SLOPES)
    with pytest.raises(ValueError, match="heads"):
        fa.flash_attn_func(randn(3, 5, 6, 8), *randn(2, 3, 5, 4, 8), alibi_slopes=SLOPES)


@each_option
@pytest.mark.parametrize("added", [0, 2])
@pytest.mark.parametrize(
    "place",
    [
        {"cache_seqlens": 4},
        {"cache_seqlens": offsets(4, 0, 7)},
        {"cache_seqlens": offsets(4, 4, 4), "cache_batch_idx": offsets(1, 2, 3)},
        {
            "cache_seqlens": offsets(4, 3, 7),
            "cache_batch_idx": offsets(3, 0, 1),
            "cache_leftpad": offsets(0, 2, 1),
        },
    ],
    ids=["alike", "ragged", "shifted", "scattered"],
)
def test_the_cache_is_written_and_its_filled_part_read(place, added, options):
    q, caches, new = torch.randn(3, 2, 6, 8), torch.randn(2, 4, 9, 2, 8), torch.randn(2, 3, 2, 2, 8)
    before = caches.clone()
    out = fa.flash_attn_with_kvcache(q, *caches, *(new if added else ()), **place, **options)

    slopes = options.get("alibi_slopes", torch.zeros(6)).expand(3, 6)
    for i in range(3):
        row, start = (
            place.get("cache_batch_idx", range(3))[i],
            place.get("cache_leftpad", [0] * 3)[i],
        )
        end = torch.as_tensor(place["cache_seqlens"]).expand(3)[i]
        before[:, row, end : end + added] = new[:, i, :added]
        filled = before[:, row, start : end + added]
        expected = formulas.attention(q[i], *filled, **options | {"alibi_slopes": slopes[i]})
        assert_close(out[i], expected)
    assert torch.equal(caches, before)


def test_without_lengths_the_whole_cache_is_read():
    q, k, v = torch.randn(3, 2, 4, 2, 8)
    assert_close(fa.flash_attn_with_kvcache(q, k, v), formulas.attention(q, k, v))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"rotary_cos": CU, "rotary_sin": CU}, NotImplementedError, "rotary_cos"),
        ({"block_table": CU}, NotImplementedError, "block_table"),
        ({"return_softmax_lse": True}, NotImplementedError, "return_softmax_lse"),
        ({"cache_seqlens": None}, ValueError, "all of k, v and cache_seqlens"),
        ({"cache_seqlens": offsets(0, 4)}, ValueError, "do not fit .* length 4"),
        ({"cache_seqlens": offsets(1)}, ValueError, r"cache_seqlens must have shape \[2\]"),
        ({"cache_batch_idx": offsets(0, 2)}, IndexError, "no row 2"),
        ({"v": torch.ones(1, 1, 2, 8)}, ValueError, r"v must have shape \[2, 1, 2, 8\]"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(changes, error, cause):
    caches, new = torch.zeros(2, 2, 4, 2, 8), torch.ones(2, 1, 2, 8)
    with pytest.raises(error, match=cause):
        fa.flash_attn_with_kvcache(
            new, *caches, **{"k": new, "v": new, "cache_seqlens": 1} | changes
        )
    assert not caches.any()


@pytest.mark.parametrize("function", [fa.flash_attn_qkvpacked_func, fa.flash_attn_varlen_func])
def test_a_call_compiles_as_one_graph(function):
    arguments = STACKED[function](torch.randn(3, 5, 3, 6, 8))
    options = {"causal": True, "alibi_slopes": SLOPES[0]}
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    assert_close(compiled(*arguments, **options), function(*arguments, **options))
