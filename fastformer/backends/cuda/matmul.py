"""Launches csrc/cuda/matmul, the fp16 matrix product for cards with double-rate `half2`."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_uint, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.backends import activations, plans
from fastformer.backends.cuda import cards
from fastformer.backends.cuda.launch import Kernel, ceil_div, multiprocessors, pointer
from fastformer.backends.cuda.variant import Variant

OP = "matmul"
ARCHITECTURE = 60  # sm_61 runs fp16 at 1/64 of its fp32 rate, and later cards have tensor cores
TILE, CHAINS = 128, (64, 32, 16)
MAX_SIZE = cards.MAX_GRID[1] * TILE  # of each axis
_THREADS, _RUN = 256, 8
_ACTIVATIONS = tuple(activations.FUNCTIONS)
_FUNCTIONS = ", ".join(name.title().replace("_", "") for name in _ACTIVATIONS)

# For each layout, the depth from which a chain may be used. Where partial sums grow steadily, the
# relative error goes as chain / sqrt(depth). Gradients, in which a few tokens outweigh all others,
# need shorter chains still.
_FORWARD = {64: 2048, 32: 512, 16: 128}
_LEAST_DEPTHS = {"nt": _FORWARD, "tt": _FORWARD, "nn": {32: 2048, 16: 128}, "tn": {16: 128}}

# Estimates for a P100, in the time that an SM takes for one depth of a tile: about 0.12 µs.
_BLOCK_COST = 32  # filling the pipeline, and the epilogue
_LAUNCH_COST = 40  # of the kernel that adds the splits
_PARTIAL_COST = 2.3  # writing a tile in fp32 and reading it back
_MOST_SPLITS = 16


class _Operand(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("data", "bias", "hidden")),
        ("stride", c_int64),
        *((name, c_uint) for name in ("rows", "columns")),
        *((name, c_int) for name in ("is_wide", "accumulates", "is_aligned", "activation")),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, _Operand) for name in ("a", "b")),
        ("out", _Output),
        *((name, c_uint) for name in ("depth", "split_depth", "chain")),
    )


class _AddSplitsParams(ctypes.Structure):
    _fields_ = (("out", _Output), ("partial", c_void_p), ("splits", c_uint))


class Activation(NamedTuple):
    name: str
    hidden: Tensor  # takes the activation of the result; has its strides, and may be it


class Schedule(NamedTuple):
    chain: int  # the most terms that are summed in fp16; 0 for none
    split_depth: int  # the terms that one block takes


def multiply(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    accumulate: bool = False,
    activation: Activation | None = None,
) -> None:
    """`Backend.matmul` for fp16 operands that are not empty."""
    (rows, depth), columns, device = a.shape, b.shape[1], a.device
    name = layout(a, b)
    # Rebound, so that any copies live until the launch.
    a = _aligned(a if name[0] == "n" else a.t())
    b = _aligned(b if name[1] == "n" else b.t())
    bias = bias if bias is None else bias.contiguous()
    result = _output(out, bias, accumulate, activation)

    chain, split_depth = schedule(name, rows, columns, depth, multiprocessors(device))
    operands = _Operand(a.data_ptr(), a.stride(0)), _Operand(b.data_ptr(), b.stride(0))
    params = _Params(*operands, result, depth, split_depth, chain)
    splits, runs = ceil_div(depth, split_depth), ceil_div(columns, _RUN)
    if splits > 1:
        partial = a.new_empty(splits, rows, runs * _RUN, dtype=torch.float32)
        params.out = _output(partial[0, :, :columns], None, False, None)
    _kernel(name, device).launch(params, ceil_div(columns, TILE), ceil_div(rows, TILE), splits)
    if splits > 1:
        blocks = ceil_div(rows * runs, _THREADS)
        _kernel(None, device).launch(_AddSplitsParams(result, partial.data_ptr(), splits), blocks)


def layout(a: Tensor, b: Tensor) -> str:
    """A letter for each: "n" if its rows are contiguous, and "t" if it is transposed."""
    return "".join("t" if each.stride(0) == 1 != each.stride(1) else "n" for each in (a, b))


def laid_out(name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The same values in this layout."""
    a, b = (
        each.contiguous() if letter == "n" else each.t().contiguous().t()
        for letter, each in zip(name, (a, b), strict=True)
    )
    return a, b


def noise(
    name: str, rows: int, columns: int, depth: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Operands to time."""
    a, b = (torch.randn(n, depth, dtype=torch.float16, device=device) for n in (rows, columns))
    return laid_out(name, a, b.t())


@functools.lru_cache(maxsize=4096)
def schedule(name: str, rows: int, columns: int, depth: int, multiprocessors: int) -> Schedule:
    """Splits the depth where that evens out the SMs' work by more than it costs."""
    tiles, chains = ceil_div(rows, TILE) * ceil_div(columns, TILE), ceil_div(depth, CHAINS[0])

    def cost(split_depth: int) -> float:
        splits = ceil_div(depth, split_depth)
        blocks = tiles * splits
        adding = _LAUNCH_COST + _PARTIAL_COST * blocks if splits > 1 else 0
        return ceil_div(blocks, multiprocessors) * (split_depth + _BLOCK_COST) + adding

    depths = (ceil_div(chains, splits) * CHAINS[0] for splits in range(1, _MOST_SPLITS + 1))
    return Schedule(_chain(name, rows * columns, depth), min(depths, key=cost))


def _chain(name: str, results: int, depth: int) -> int:
    """The longest that held the accuracy rule, for noise and for BERT's operands."""
    # The rule is relative to the largest result, which among few may be small by chance.
    if results < TILE * TILE:
        return 0
    return next((chain for chain, least in _LEAST_DEPTHS[name].items() if depth >= least), 0)


def _aligned(matrix: Tensor) -> Tensor:
    """With contiguous rows of whole 16-byte vectors: itself, or a copy filled up with zeros."""
    (rows, columns), (stride, step) = matrix.shape, matrix.stride()
    if step == 1 and not (columns % _RUN or stride % _RUN or matrix.data_ptr() % 16):
        return matrix
    copy = matrix.new_empty(rows, ceil_div(columns, _RUN) * _RUN)
    copy[:, :columns].copy_(matrix)
    if columns % _RUN:
        copy[:, columns:].zero_()
    return copy


def _output(
    out: Tensor, bias: Tensor | None, accumulate: bool, activation: Activation | None
) -> _Output:
    addresses = out.data_ptr(), pointer(bias), pointer(activation and activation.hidden)
    stride, is_wide = out.stride(0), out.dtype == torch.float32
    is_aligned = not any(each and each % 16 for each in (*addresses, stride * out.itemsize))
    place = _ACTIVATIONS.index(activation.name) if activation else 0
    return _Output(*addresses, stride, *out.shape, is_wide, accumulate, is_aligned, place)


_kernels: plans.Cache[Kernel] = plans.Cache()


def _kernel(name: str | None, device: torch.device) -> Kernel:
    """For a layout, or the one that adds splits."""
    key = name, device
    return _kernels.get(key) or _kernels.keep(key, Kernel(variant(name), device))


def usual_variants(architecture: int) -> Iterator[Variant]:
    """A layer's result, its input's gradient and its weight's."""
    if architecture == ARCHITECTURE:
        yield from map(variant, ("nt", "nn", "tn", None))


@functools.cache
def variant(name: str | None) -> Variant:
    common: Any = {"op": OP, "dtype": torch.float16, "head_size": None, "threads": _THREADS}
    source = "matmul/kernels.cuh"
    if name is None:
        return Variant(
            "matmul_add_splits", source, f"add_splits<{_FUNCTIONS}>", _AddSplitsParams, **common
        )
    a = "Transposer<2>" if name[0] == "n" else "Copier"
    b = "Copier" if name[1] == "n" else "Transposer<1>"
    return Variant(
        f"matmul_half2_{name}",
        source,
        f"multiply<matmul::{a}, matmul::{b}, {_FUNCTIONS}>",
        _Params,
        **common,
        shared_bytes=32 * 1024,
        min_blocks=2,
    )
