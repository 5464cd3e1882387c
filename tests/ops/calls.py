"""Inputs for each op, and its check against the oracle, with or without dropout.

A dropout mask is a function of the seed and the position alone. So a call on inputs that lay the
mask bare recovers it, and the oracle then uses that mask to judge a call on real inputs.
"""

from functools import partial

import pytest
import torch

import fastformer as ff
from fastformer.backends.reference import attention, feed_forward
from tests import oracle
from tests.accuracy import check, reseed


def cases(table, core=(), large=()):
    """Parameters named by the keys of `table`, with markers on those listed."""
    assert {*core, *large} <= set(table)
    marked = ((pytest.mark.core, core), (pytest.mark.large, large))
    return [
        pytest.param(value, id=name, marks=[mark for mark, names in marked if name in names])
        for name, value in table.items()
    ]


def qkv(backend, batch=2, heads=2, queries=70, keys=None, size=64, **options):
    key_heads, value_size = options.pop("key_heads", heads), options.pop("value_size", size)
    keys = queries if keys is None else keys
    return (
        backend.randn(batch, heads, queries, size, **options),
        backend.randn(batch, key_heads, keys, size, **options),
        backend.randn(batch, key_heads, keys, value_size, **options),
    )


def packed_qkv(backend, queries, keys=None, **options):
    tensors = qkv(backend, 1, queries=queries, keys=keys, **options)
    rows = [tensor.detach()[0].transpose(0, 1).contiguous() for tensor in tensors]
    return [tensor.requires_grad_(options.get("grad", True)) for tensor in rows]


def offsets(backend, lengths, dtype=torch.int32):
    return backend.tensor([0, *lengths]).cumsum(0).to(dtype)


def slopes(backend, heads):
    return backend.tensor([2 ** (-8 * (head + 1) / heads) for head in range(heads)])


def layer_norm_inputs(backend, *shape, **options):
    x, residual = backend.randn(*shape, **options), backend.randn(*shape, **options)
    weight = backend.randn(shape[-1], mean=1, std=0.3, **options)
    return x, residual, weight, backend.randn(shape[-1], **options)


def feed_forward_inputs(backend, rows=(37,), width=24, hidden=75, outputs=20, **options):
    return (
        backend.randn(*rows, width, **options),
        backend.randn(hidden, width, std=0.25, **options),
        backend.randn(hidden, std=0.5, **options),
        backend.randn(outputs, hidden, std=0.2, **options),
        backend.randn(outputs, **options),
    )


def gated_inputs(backend, rows=(37,), width=24, hidden=75, outputs=20, **options):
    x, w_gate, _, w_down, _ = feed_forward_inputs(backend, rows, width, hidden, outputs, **options)
    return x, w_gate, backend.randn(hidden, width, std=0.2, **options), w_down


def rotary_inputs(backend, shape=(2, 3, 9, 64), angles=(9, 32), learned=False, **options):
    x, angles = backend.randn(*shape, **options), backend.randn(*angles, std=3, grad=False)
    return x, *(t.to(x.dtype).requires_grad_(learned) for t in (angles.cos(), angles.sin()))


def loss_inputs(backend, rows=(19,), width=24, classes=131, **options):
    input = backend.randn(*rows, width, **options)
    linear_weight = backend.randn(classes, width, std=0.3, **options)
    return input, linear_weight, backend.randint(classes, *rows)


@torch.no_grad()
def attention_keep(query, key, value, *cu_seqlens, dropout_p):
    """[B, H, Lq, Lk], or packed [H, Tq, Tk]: equal scores, and columns of the identity for V."""
    packed = query.dim() == 3
    function = ff.packed_attention if packed else ff.attention
    keys, size = key.shape[0 if packed else 2], value.shape[-1]
    identity = torch.eye(keys, keys + size, dtype=value.dtype, device=value.device)
    pieces = []
    for start in range(0, max(keys, 1), size):
        columns = identity[:, start : start + size]
        probe = (columns[:, None] if packed else columns).expand(value.shape).contiguous()
        reseed()
        zeros = query.new_zeros(query.shape), key.new_zeros(key.shape)
        pieces.append(function(*zeros, probe, *cu_seqlens, dropout_p=dropout_p) != 0)
    keep = torch.cat(pieces, -1)[..., :keys]
    return keep.transpose(0, 1) if packed else keep


@torch.no_grad()
def layer_norm_keep(x, *_, dropout_p):
    reseed()
    ones = x.new_ones(x.shape)
    return ff.add_layer_norm(ones, None, None, None, dropout_p=dropout_p, return_sum=True)[1] != 0


@torch.no_grad()
def feed_forward_keep(x, w1, *_, dropout_p):
    reseed()
    ones = w1.new_ones(len(w1))
    return ff.feed_forward(x, w1 * 0, ones, ones.diag(), None, dropout_p=dropout_p) != 0


@torch.no_grad()
def rms_norm_keep(x, *_, dropout_p):
    reseed()
    ones = x.new_ones(x.shape)
    return ff.add_rms_norm(ones, None, None, dropout_p=dropout_p, return_sum=True)[1] != 0


@torch.no_grad()
def gated_keep(x, w_gate, *_, dropout_p):
    reseed()
    x, ones = x.new_ones(*x.shape[:-1], 1), w_gate.new_ones(len(w_gate), 1)
    return ff.gated_feed_forward(x, ones, ones, ones[:, 0].diag(), dropout_p=dropout_p) != 0


def _check(name, recover_keep, *args, through=lambda function: function, **options):
    """`through` wraps the op, in torch.compile for instance."""
    formula = getattr(oracle, name)
    if 0 < options.get("dropout_p", 0) < 1:
        formula = partial(formula, keep=recover_keep(*args, dropout_p=options["dropout_p"]))
    return check(through(getattr(ff, name)), formula, *args, **options)


check_attention = partial(_check, "attention", attention_keep)
check_packed = partial(_check, "packed_attention", attention_keep)
check_drop_in = partial(_check, "scaled_dot_product_attention", attention_keep)
check_layer_norm = partial(_check, "add_layer_norm", layer_norm_keep)
check_feed_forward = partial(_check, "feed_forward", feed_forward_keep)
check_rms_norm = partial(_check, "add_rms_norm", rms_norm_keep)
check_gated = partial(_check, "gated_feed_forward", gated_keep)
check_rotary = partial(_check, "rotary", None)
check_loss = partial(_check, "linear_cross_entropy", None)


def activation_plan(kernels, matrix, name, dropout_p=0.0):
    request = feed_forward.Request(matrix.device, matrix.dtype, matrix.shape[1], name, dropout_p)
    return kernels.plan(request)


def packed_plan(kernels, query, key, value, offsets):
    """The plan and its inputs, for offsets that the op would refuse."""
    inputs = attention.Inputs(query, key, value, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    return kernels.plan(attention.Request.of(inputs, attention.Options())), inputs
