"""One typical call of each op, for the promises that all ops make."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import fastformer as ff
from tests import layouts, oracle
from tests.ops import calls


class Example(NamedTuple):
    op: str
    call: Callable  # (the op, dropout_p, *inputs)
    inputs: Callable  # (backend, length, dtype=...); the first one has a gradient

    def function(self, dropout_p=0.0):
        return partial(self.call, getattr(ff, self.op), dropout_p)

    def formula(self):
        return partial(self.call, getattr(oracle, self.op), 0.0)


def _attention_inputs(backend, length=9, **options):
    query, key, value = calls.qkv(backend, 2, 4, length, length + 3, key_heads=2, **options)
    bias = backend.randn(4, length, length + 3, **options)
    return layouts.token_major(query), key, value, bias, backend.mask(2, 1, 1, length + 3)


def _packed_inputs(backend, length=9, **options):
    cu_seqlens = calls.offsets(backend, (2, length - 2))
    return *calls.packed_qkv(backend, length, **options), cu_seqlens


def _relative_inputs(backend, length=9, **options):
    return *_packed_inputs(backend, length, **options), backend.randn(2, 7, **options)


def _rotary_inputs(backend, length=9, **options):
    learned = options.get("grad", True)
    x, cos, sin = calls.rotary_inputs(backend, (2, 3, length, 40), (length, 16), learned, **options)
    return layouts.token_major(x), cos, sin


def _loss_inputs(backend, length=9, **options):
    input, linear_weight, target = calls.loss_inputs(backend, (length,), **options)
    target[1] = -100
    return input, linear_weight, backend.randn(len(linear_weight), **options), target


def _loss(reduction):
    def call(op, _, input, linear_weight, bias, target):
        options = {"reduction": reduction, "label_smoothing": 0.1}
        return op(input, linear_weight, target, linear_bias=bias, **options)

    return Example("linear_cross_entropy", call, _loss_inputs)


def _feed_forward(activation):
    return Example(
        "feed_forward",
        lambda op, p, *inputs: op(*inputs, activation=activation, dropout_p=p),
        lambda backend, length=9, **kw: calls.feed_forward_inputs(backend, (2, length), **kw),
    )


def _layer_norm(return_sum):
    return Example(
        "add_layer_norm",
        lambda op, p, *inputs: op(*inputs, dropout_p=p, return_sum=return_sum),
        lambda backend, length=9, **kw: calls.layer_norm_inputs(backend, 2, length, 100, **kw),
    )


EXAMPLES = {
    "drop-in": Example(
        "scaled_dot_product_attention",
        lambda op, p, *inputs: op(*inputs, dropout_p=p, is_causal=True),
        lambda backend, length=9, **kw: calls.qkv(backend, 2, 2, length, **kw),
    ),
    "attention": Example(
        "attention",
        lambda op, p, q, k, v, bias, mask: op(
            q, k, v, bias=bias, mask=mask, window=(5, 2), softcap=4.0, dropout_p=p
        ),
        _attention_inputs,
    ),
    "packed": Example(
        "packed_attention",
        lambda op, p, *inputs: op(*inputs, causal=True, dropout_p=p),
        _packed_inputs,
    ),
    "relative": Example(
        "packed_attention",
        lambda op, p, *inputs: op(*inputs[:4], relative_bias=inputs[4], dropout_p=p),
        _relative_inputs,
    ),
    "post-norm": _layer_norm(return_sum=False),
    "pre-norm": _layer_norm(return_sum=True),
    "relu": _feed_forward("relu"),
    "gelu": _feed_forward("gelu"),
    "rms-norm": Example(
        "add_rms_norm",
        lambda op, p, *inputs: op(*inputs, dropout_p=p, return_sum=True),
        lambda backend, length=9, **kw: calls.layer_norm_inputs(backend, 2, length, 100, **kw)[:3],
    ),
    "gated": Example(
        "gated_feed_forward",
        lambda op, p, *inputs: op(*inputs, dropout_p=p),
        lambda backend, length=9, **kw: calls.gated_inputs(backend, (2, length), **kw),
    ),
    "rotary": Example("rotary", lambda op, _, *inputs: op(*inputs), _rotary_inputs),
    "mean-loss": _loss("mean"),
    "row-losses": _loss("none"),
}

each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))


def total(outputs):
    """A scalar that weighs the elements of an op's results unequally."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum(torch.sin(out.float()).sum() for out in outputs)


def every_op(backend, dropout_p=0.0, length=9):
    """A function that makes each example's call and returns all the results, and its inputs."""
    groups = [example.inputs(backend, length) for example in EXAMPLES.values()]
    steps = [
        (e.function(dropout_p), len(g)) for e, g in zip(EXAMPLES.values(), groups, strict=True)
    ]

    def function(*inputs):
        results = ()
        for step, count in steps:
            outputs, inputs = step(*inputs[:count]), inputs[count:]
            results += outputs if isinstance(outputs, tuple) else (outputs,)
        return results

    return function, [tensor for group in groups for tensor in group]
