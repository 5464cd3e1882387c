"""Compiles kernels for a card that need not be present.

The ordinary launch code runs on tensors with no memory, so what lands in Triton's cache is exactly
what a real call will ask for.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from fastformer.backends import lengths, reference
from fastformer.backends.reference import attention
from fastformer.backends.triton import TritonBackend
from fastformer.backends.triton.launch import INTERPRETED, Card, Launch, registers_and_spills

_DTYPES = (torch.float16, torch.bfloat16)
_HEAD_SIZES = (64, 128)
_ATTENTION_FEATURES = (("mask", "dropout"), ("packed", "dropout"), ("mask", "bias", "dropout"))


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
    """Features are those of a request. "mask" is padding, "full_mask" varies by pair, "bias" is
    learned and shared by the batch, and "short" takes the small tiles.
    """
    batch, heads = 2, 4
    if "short" in features:
        length = min(length, lengths.SHORT)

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


def _row_workload(op: str, dtype: torch.dtype) -> Workload:
    """The op's file gives a `usual_request`, and can `rehearse` its plan on empty tensors."""
    file = importlib.import_module(f"{__package__}.{reference.file_of(op)}")
    request = file.usual_request(_META, dtype)
    features = tuple(feature for feature in request.kind().features if feature != "block")
    return Workload(
        op, dtype, None, features, lambda card: file.rehearse(_plan(card, request), _empty)
    )


def usual_workloads() -> Iterator[Workload]:
    for dtype in _DTYPES:
        for head_size in _HEAD_SIZES:
            for features in _ATTENTION_FEATURES:
                yield attention_workload(dtype, head_size, features)
                yield attention_workload(dtype, head_size, (*features, "short"))
        yield from (_row_workload(op, dtype) for op in reference.ops() if op != "attention")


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
