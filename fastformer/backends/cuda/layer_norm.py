"""Launches csrc/cuda/rows/layer_norm.cuh."""

import ctypes
import functools
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from fastformer.backends.cuda import rows
from fastformer.backends.cuda.launch import ceil_div, launch, multiprocessors, pointer
from fastformer.backends.cuda.variant import ELEMENT_TYPES, Variant
from fastformer.backends.problems import LayerNormProblem

_OP = "add_layer_norm"
_MAX_WARPS = 16  # of a block
# Resident on an SM, which leaves a thread 80, 128 and 168 registers.
_FORWARD_WARPS, _BACKWARD_WARPS, _WIDE_WARPS = 24, 16, 12
_FORWARD_TYPES = ("Out", "X", "Residual", "Weight", "Bias")
_BACKWARD_TYPES = ("GradOut", "X", "Residual", "Weight", "GradTotal", "GradX", "GradResidual")


class _Inputs(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("x", "residual", "weight")),
        ("rows", c_int64),
        ("dropout", rows.RowDropout),
        ("stats", c_void_p),
        ("width", c_int),
        ("inverse_width", c_float),
    )


class _ForwardParams(ctypes.Structure):
    _fields_ = (
        ("in", _Inputs),
        *((name, c_void_p) for name in ("bias", "out", "total")),
        ("eps", c_float),
    )


class _BackwardParams(ctypes.Structure):
    _fields_ = (
        ("in", _Inputs),
        *((name, c_void_p) for name in ("grad_out", "grad_total")),
        *((name, c_void_p) for name in ("grad_x", "grad_residual", "weight_sums", "bias_sums")),
        ("summed", c_int),
    )


def forward(problem: LayerNormProblem, out: Tensor, total: Tensor | None, stats: Tensor) -> None:
    p = _dense(problem)
    count, width = rows.checked_shape(p.x)
    variant = _select(False, width, out, p.x, p.residual, p.weight, p.bias)
    params = _ForwardParams(_inputs(p, stats), pointer(p.bias), pointer(out), pointer(total), p.eps)
    launch(variant, out.device, (_blocks(variant, count, out.device),), params)


def backward(
    problem: LayerNormProblem,
    stats: Tensor,
    grad_out: Tensor,
    grad_total: Tensor | None,
    grad_x: Tensor | None,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    p, device, grad_out = _dense(problem), stats.device, grad_out.contiguous()
    grad_total = None if grad_total is None else grad_total.contiguous()
    count, width = rows.checked_shape(p.x)
    variant = _select(
        True, width, grad_out, p.x, p.residual, p.weight, grad_total, grad_x, grad_residual
    )
    blocks = _blocks(variant, count, device)
    summed = [grad for grad in (grad_weight, grad_bias) if grad is not None]
    partial = stats.new_empty((len(summed), blocks, width))
    params = _BackwardParams(
        _inputs(p, stats),
        pointer(grad_out),
        pointer(grad_total),
        pointer(grad_x),
        pointer(grad_residual),
        None if grad_weight is None else pointer(partial),
        None if grad_bias is None else pointer(partial[-1]),
        p.summed,
    )
    launch(variant, device, (blocks,), params)
    if summed:
        rows.sum_columns(_OP, partial, summed)


def usual_variants(dtype: torch.dtype) -> list[Variant]:
    """The widths of base and large models, in one dtype and as autocast mixes it with fp32."""
    variants = [rows.column_sums_variant(_OP, dtype, dtype)]
    for wide in dict.fromkeys((dtype, torch.float32)):
        run = 16 // wide.itemsize
        for spans in (3, 4):
            variants.append(_variant(False, (wide, dtype, wide, wide, wide), run, spans))
            variants.append(_variant(True, (wide, dtype, *[wide] * 3, dtype, wide), run, spans))
    return variants


def _blocks(variant: Variant, count: int, device: torch.device) -> int:
    resident = variant.min_blocks * multiprocessors(device)
    return min(ceil_div(count, rows.FEWEST_ROWS_IN_TURN), resident)


def _dense(p: LayerNormProblem) -> LayerNormProblem:
    """Rows with gaps between them are rare, and on Pascal each stride is a dear 64-bit product."""
    if p.x.is_contiguous() and (p.residual is None or p.residual.is_contiguous()):
        return p
    residual = None if p.residual is None else p.residual.contiguous()
    return p._replace(x=p.x.contiguous(), residual=residual)


def _inputs(p: LayerNormProblem, stats: Tensor) -> _Inputs:
    count, width = p.x.shape
    return _Inputs(
        pointer(p.x),
        pointer(p.residual),
        pointer(p.weight),
        count,
        rows.row_dropout(p.seed, p.dropout_p),
        pointer(stats),
        width,
        1 / width,
    )


def _select(is_backward: bool, width: int, first: Tensor, *others: Tensor | None) -> Variant:
    """Tensors come in the order of the type names. An absent one makes no variant of its own."""
    dtype = first.dtype
    dtypes = (dtype, *[dtype if tensor is None else tensor.dtype for tensor in others])
    spans = min(ceil_div(width, rows.SPAN_WIDTH), _MAX_WARPS + 1)
    return _variant(is_backward, dtypes, rows.run_length(dtype, width, first, *others), spans)


@functools.cache
def _variant(is_backward: bool, dtypes: tuple[torch.dtype, ...], run: int, spans: int) -> Variant:
    function = "layer_norm_backward" if is_backward else "layer_norm_forward"
    is_wide = spans > _MAX_WARPS
    warps = _WIDE_WARPS if is_wide else spans
    resident = _BACKWARD_WARPS if is_backward or is_wide or run == 1 else _FORWARD_WARPS
    names = zip(_BACKWARD_TYPES if is_backward else _FORWARD_TYPES, dtypes, strict=True)
    members = [f"using {name} = {ELEMENT_TYPES[dtype]};" for name, dtype in names]
    members.append(f"static constexpr int kRun = {run};")
    members.append(f"static constexpr bool kWide = {str(is_wide).lower()};")
    tags = "_".join(dict.fromkeys(rows.TAGS[dtype] for dtype in dtypes))
    return Variant(
        name=f"{function}_{tags}_run{run}_{'wide' if is_wide else spans * rows.SPAN_WIDTH}",
        source="rows/layer_norm.cuh",
        instantiation=f"{function}<Config>",
        params=_BackwardParams if is_backward else _ForwardParams,
        op=_OP,
        dtype=dtypes[1],
        head_size=None,
        threads=warps * rows.WARP_SIZE,
        shared_bytes=rows.REDUCTION_BYTES,
        min_blocks=min(16, resident // warps),  # Turing holds no more
        definitions=f"struct Config {{ {' '.join(members)} }};",
    )
