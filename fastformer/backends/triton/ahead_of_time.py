"""Compiles kernels for a card that need not be present.

The ordinary launch code runs on tensors with no memory, so what lands in Triton's cache is exactly
what a real call will ask for.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from fastformer.backends.reference import (
    attention,
    cross_entropy,
    feed_forward,
    gated_feed_forward,
    layer_norm,
    rms_norm,
    rotary,
)
from fastformer.backends.triton import TritonBackend
from fastformer.backends.triton.launch import INTERPRETED, Card, Launch, registers_and_spills

_DTYPES = (torch.float16, torch.bfloat16)
_HEAD_SIZES = (64, 128)
_ATTENTION_FEATURES = (("mask", "dropout"), ("packed", "dropout"), ("mask", "bias", "dropout"))
_WIDTH, _CLASSES = 768, 30522  # BERT-base
_LLAMA_WIDTH = 2048  # Llama 3.2 1B


class Workload(NamedTuple):
    op: str
    dtype: torch.dtype
    head_size: int | None
    features: tuple[str, ...]
    run: Callable[[Card], None]  # forward and backward


class Recorder(Card):
    """Keeps the launches instead of running them."""

    def __init__(self, architecture: int) -> None:
        super().__init__(architecture, processors=1)
        self.launches: list[Launch] = []

    def _run(self, launch: Launch) -> None:
        self.launches.append(launch)


_META = torch.device("meta")


def _plan(card: Card, request: Any) -> Any:
    backend: Any = TritonBackend()
    backend.card = lambda device: card
    return backend.plan(request)


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def attention_workload(
    dtype: torch.dtype, head_size: int, features: tuple[str, ...], length: int = 512
) -> Workload:
    """Features are those of a request. "mask" is padding, "full_mask" varies by pair, and "bias" is
    learned and shared by the batch.
    """
    batch, heads = 2, 4

    def given(feature: str, value: Any, otherwise: Any = None) -> Any:
        return value if feature in features else otherwise

    def rows(count: int) -> Tensor:
        shape = given("packed", (batch * length, count), (batch, count, length))
        return _empty(dtype, *shape, head_size)

    query, key = rows(heads), rows(given("grouped", 2, heads))
    padding = given("mask", _empty(torch.bool, batch, 1, 1, length))
    offsets = given("packed", _empty(torch.int32, batch + 1))
    inputs = attention.Inputs(
        query,
        key,
        key,
        given("full_mask", _empty(torch.bool, batch, 1, length, length), padding),
        given("bias", _empty(dtype, 1, heads, length, length)),
        given("alibi", _empty(torch.float32, heads)),
        offsets,
        offsets,
        given("dropout", _empty(torch.int64, 1)),
        relative_bias=given("relative", _empty(torch.float32, heads, 257)),
    )
    options = attention.Options(
        window_left=given("window", 64, -1),
        window_right=given("causal", 0, given("window", 64, -1)),
        softcap=given("softcap", 30.0, 0.0),
        dropout_p=given("dropout", 0.1, 0.0),
    )

    def run(card: Card) -> None:
        plan = _plan(card, attention.Request.of(inputs, options))
        outputs = attention.empty_outputs(query, key, keep_remainder=dtype != torch.float32)
        plan.forward(inputs, *outputs)
        grad_bias = None if inputs.bias is None else inputs.bias.float()
        plan.backward(inputs, *outputs, query, query, key, key, grad_bias, inputs.relative_bias)

    return Workload("attention", dtype, head_size, features, run)


def _layer_norm(dtype: torch.dtype, card: Card) -> None:
    """As under autocast, where the residual stream and the parameters stay in fp32."""
    x, stream = _empty(dtype, 64, _WIDTH), _empty(torch.float32, 64, _WIDTH)
    weight, stats = _empty(torch.float32, _WIDTH), _empty(torch.float32, 64, 2)
    plan = _plan(card, layer_norm.Request(_META, dtype, _WIDTH, 0.1, 1e-5, in_block=True))
    seed = _empty(torch.int64, 1)
    plan.forward(x, stream, weight, weight, seed, stream, None, stats, x)
    plan.backward(x, stream, weight, seed, stats, False, stream, None, x, stream, *[weight] * 3)


def _activation(dtype: torch.dtype, card: Card) -> None:
    wide, bias = _empty(dtype, 64, 4 * _WIDTH), _empty(torch.float32, 4 * _WIDTH)
    plan = _plan(card, feed_forward.Request(_META, dtype, 4 * _WIDTH, "gelu", 0.0))
    plan.forward(wide, None, wide)
    plan.backward(wide, None, wide, wide, bias)


def _rms_norm(dtype: torch.dtype, card: Card) -> None:
    x, weight = _empty(dtype, 64, _LLAMA_WIDTH), _empty(dtype, _LLAMA_WIDTH)
    stats = _empty(torch.float32, 64, 2)
    plan = _plan(card, rms_norm.Request(_META, dtype, _LLAMA_WIDTH, 0.0, 1e-6, in_block=True))
    plan.forward(x, x, weight, None, None, x, x, stats, None)
    plan.backward(x, None, weight, None, stats, True, x, x, x, None, weight, None, None)


def _gate(dtype: torch.dtype, card: Card) -> None:
    width = 4 * _LLAMA_WIDTH
    projected, hidden = _empty(dtype, 64, 2 * width), _empty(dtype, 64, width)
    plan = _plan(card, gated_feed_forward.Request(_META, dtype, width, "silu", 0.0))
    plan.forward(projected, None, hidden)
    plan.backward(projected, None, hidden, projected, hidden)


def _rotary(dtype: torch.dtype, card: Card) -> None:
    x, angles = _empty(dtype, 1, 64, 32, 64), _empty(dtype, 1, 64, 1, 32)
    _plan(card, rotary.Request(_META, dtype, 64, 32, False)).forward(x, angles, angles, x, False)


def _loss(dtype: torch.dtype, card: Card) -> None:
    logits, per_row = _empty(dtype, 64, _CLASSES), _empty(torch.float32, 64)
    plan = _plan(card, cross_entropy.Request(_META, dtype, _CLASSES, -100, 0.0))
    plan.forward(logits, _empty(torch.int64, 64), None, per_row, per_row)


def usual_workloads() -> Iterator[Workload]:
    for dtype in _DTYPES:
        for head_size in _HEAD_SIZES:
            for features in _ATTENTION_FEATURES:
                yield attention_workload(dtype, head_size, features)
        yield Workload("add_layer_norm", dtype, None, ("dropout",), partial(_layer_norm, dtype))
        yield Workload("feed_forward", dtype, None, ("gelu",), partial(_activation, dtype))
        yield Workload("add_rms_norm", dtype, None, ("rms",), partial(_rms_norm, dtype))
        yield Workload("gated_feed_forward", dtype, None, ("silu",), partial(_gate, dtype))
        yield Workload("rotary", dtype, None, (), partial(_rotary, dtype))
        yield Workload("linear_cross_entropy", dtype, None, (), partial(_loss, dtype))


def compile_workload(workload: Workload, architecture: int) -> list[Any]:
    """Triton's compiled kernel for each launch."""
    if INTERPRETED:
        raise RuntimeError("Triton compiles nothing while TRITON_INTERPRET=1 is set")
    card = Recorder(architecture)
    workload.run(card)
    return [card.binary(launch) for launch in card.launches]


def describe(workload: Workload, binary: Any) -> dict[str, Any]:
    registers, spills = registers_and_spills(binary)
    features = f"[{','.join(workload.features)}]" if workload.features else ""
    return {
        "kernel": f"triton_{binary.name}{features}",
        "op": workload.op,
        "dtype": str(workload.dtype).removeprefix("torch."),
        "head_size": workload.head_size,
        "registers": registers,
        "spill_bytes": spills,
        "shared_bytes": binary.metadata.shared,
    }


def compile_usual_variants(architecture: int) -> list[dict[str, Any]]:
    return [
        describe(workload, binary)
        for workload in tqdm(list(usual_workloads()), disable=None, leave=False)
        for binary in compile_workload(workload, architecture)
    ]
