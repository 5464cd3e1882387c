"""Attention on the CUDA kernels: buffers, grids and launches. Nothing here reads a tensor."""

import functools
import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import lengths, torch_cuda
from fastformer.backends.cuda import attention_variants as variants
from fastformer.backends.cuda import nvrtc, tiles
from fastformer.backends.cuda.attention_params import (
    MAX_STRIDE_BYTES,
    VECTOR_BYTES,
    BackwardParams,
    ForwardParams,
    Grid,
    Problem,
    RelativeGradient,
    Rows,
    RowTermsParams,
    Side,
    byte_strides,
    constants,
    locate,
    pairs,
    whole_vectors,
)
from fastformer.backends.cuda.launch import Kernel, architecture, ceil_div
from fastformer.backends.cuda.tiles import Direction, Tile
from fastformer.backends.cuda.variant import Variant
from fastformer.backends.interface import Backend, Kind
from fastformer.backends.recording import add_up
from fastformer.backends.reference import attention as contract
from fastformer.backends.reference.attention import Inputs

# A deterministic backward pass keeps a copy of dQ for each block that shares a head. It makes
# enough copies to fill a card with blocks, up to a limit that keeps memory linear in length.
_WANTED_BLOCKS = 256
_MAX_SPLITS = 16


class Plan(contract.Plan):
    def __init__(self, backend: Backend, request: contract.Request) -> None:
        super().__init__(backend, request)
        dtype, sizes = request.dtype, (request.key_size, request.value_size)
        self._row = tiles.choose(architecture(request.device), dtype, max(sizes))
        self._packed = "packed" in request.given
        self._whole_rows = all(size == whole_vectors(size, dtype) for size in sizes)
        problem = constants(request)
        self._forward = ForwardParams(problem, Grid(heads=request.heads))
        self._backward = BackwardParams(problem, bias_row_mask=-1)
        self._kernels: dict[tuple[Direction, bool, bool], tuple[Kernel, Tile]] = {}

    def forward(self, inputs: Inputs, out: Tensor, remainder: Tensor | None, stats: Tensor) -> None:
        if not out.numel():
            return
        tensors = results = (*inputs[:3], out, remainder)
        rows, aligned = locate(*tensors)
        if not (aligned and self._whole_rows):
            tensors = (*map(_aligned, tensors[:3]), *map(_aligned_target, tensors[3:]))
            rows, _ = locate(*tensors)
        params = ForwardParams.from_buffer_copy(self._forward)
        p = params.problem
        p.query, p.key, p.value, params.out, params.remainder = rows
        (params.stats,), _ = locate(stats)
        mask, batch, plain = self._describe(p, inputs)
        kernel, tile = self._kernel("forward", plain, lengths.are_short(inputs))
        params.grid.tiles = slots = _slots(p, p.queries, tile.queries)
        kernel.launch(params, slots * self.request.heads * batch)
        del mask  # which had to live until now
        if tensors is not results:
            _copy_back(results[3:], tensors[3:])

    def backward(
        self,
        inputs: Inputs,
        out: Tensor,
        remainder: Tensor | None,
        stats: Tensor,
        grad_out: Tensor,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_bias: Tensor | None,
        grad_relative_bias: Tensor | None = None,
    ) -> None:
        if not (out.numel() and grad_value.numel()):
            for grad in (grad_query, grad_key, grad_value):
                grad.zero_()
            return
        params = BackwardParams.from_buffer_copy(self._backward)
        p, key_heads, short = params.problem, self.request.key_heads, lengths.are_short(inputs)
        mask, batch, plain = self._describe(p, inputs)
        kernel, tile = self._kernel("backward", plain, short)
        params.splits = lengths.MAX_ROWS // tile.keys
        slots, copies = _slots(p, p.keys, tile.keys), 1
        ordered = torch._C._get_deterministic_algorithms()
        if ordered:
            # A long packed sequence may hold nearly all the work, so it counts as the only one.
            blocks = key_heads * max(batch, p.sequences if short else 0)
            longest = ceil_div(p.keys.rows, tile.keys)
            copies = min(ceil_div(_WANTED_BLOCKS, blocks), _MAX_SPLITS, longest)
            params.splits, slots = copies, slots if self._packed else copies

        # Blocks add to fp32: the gradient itself, or [copies, ..., width].
        if copies == 1 and self._whole_rows and grad_query.dtype == torch.float32:
            query_sums = first_sums = grad_query
        else:
            shape = (copies, *grad_query.shape[:-1], p.key_width)
            query_sums = grad_query.new_empty(shape, dtype=torch.float32)
            first_sums = query_sums[0]
        if copies > 1:
            params.split_stride = 4 * first_sums.numel()
            query_sums[1:].zero_()
        terms = stats.new_empty((*stats.shape[:-1], 4))
        tensors = given = (*inputs[:3], out, remainder, grad_out, grad_key, grad_value)
        rows, aligned = locate(*tensors, first_sums, terms)
        if not (aligned and self._whole_rows):
            tensors = (*map(_aligned, tensors[:6]), *map(_aligned_target, tensors[6:]))
            rows, _ = locate(*tensors, first_sums, terms)
        p.query, p.key, p.value = rows[:3]
        params.grad_out, params.grad_key, params.grad_value = rows[5:8]
        params.grad_query, params.row_terms = rows[8:]
        self._gather_row_terms([*rows[3:6], rows[8]], stats, terms, p)

        bias_sums = grad_bias
        # Blocks that add to the same part of a broadcast bias get an order by running in turn.
        batch_step, head_step = batch, key_heads
        if grad_bias is not None:
            bias_sums = _bias_sums(grad_bias, tile.queries)
            params.grad_bias = pairs(bias_sums)
            params.bias_row_mask = -1 if bias_sums is grad_bias else tile.queries - 1
            if ordered:
                batch_step, head_step = grad_bias.shape[0], min(grad_bias.shape[1], key_heads)
        if grad_relative_bias is not None:
            table_sums, _scratch = self._prepare_table_sums(
                params, grad_relative_bias, tile, batch, slots, ordered
            )
        for first_batch, first_head in product(
            range(0, batch, batch_step), range(0, key_heads, head_step)
        ):
            params.grid = Grid(slots, head_step, first_head, first_batch)
            kernel.launch(params, slots * head_step * batch_step)
        del mask  # which had to live until now

        if tensors is not given:
            _copy_back(given[6:], tensors[6:])
        if query_sums is not grad_query:
            total = first_sums
            if copies > 1:
                total = first_sums.new_empty(first_sums.shape)
                add_up(query_sums, 0, total)
            grad_query.copy_(total if self._whole_rows else total[..., : grad_query.shape[-1]])
        if grad_bias is not None and bias_sums is not None and bias_sums is not grad_bias:
            add_up(bias_sums, 2, grad_bias[:, :, 0])
        if grad_relative_bias is not None and ordered:
            add_up(table_sums, 0, grad_relative_bias)

    def _prepare_table_sums(
        self,
        params: BackwardParams,
        grad: Tensor,
        tile: Tile,
        batch: int,
        slots: int,
        ordered: bool,
    ) -> tuple[Tensor, Tensor]:
        """Where blocks add the relative bias's gradient, and their scratch memory."""
        _, queries, keys, *_ = tile
        sums = grad.new_zeros((batch * slots, *grad.shape)) if ordered else grad
        blocks = batch * slots * self.request.key_heads
        scratch = grad.new_empty((blocks, queries * keys + queries + keys))
        params.grad_relative_bias = RelativeGradient(
            sums.data_ptr(), scratch.data_ptr(), grad.numel() if ordered else 0, slots
        )
        return sums, scratch

    def _describe(self, p: Problem, inputs: Inputs) -> tuple[Tensor | None, int, bool]:
        """Fills in all but query, key and value. Gives the mask that `p` points to, the grid's
        batch size, and whether the plain kernel serves.
        """
        query, key, _, mask, bias, slopes, query_offsets, key_offsets, seed = inputs[:9]
        batch, plain = 1, not p.has_terms
        if query_offsets is not None and key_offsets is not None:
            queries, keys = query.shape[0], key.shape[0]
            p.queries = Side(query_offsets.data_ptr(), queries)
            p.keys = Side(key_offsets.data_ptr(), keys)
            p.sequences = query_offsets.numel() - 1
            p.wide_offsets = query_offsets.dtype == torch.int64
        else:
            (batch, _, queries, _), keys = query.shape, key.shape[2]
            p.queries.rows, p.keys.rows = queries, keys
        lengths.check_rows(queries, keys, "CUDA")
        if mask is not None and mask.shape[2] > 1 and mask.stride(2):
            p.pair_mask, plain = pairs(mask), False
        elif mask is not None:
            if mask.shape[3] != keys or mask.stride(3) != 1:
                mask = mask[:, :, :1].expand(-1, -1, -1, keys).contiguous()
            p.key_mask = pairs(mask)
        if bias is not None:
            p.bias, p.float_bias = pairs(bias), bias.dtype == torch.float32
        if slopes is not None:
            p.alibi_slopes = slopes.data_ptr()
        if (table := inputs.relative_bias) is not None:
            p.relative_bias, p.radius = table.data_ptr(), table.shape[1] // 2
        if seed is not None:
            p.seed = seed.data_ptr()
        return mask, batch, plain

    def _gather_row_terms(self, rows: list[Rows], stats: Tensor, terms: Tensor, p: Problem) -> None:
        """`rows` are those of the output, its remainder, its gradient, and the sums to zero."""
        stats = stats.clone() if stats.data_ptr() % 8 else stats  # a saved-tensor hook's doing
        count, sizes = stats.numel() // 2, stats.shape[-3:-1]
        addresses = stats.data_ptr(), terms.data_ptr()
        widths = p.key_width, p.value_width
        params = RowTermsParams(*rows, *addresses, count, *sizes, *widths, p.keep_scale)
        if self._packed:  # the kernel takes the axes in the order of `stats`
            for each in (params.out, params.remainder, params.grad_out, params.grad_query):
                each.head_stride, each.row_stride = each.row_stride, each.head_stride
        kernel = self._row_terms
        kernel.launch(params, -(-count * variants.ROW_TERMS_LANES // kernel.variant.threads))

    @functools.cached_property
    def _row_terms(self) -> Kernel:
        return Kernel(variants.row_terms(self.request.dtype), self.request.device)

    def _kernel(self, direction: Direction, plain: bool, short: bool) -> tuple[Kernel, Tile]:
        """It is compiled when a call first needs it."""
        key = direction, plain, short
        if key not in self._kernels:
            request, row = self.request, self._row
            options: Any = (
                "plain" if plain else "relative" if "relative" in request.given else "full"
            )
            choices = row.tiles(direction, short)
            first = variants.tiled(direction, request.dtype, row.head_size, choices, options)
            variant = _fitted(first, request.device)
            self._kernels[key] = Kernel(variant, request.device), variant.tile
        return self._kernels[key]


def deferral(kind: Kind, architecture: int) -> str | None:
    """Torch gets the calls for which it has tensor cores and these kernels only FMAs."""
    if tiles.choose(architecture, kind.dtype, kind.head_size).forward[0].product == "mma":
        return None
    if not torch_cuda.has_tensor_core_kernel(kind, architecture):
        return None
    return (
        f"on sm_{architecture} torch uses tensor cores for this call, and the CUDA kernels do not"
    )


def usual_variants(architecture: int) -> list[Variant]:
    """bf16 and head sizes above 128 are compiled when they are first used."""
    found: list[Variant] = []
    for dtype in (torch.float32, torch.float16):
        for head_size in (32, 64, 128):
            found += variants.of_row(tiles.choose(architecture, dtype, head_size), dtype)
        found.append(variants.row_terms(dtype))
    return found


def _fitted(variant: variants.TiledVariant, device: torch.device) -> variants.TiledVariant:
    """The emulator has no registers to run out of."""
    return nvrtc.without_spills(variant, architecture(device)) if device.type == "cuda" else variant


def _slots(problem: Problem, side: Side, tile_rows: int) -> int:
    """The blocks of one head, as `find_work` in sequence.cuh counts them."""
    if side.offsets:
        return side.rows // tile_rows + problem.sequences + 2
    return -(-side.rows // tile_rows)


def _bias_sums(grad_bias: Tensor, tile_queries: int) -> Tensor:
    """A per-key bias gets a row for each row of the tile, so that no two threads share a sum."""
    if grad_bias.shape[2] > 1:
        return grad_bias
    batch, heads, _, keys = grad_bias.shape
    return grad_bias.new_zeros((batch, heads, tile_queries, keys))


def _is_aligned(tensor: Tensor) -> bool:
    """Whether every row is made of whole, aligned vectors: the kernels have no slower path."""
    *strides, step = byte_strides(tensor)
    spans = (*strides, tensor.shape[-1] * tensor.itemsize)
    whole = math.gcd(tensor.data_ptr(), *spans) % VECTOR_BYTES == 0
    return whole and step == tensor.itemsize and max(spans) < MAX_STRIDE_BYTES


def _aligned_like(tensor: Tensor) -> Tensor:
    shape = (*tensor.shape[:-1], whole_vectors(tensor.shape[-1], tensor.dtype))
    if math.prod(shape[1:]) * tensor.itemsize >= MAX_STRIDE_BYTES:
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has a stride of 32 GiB or more")
    return tensor.new_empty(shape)


def _aligned_copy(tensor: Tensor) -> Tensor:
    copy, width = _aligned_like(tensor), tensor.shape[-1]
    copy[..., :width].copy_(tensor)
    copy[..., width:].zero_()
    return copy


def _aligned(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or _is_aligned(tensor) else _aligned_copy(tensor)


def _aligned_target(result: Tensor | None) -> Any:
    return result if result is None or _is_aligned(result) else _aligned_like(result)


def _copy_back(results: Sequence[Any], targets: Sequence[Any]) -> None:
    for result, target in zip(results, targets, strict=True):
        if target is not result:
            result.copy_(target[..., : result.shape[-1]])
