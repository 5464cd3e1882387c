"""Attention on the CUDA kernels: buffers, grids and launches. Nothing here reads a tensor."""

import math
from itertools import product

import torch
from torch import Tensor

from fastformer.backends import torch_cuda
from fastformer.backends.cuda import attention_variants as variants
from fastformer.backends.cuda import tiles
from fastformer.backends.cuda.attention_params import (
    MAX_ROWS,
    MAX_STRIDE_BYTES,
    BackwardParams,
    ForwardParams,
    Grid,
    Problem,
    Rows,
    RowTermsParams,
    Side,
    byte_strides,
    describe,
    pairs,
    rows,
)
from fastformer.backends.cuda.launch import architecture, ceil_div, launch, pointer
from fastformer.backends.cuda.variant import Variant
from fastformer.backends.interface import Request
from fastformer.backends.problems import AttentionProblem, is_packed

_VECTOR_BYTES = 16
# A deterministic backward pass keeps a copy of dQ for each block that shares a head. It makes
# enough copies to fill a card with blocks, up to a limit that keeps memory linear in length.
_WANTED_BLOCKS = 256
_MAX_SPLITS = 16


def forward(
    problem: AttentionProblem, out: Tensor, remainder: Tensor | None, stats: Tensor
) -> None:
    if not out.numel():
        return
    p, row = _with_aligned_inputs(problem), _tiles(problem)
    described = describe(p)
    results = [out] if remainder is None else [out, remainder]
    targets = _aligned_targets(results)
    grid = Grid(_slots(described, described.queries, row.forward.queries), p.query.shape[1])
    params = ForwardParams(described, grid, *map(rows, targets), stats=rows(stats))
    variant = variants.tiled("forward", out.dtype, row.head_size, row.forward, described.plain)
    launch(variant, out.device, (grid.tiles * grid.heads * _batch(p),), params)
    _copy_back(results, targets)


def backward(
    problem: AttentionProblem,
    out: Tensor,
    remainder: Tensor | None,
    stats: Tensor,
    grad_out: Tensor,
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad_bias: Tensor | None,
) -> None:
    if not (out.numel() and grad_value.numel()):
        for grad in (grad_query, grad_key, grad_value):
            grad.zero_()
        return
    p, row = _with_aligned_inputs(problem), _tiles(problem)
    described, tile, grad_out = describe(p), row.backward, _aligned(grad_out)
    row_terms = _row_terms(out, remainder, stats, grad_out, described.keep_scale)

    ordered = torch.are_deterministic_algorithms_enabled()
    batch, key_heads = _batch(p), p.key.shape[1]
    slots = _slots(described, described.keys, tile.keys)
    copies = 1
    if ordered:
        longest = ceil_div(described.keys.rows, tile.keys)
        copies = min(ceil_div(_WANTED_BLOCKS, batch * key_heads), _MAX_SPLITS, longest)
        slots = slots if is_packed(p) else copies
    query_sums = _query_sums(grad_query, p.query.shape[-1], copies)
    bias_sums = _bias_sums(grad_bias, tile.queries)
    targets = _aligned_targets([grad_key, grad_value])
    params = BackwardParams(
        problem=described,
        grad_out=rows(grad_out),
        row_terms=rows(row_terms),
        grad_query=rows(query_sums if query_sums is grad_query else query_sums[0]),
        grad_key=rows(targets[0]),
        grad_value=rows(targets[1]),
        grad_bias=pairs(bias_sums),
        bias_row_mask=-1 if bias_sums is grad_bias else tile.queries - 1,
        splits=copies if ordered else MAX_ROWS // tile.keys,
        split_stride=byte_strides(query_sums)[0] if copies > 1 else 0,
    )

    # Blocks that add to the same part of a broadcast bias get an order by running in turn.
    batch_step, head_step = batch, key_heads
    if ordered and grad_bias is not None:
        batch_step, head_step = grad_bias.shape[0], min(grad_bias.shape[1], key_heads)
    variant = variants.tiled("backward", out.dtype, row.head_size, tile, described.plain)
    for first_batch, first_head in product(
        range(0, batch, batch_step), range(0, key_heads, head_step)
    ):
        params.grid = Grid(slots, head_step, first_head, first_batch)
        launch(variant, out.device, (slots * head_step * batch_step,), params)

    _copy_back([grad_key, grad_value], targets)
    if query_sums is not grad_query:
        _copy_back([grad_query], [query_sums.sum(0) if copies > 1 else query_sums[0]])
    if bias_sums is not None and bias_sums is not grad_bias:
        torch.sum(bias_sums, 2, keepdim=True, out=grad_bias)


def deferral(request: Request, architecture: int) -> str | None:
    """Torch gets the calls for which it has tensor cores and these kernels only FMAs."""
    if tiles.choose(architecture, request.dtype, request.head_size).forward.product == "mma":
        return None
    if not torch_cuda.has_tensor_core_kernel(request, architecture):
        return None
    return (
        f"on sm_{architecture} torch uses tensor cores for this call, and the CUDA kernels do not"
    )


def usual_variants(architecture: int) -> list[Variant]:
    """bf16 and head sizes above 128 are compiled when they are first used."""
    found = []
    for dtype in (torch.float32, torch.float16):
        for head_size in (32, 64, 128):
            found += variants.of_row(tiles.choose(architecture, dtype, head_size), dtype)
        found.append(variants.row_terms(dtype))
    return found


def _tiles(p: AttentionProblem) -> tiles.Row:
    head_size = max(p.query.shape[-1], p.value.shape[-1])
    return tiles.choose(architecture(p.query.device), p.query.dtype, head_size)


def _batch(p: AttentionProblem) -> int:
    return 1 if is_packed(p) else p.query.shape[0]


def _slots(problem: Problem, side: Side, tile_rows: int) -> int:
    """The blocks of one head, as `find_work` in sequence.cuh counts them."""
    if side.offsets:
        return side.rows // tile_rows + problem.sequences + 2
    return ceil_div(side.rows, tile_rows)


def _row_terms(
    out: Tensor, remainder: Tensor | None, stats: Tensor, grad_out: Tensor, keep_scale: float
) -> Tensor:
    def in_order(tensor: Tensor | None) -> Rows:
        return rows(tensor if tensor is None or tensor.dim() == 4 else tensor[None])

    out, remainder = _aligned(out), None if remainder is None else _aligned(remainder)
    terms = stats.new_empty((*stats.shape[:-1], 4))
    count, variant = math.prod(stats.shape[:-1]), variants.row_terms(out.dtype)
    params = RowTermsParams(
        in_order(out),
        in_order(remainder),
        in_order(grad_out),
        pointer(stats),
        pointer(terms),
        count,
        *out.shape[-3:],
        keep_scale,
    )
    blocks = ceil_div(count * variants.ROW_TERMS_LANES, variant.threads)
    launch(variant, out.device, (blocks,), params)
    return terms


def _query_sums(grad_query: Tensor, width: int, copies: int) -> Tensor:
    """The zeroed fp32 that blocks add to: the gradient itself, or [copies, ..., width]."""
    if copies == 1 and _is_aligned(grad_query):
        if grad_query.dtype == torch.float32:
            return grad_query.zero_()
        return torch.zeros_like(grad_query, dtype=torch.float32)[None]
    return grad_query.new_zeros((copies, *grad_query.shape[:-1], width), dtype=torch.float32)


def _bias_sums(grad_bias: Tensor | None, tile_queries: int) -> Tensor | None:
    """A per-key bias gets a row for each row of the tile, so that no two threads share a sum."""
    if grad_bias is None or grad_bias.shape[2] > 1:
        return grad_bias
    batch, heads, _, keys = grad_bias.shape
    return grad_bias.new_zeros((batch, heads, tile_queries, keys))


def _is_aligned(tensor: Tensor) -> bool:
    """Whether every row is made of whole, aligned vectors: the kernels have no slower path."""
    *strides, step = byte_strides(tensor)
    spans = (*strides, tensor.shape[-1] * tensor.element_size())
    whole = math.gcd(tensor.data_ptr(), *spans) % _VECTOR_BYTES == 0
    return whole and step == tensor.element_size() and max(spans) < MAX_STRIDE_BYTES


def _aligned_shape(tensor: Tensor) -> tuple[int, ...]:
    *sizes, width = tensor.shape
    return (*sizes, width + -width % (_VECTOR_BYTES // tensor.element_size()))


def _aligned_copy(tensor: Tensor) -> Tensor:
    shape, width = _aligned_shape(tensor), tensor.shape[-1]
    copy = tensor.new_empty(shape) if shape[-1] == width else tensor.new_zeros(shape)
    copy[..., :width].copy_(tensor)
    return copy


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else _aligned_copy(tensor)


def _with_aligned_inputs(p: AttentionProblem) -> AttentionProblem:
    mask = p.mask
    if mask is not None and (mask.shape[2] == 1 or mask.stride(2) == 0):
        mask = mask[:, :, :1].expand(-1, -1, -1, p.key.shape[2])
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
    query, key, value = _aligned(p.query), _aligned(p.key), _aligned(p.value)
    return p._replace(query=query, key=key, value=value, mask=mask)


def _aligned_targets(results: list[Tensor]) -> list[Tensor]:
    return [t if _is_aligned(t) else t.new_empty(_aligned_shape(t)) for t in results]


def _copy_back(results: list[Tensor], targets: list[Tensor]) -> None:
    for result, target in zip(results, targets, strict=True):
        if target is not result:
            result.copy_(target[..., : result.shape[-1]])
