"""Launches csrc/cuda/rows/layer_norm.cuh."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_float, c_int, c_int64, c_void_p
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.cuda import rows
from fastformer.backends.cuda.launch import ceil_div
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.dropout import drop_threshold
from fastformer.backends.interface import Backend
from fastformer.backends.reference import layer_norm as contract

_MAX_WARPS = 16  # of a block
# Resident on an SM, which leaves a thread 80, 128 and 168 registers.
_FORWARD_WARPS, _BACKWARD_WARPS, _WIDE_WARPS = 24, 16, 12
# A backward pass that moves single elements needs more: 168 and 255.
_BY_ELEMENT_WARPS, _WIDE_BY_ELEMENT_WARPS = 12, 8
_FORWARD_TYPES = ("X", "Residual", "Weight", "Bias", "Out", "Total", "Copy")
_BACKWARD_TYPES = ("X", "Residual", "Weight", "GradOut", "GradTotal", "GradX", "GradResidual")


class _Inputs(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("x", "residual", "weight")),
        ("rows", c_int64),
        ("dropout", rows.RowDropout),
        ("stats", c_void_p),
        ("width", c_int),
        ("inverse_width", c_float),
        ("weight_offset", c_float),
    )


class _ForwardParams(ctypes.Structure):
    _fields_ = (
        ("inputs", _Inputs),
        *((name, c_void_p) for name in ("bias", "out", "total", "copy")),
        ("eps", c_float),
    )


class _BackwardParams(ctypes.Structure):
    _fields_ = (
        ("inputs", _Inputs),
        *((name, c_void_p) for name in ("grad_out", "grad_total", "grad_x", "grad_residual")),
        *((name, c_void_p) for name in ("weight_sums", "bias_sums", "x_sums")),
        ("summed", c_int),
    )


class Plan(contract.Plan):
    def __init__(self, backend: Backend, request: Any, weight_offset: float = 0.0) -> None:
        super().__init__(backend, request)
        device, width = request.device, request.width
        rows.check_width(width)
        dropout = rows.row_dropout(request.dropout_p)
        inputs = _Inputs(
            dropout=dropout, width=width, inverse_width=1 / width, weight_offset=weight_offset
        )
        self._forward_params = _ForwardParams(inputs, eps=request.eps)
        self._backward_params = _BackwardParams(inputs)
        self._forward = rows.Kernels(device, functools.partial(select, False, request))
        self._backward = rows.Kernels(device, functools.partial(select, True, request))
        self._sums = rows.ColumnSums(request.kind().op, device, width)
        self._width, self._draws = width, drop_threshold(request.dropout_p) > 0

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        out: Tensor | None,
        total: Tensor | None,
        stats: Tensor | None,
        copy: Tensor | None,
    ) -> None:
        kernel, addresses = self._forward.find(x, residual, weight, bias, out, total, copy)
        p = _ForwardParams.from_buffer_copy(self._forward_params)
        inputs = p.inputs
        inputs.x, inputs.residual, inputs.weight, p.bias, p.out, p.total, p.copy = addresses
        inputs.rows = count = x.numel() // self._width
        if stats is not None:
            inputs.stats = stats.data_ptr()
        if seed is not None and self._draws:
            inputs.dropout.seed = seed.data_ptr()
        kernel.launch(p, min(-(-count // rows.FEWEST_ROWS_IN_TURN), kernel.resident_blocks))

    def backward(
        self,
        x: Tensor | None,
        residual: Tensor | None,
        weight: Tensor | None,
        seed: Tensor | None,
        stats: Tensor | None,
        summed: bool,
        grad_out: Tensor | None,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        grad_residual: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        grad_x_sums: Tensor | None,
    ) -> None:
        incoming = grad_total if grad_out is None else grad_out
        assert incoming is not None
        kernel, addresses = self._backward.find(
            x, residual, weight, grad_out, grad_total, grad_x, grad_residual
        )
        p = _BackwardParams.from_buffer_copy(self._backward_params)
        inputs = p.inputs
        inputs.x, inputs.residual, inputs.weight = addresses[:3]
        p.grad_out, p.grad_total, p.grad_x, p.grad_residual = addresses[3:]
        inputs.rows = count = incoming.numel() // self._width
        p.summed = summed
        if stats is not None:
            stats = stats.clone() if stats.data_ptr() % 8 else stats  # a saved-tensor hook's doing
            inputs.stats = stats.data_ptr()
        if seed is not None and self._draws:
            inputs.dropout.seed = seed.data_ptr()

        blocks = min(-(-count // rows.FEWEST_ROWS_IN_TURN), kernel.resident_blocks)
        plane = blocks * self._width
        partial = incoming.new_empty(3 * plane, dtype=torch.float32)
        results: list[Tensor] = []
        sums = ("weight_sums", grad_weight), ("bias_sums", grad_bias), ("x_sums", grad_x_sums)
        for field, result in sums:
            if result is not None:
                setattr(p, field, partial.data_ptr() + 4 * plane * len(results))
                results.append(result)
        kernel.launch(p, blocks)
        if results:
            self._sums.run(partial, blocks, results)


def usual_variants(architecture: int) -> Iterator[Variant]:
    """A post-norm block of a base or large model, in one dtype and as autocast mixes it."""
    for dtype in rows.usual_dtypes(architecture):
        yield rows.column_sums_variant(contract.OP, dtype)
        for wide, width in product(dict.fromkeys((dtype, torch.float32)), (768, 1024)):
            request = contract.Request(torch.device("meta"), dtype, width, 0.1, 1e-5, True)
            copy = None if wide == dtype else dtype
            yield select(False, request, dtype, wide, wide, wide, wide, None, copy, True)
            yield select(True, request, dtype, wide, wide, wide, None, dtype, wide, True)


def select(is_backward: bool, request: Any, *facts: Any) -> Variant:
    """`facts` are dtypes in the order of the type names, and then whether all are aligned."""
    *dtypes, aligned = facts
    parameters = (2,) if is_backward else (2, 3)
    matrices = [d for index, d in enumerate(dtypes) if d is not None and index not in parameters]
    widest = max(matrices, key=lambda dtype: dtype.itemsize)
    # An absent tensor makes no variant of its own.
    filled = tuple(widest if dtype is None else dtype for dtype in dtypes)
    extra = request.in_block if is_backward else dtypes[-1] is not None
    spans = min(ceil_div(request.width, rows.SPAN_WIDTH), _MAX_WARPS + 1)
    run = rows.run_length(widest, request.width, aligned)
    return _variant(is_backward, filled, extra, run, spans, request.kind().op)


@functools.cache
def _variant(
    is_backward: bool,
    dtypes: tuple[torch.dtype, ...],
    extra: bool,
    run: int,
    spans: int,
    op: str = contract.OP,
) -> Variant:
    direction = "backward" if is_backward else "forward"
    by_element = is_backward and run == 1
    is_wide = spans > (_BY_ELEMENT_WARPS if by_element else _MAX_WARPS)
    if by_element:
        resident = _WIDE_BY_ELEMENT_WARPS if is_wide else _BY_ELEMENT_WARPS
    elif is_wide:
        resident = _WIDE_WARPS
    else:
        resident = _BACKWARD_WARPS if is_backward or run == 1 else _FORWARD_WARPS
    warps = resident if is_wide else spans
    names = zip(_BACKWARD_TYPES if is_backward else _FORWARD_TYPES, dtypes, strict=True)
    members = [f"using {name} = {ELEMENT_TYPES[dtype]};" for name, dtype in names]
    members.append(f"static constexpr int kRun = {run};")
    members.append(f"static constexpr bool kWide = {is_wide:d}, kExtra = {extra:d};")
    members.append(f"static constexpr bool kCentred = {op == contract.OP:d};")
    function = f"{op.removeprefix('add_')}_{direction}"
    tags = "_".join(dict.fromkeys(rows.TAGS[dtype] for dtype in dtypes))
    return Variant(
        name=f"{function}_{tags}_run{run}_{'wide' if is_wide else spans * rows.SPAN_WIDTH}",
        source="rows/layer_norm.cuh",
        instantiation=f"layer_norm_{direction}<Config>",
        params=_BackwardParams if is_backward else _ForwardParams,
        op=op,
        dtype=dtypes[0],
        head_size=None,
        threads=warps * rows.WARP_SIZE,
        shared_bytes=rows.REDUCTION_BYTES,
        min_blocks=min(16, resident // warps),  # Turing holds no more
        definitions=f"struct Config {{ {' '.join(members)} }};",
    )
