"""A card for the choice between our kernels and torch's. Tensors stay on the CPU.

The CPU's kernels stand for ours. torch's packed kernels get CPU stand-ins under their real schemas
and derivatives. These refuse what torch's source refuses or mishandles, and leave NaN wherever the
real ones write nothing.
"""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from fastformer.backends import first_use, isolation, torch_cuda, tracing, verdicts
from fastformer.backends.cuda import cache
from tests import oracle


def _sequences(tensors, offsets, longest):
    query, key, _ = tensors
    for tensor in tensors:
        assert (tensor.dtype, tensor.stride(2)) == (query.dtype, 1)
        assert not any(step % 8 for step in (tensor.storage_offset(), *tensor.stride()[:2]))
    spans = []
    for each, bound, rows in zip(offsets, longest, (len(query), len(key)), strict=True):
        assert each.dtype == torch.int32
        assert each.is_contiguous()
        spans.append([slice(*pair) for pair in pairwise(each.tolist())])
        assert 1 < bound <= rows
        assert all(0 <= s.start <= s.stop <= min(rows, s.start + bound) for s in spans[-1])
    return [(q, k) for q, k in zip(*spans, strict=True) if q.stop > q.start and k.stop > k.start]


def _attend(tensors, spans, seed=0, dropout_p=0.0, **options):
    """In fp32, with a graph. Keeps the rows outside the spans out of it."""
    out, generator = torch.full(tensors[0].shape, torch.nan), torch.Generator().manual_seed(seed)
    for queries, keys in spans:
        rows = zip(tensors, (queries, keys, keys), strict=True)
        query, key, value = (t[span].float().transpose(0, 1)[None] for t, span in rows)
        keep = torch.rand(*query.shape[:3], key.shape[2], generator=generator) >= dropout_p
        heads = oracle.attention(query, key, value, dropout_p=dropout_p, keep=keep, **options)
        out[queries] = heads[0].transpose(0, 1)
    return out


def _differentiate(grad_out, tensors, spans, **options):
    def gradients():
        leaves = [t.detach().requires_grad_() for t in tensors]
        return torch.autograd.grad(_attend(leaves, spans, **options), leaves, grad_out.float())

    # A kernel runs below autograd, which a new thread does not.
    grads = isolation.run(grad_out.device, gradients, "differentiating")
    results = [torch.full(t.shape, torch.nan, dtype=t.dtype) for t in tensors]
    for queries, keys in spans:
        for result, grad, span in zip(results, grads, (queries, keys, keys), strict=True):
            result[span] = grad[span]
    return results


def _sums(*shape):
    """Stand for the rows' sums: the backward pass has to get just these back."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def _flash_options(p, causal, scale=None, window_size_left=None, window_size_right=None):
    window = window_size_left, window_size_right
    return {"dropout_p": p, "causal": causal, "scale": scale, "window": window}


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, **options):
    assert q.dtype != torch.float32
    spans = _sequences((q, k, v), (cu_q, cu_k), (max_q, max_k))
    seed = torch.randint(2**62, (2,)) if p else torch.tensor([0, 0])
    out = _attend((q, k, v), spans, int(seed[0]), **_flash_options(p, causal, **options))
    unused = torch.empty((), dtype=torch.uint64)
    return out.to(q.dtype), _sums(q.shape[1], len(q)), seed.view(torch.uint64), unused, q[:0] * 0


def _flash_backward(grad, q, k, v, out, sums, cu_q, cu_k, max_q, max_k, p, causal, state, _, **o):
    assert torch.equal(sums, _sums(q.shape[1], len(q)))
    assert (state.dtype, state.shape) == (torch.uint64, (2,))
    spans, seed = _sequences((q, k, v), (cu_q, cu_k), (max_q, max_k)), state.view(torch.int64)[0]
    options = _flash_options(p, causal, **o) | {"seed": int(seed) if p else 0}
    return tuple(_differentiate(grad, (q, k, v), spans, **options))


def _efficient_call(q, k, v, bias, cu_q, cu_k, max_q, max_k, p, mask):
    assert (len(q), bias, q.shape[2]) == (1, None, k.shape[2])
    assert p == 0, "with offsets, the two passes would draw different masks"
    tensors, sums = (q[0], k[0], v[0]), _sums(len(cu_q) - 1, q.shape[2], -(-max_q // 32) * 32)
    return (
        tensors,
        _sequences(tensors, (cu_q, cu_k), (max_q, max_k)),
        sums,
        {0: False, 2: True}[mask],
    )


def _efficient_forward(*arguments, scale):
    *arguments, wants_sums = arguments
    assert wants_sums
    tensors, spans, sums, causal = _efficient_call(*arguments)
    out = _attend(tensors, spans, causal=causal, scale=scale).to(tensors[0].dtype)
    return out[None].clone(), sums, torch.tensor(0), torch.tensor(0), *arguments[6:8]


def _efficient_backward(grad, q, k, v, bias, out, *others, scale):
    *extents, given_sums, p, _, _, mask, _ = others
    tensors, spans, sums, causal = _efficient_call(q, k, v, bias, *extents, p, mask)
    assert torch.equal(given_sums, sums)
    grads = _differentiate(grad[0], tensors, spans, causal=causal, scale=scale)
    return *[each[None].clone() for each in grads], None


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Set its `architecture`, and the `seconds` that each contender is said to take."""
    card = SimpleNamespace(architecture=80, name="Stand-in", races=0)
    card.seconds = {"torch": 1e-3, "fastformer": 2e-3}

    def measure(device, prepare):
        card.races += 1
        with torch.random.fork_rng([]), tracing.unrecorded():
            contenders = prepare()
            for run in contenders.values():
                run()
        return {name: card.seconds[name] for name in contenders}

    monkeypatch.setenv(cache.CACHE_DIR, str(tmp_path))
    monkeypatch.setattr(verdicts, "can_time", lambda device: True)
    monkeypatch.setattr(verdicts, "_setup", lambda device: card.name)
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts, "_measure", measure)
    monkeypatch.setattr(torch_cuda, "architecture", lambda device: card.architecture)
    monkeypatch.setattr(first_use, "_warned", set())
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
    library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
    yield card
    library._destroy()
