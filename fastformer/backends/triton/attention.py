"""Attention's launches. Nothing here reads a value from the device."""

import functools
import math
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import lengths
from fastformer.backends.recording import add_up
from fastformer.backends.reference import attention as contract
from fastformer.backends.torch_cuda import allows_tf32
from fastformer.backends.triton.arguments import (
    VECTOR_BYTES,
    count_tiles,
    is_aligned,
    power_of_two,
    row_alignment,
    threshold_and_scale,
)
from fastformer.backends.triton.launch import Launch
from fastformer.backends.triton.tiles import NARROWEST_PRODUCT, Tiles, attention_tiles, leaner_tiles
from fastformer.triton_kernels.attention_backward import (
    Saved,
    attention_backward_bias,
    attention_backward_key,
    attention_backward_query,
)
from fastformer.triton_kernels.attention_forward import attention_forward
from fastformer.triton_kernels.attention_inputs import Inputs, RelativeBias, TileShape, Variant
from fastformer.triton_kernels.attention_relative_bias import (
    Records,
    attention_add_records,
    attention_backward_diagonals,
)
from fastformer.triton_kernels.attention_walk import attention_list_tiles
from fastformer.triton_kernels.dropout import Dropout
from fastformer.triton_kernels.numerics import compile_time
from fastformer.triton_kernels.view import View

_LOG2_E = math.log2(math.e)
_SMALLEST_RAW_SCALE = 1e-30  # must stay positive in fp32
_BIAS_PROGRAMS_PER_PROCESSOR = 8


class Plan(contract.Plan):
    def __init__(self, backend: Any, request: contract.Request) -> None:
        super().__init__(backend, request)
        o, dtype, given = request.options, request.dtype, request.given
        self.card, self.packed = backend.card(request.device), "packed" in given
        self.threshold, keep_scale = threshold_and_scale(o.dropout_p)
        self.counts = keep_scale, request.heads, request.heads // max(request.key_heads, 1)
        terms = "bias" in given or "alibi" in given or "relative" in given or o.softcap
        raw_scores = not terms and o.scale > _SMALLEST_RAW_SCALE
        sides = [None if side == contract.UNBOUNDED else side for side in o[:2]]
        exponent_scale = o.scale * _LOG2_E if raw_scores else _LOG2_E
        self.numbers = *sides, o.scale, o.softcap or None, exponent_scale

        self.sizes = request.key_size, request.value_size
        self.alignments = [row_alignment(size, dtype) for size in self.sizes]
        architecture = self.card.architecture
        extras = sum(map(bool, (o.dropout_p, o.softcap, "relative" in given)))
        # By how many of the mask and the bias vary by pair, and whether sequences are short.
        self.tiles = {
            (pairs, short): attention_tiles(
                architecture, dtype, max(self.sizes), extras + pairs, short
            )
            for pairs, short in product(range(3), (False, True))
        }
        # The two alignments differ only in what depends on a query's position.
        top_left = o.top_left and (sides != [None, None] or "alibi" in given or "relative" in given)
        tf32 = dtype == torch.float32 and allows_tf32()
        self.facts = raw_scores, request.heads != request.key_heads, top_left, tf32

    def forward(
        self, inputs: contract.Inputs, out: Tensor, remainder: Tensor | None, stats: Tensor
    ) -> None:
        call = _Call(self, inputs)
        arguments = (
            *call.views(self.alignments[1], out, remainder, results=True),
            stats,
            stats.numel() // 2,
        )
        call.walk(attention_forward, call.tiles.forward, arguments, by_key=False)

    def backward(
        self,
        inputs: contract.Inputs,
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
        if not self.request.heads:  # key heads that no query head reads
            grad_key.zero_()
            grad_value.zero_()
            return
        call, plane = _Call(self, inputs), stats.numel() // 2
        dq, dk = call.views(self.alignments[0], grad_query, grad_key, results=True)
        (dv,) = call.views(self.alignments[1], grad_value, results=True)
        incoming, *outputs = call.views(self.alignments[1], grad_out, out, remainder)
        saved = Saved(incoming, stats, plane, stats.new_empty(plane))
        call.walk(attention_backward_query, call.tiles.query, (saved, *outputs, dq), by_key=False)
        call.walk(attention_backward_key, call.tiles.key, (saved, dk, dv), by_key=True)
        if grad_bias is not None and plane and grad_bias.numel():
            _bias_gradient(call, saved, grad_bias)
        if grad_relative_bias is not None:
            _relative_bias_gradient(call, saved, grad_relative_bias)


class _Call:
    """What the launches of one pass share."""

    def __init__(self, plan: Plan, inputs: contract.Inputs) -> None:
        query, key, value, mask, bias, slopes, query_offsets, key_offsets, seed = inputs[:9]
        self.card, self.packed, self.row_stride = plan.card, plan.packed, 0
        mask_view = bias_view = None
        self.mask_varies = self.bias_varies = ""
        if query_offsets is not None:
            sequences, queries, keys = query_offsets.numel() - 1, query.shape[0], key.shape[0]
        else:
            (sequences, _, queries, _), keys = query.shape, key.shape[2]
        lengths.check_rows(queries, keys, "Triton")
        if mask is not None:
            mask_view, self.mask_varies = _score_term(mask.view(torch.uint8), keys)
            self.row_stride = mask_view.strides[2]
        if bias is not None:
            bias_view, self.bias_varies = _score_term(bias, keys)
            self.row_stride = max(self.row_stride, bias_view.strides[2])
        keep_scale, heads, group = plan.counts
        table = inputs.relative_bias
        self.inputs = Inputs(
            *self.views(plan.alignments[0], query, key),
            *self.views(plan.alignments[1], value),
            mask_view,
            bias_view,
            slopes,
            None if table is None else RelativeBias(table, table.shape[1] // 2),
            query_offsets,
            key_offsets,
            None if seed is None else Dropout(seed, plan.threshold),
            keep_scale,
            sequences,
            heads,
            group,
            queries,
            keys,
            *plan.numbers,
        )
        varies = self.mask_varies, self.bias_varies
        self.tiles = plan.tiles[varies.count("pair"), lengths.are_short(inputs)]
        self.facts = *plan.sizes, *varies, *plan.facts

    def views(self, alignment: int, *tensors: Tensor | None, results: bool = False) -> list[Any]:
        """Slices and transposes are read in place; a layout that defeats vector loads is copied.

        Results were allocated for the kernel, and so are aligned.
        """
        views: list[View | None] = []
        for tensor in tensors:
            if tensor is None:
                views.append(None)
                continue
            if not (results or is_aligned(tensor, alignment)):
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            strides = tensor.stride()
            strides = (strides[0], strides[1], strides[0]) if self.packed else strides[:3]
            self.row_stride = max(self.row_stride, strides[2])
            views.append(View(tensor, strides, alignment))
        return views

    def choices(self, tiles: Tiles, walked: str | None, *constants: Any) -> tuple[Any, ...]:
        """A launch's last four fields, for the tensors viewed so far."""
        rows = max(self.inputs.query_rows, self.inputs.key_rows) + 2 * max(tiles[:2])
        far = rows * self.row_stride >= 2**31
        return _choices(tiles, walked, constants, far, *self.facts)

    def grid(self, tiles: Tiles, by_key: bool) -> tuple[int, int]:
        """The slots and the programs, at one program for each tile of queries, or of keys."""
        inputs = self.inputs
        if by_key:
            heads, rows, held = inputs.heads // inputs.group, inputs.key_rows, tiles.keys
        else:
            heads, rows, held = inputs.heads, inputs.query_rows, tiles.queries
        if self.packed:
            slots = rows // held + inputs.sequences + 2  # as `locate` hands them out
            return slots, heads * slots
        slots = count_tiles(rows, held)
        return slots, heads * slots * inputs.sequences

    def walk(self, kernel: Any, tiles: Tiles, arguments: tuple[Any, ...], by_key: bool) -> None:
        inputs, (slots, programs) = self.inputs, self.grid(tiles, by_key)
        choices = self.choices(tiles, "queries" if by_key else "keys")
        listed = programs and self.mask_varies == "pair"
        lists = self._list_tiles(tiles, choices[0][0], slots, by_key) if listed else None
        self.card.launch(Launch(kernel, programs, (inputs, *arguments, lists, slots), *choices))

    def _list_tiles(self, tiles: Tiles, variant: Variant, slots: int, by_key: bool) -> View:
        inputs = self.inputs
        terms = (inputs.mask, inputs.bias) if self.bias_varies == "key" else (inputs.mask,)
        batch, heads = (max(t.pointer.shape[axis] for t in terms if t) for axis in (0, 1))
        if by_key:
            others = count_tiles(inputs.query_rows, tiles.queries)
        else:
            others = count_tiles(inputs.key_rows, tiles.keys)
        table = inputs.query.pointer.new_empty((batch, heads, slots, 2 + others), dtype=torch.int32)
        lists = View(table, (*_broadcast_strides(table)[:2], 2 + others), 1)
        arguments = (inputs, lists, heads, slots)
        programs = batch * heads * slots
        self.card.launch(Launch(attention_list_tiles, programs, arguments, (variant, by_key)))
        return lists


def _bias_gradient(call: _Call, saved: Saved, grad_bias: Tensor) -> None:
    inputs, tiles = call.inputs, call.tiles.bias
    batch, heads, rows, columns = grad_bias.shape
    programs = batch * heads * count_tiles(rows, tiles.queries) * count_tiles(columns, tiles.keys)
    sharers = inputs.sequences // batch * (inputs.heads // heads)
    if rows == 1:
        sharers *= count_tiles(inputs.query_rows, tiles.queries)
    splits = max(1, min(sharers, call.card.processors * _BIAS_PROGRAMS_PER_PROCESSOR // programs))
    partial_sums = grad_bias if splits == 1 else grad_bias.new_empty((splits, *grad_bias.shape))
    arguments = (inputs, saved, partial_sums, splits, batch, heads)
    choices = call.choices(tiles, None, rows == 1)
    call.card.launch(Launch(attention_backward_bias, programs * splits, arguments, *choices))
    if splits > 1:
        add_up(partial_sums, 0, grad_bias)


def _relative_bias_gradient(call: _Call, saved: Saved, grad_table: Tensor) -> None:
    inputs, (heads, width) = call.inputs, grad_table.shape
    side, keys, warps, stages = call.tiles.bias
    tiles = Tiles(side, side, warps * side // keys, stages)
    grids = call.grid(tiles, by_key=False), call.grid(tiles, by_key=True)
    counts = [slots if call.packed else slots * inputs.sequences for slots, _ in grids]
    sums = grad_table.new_zeros((heads, sum(counts), 2 * side))
    records = Records(sums, sums.new_zeros(sums.shape[:2], dtype=torch.int32), sum(counts))
    for by_key, (slots, programs) in zip((False, True), grids, strict=True):
        arguments = inputs, saved, records, counts[0] if by_key else 0, slots
        choices = call.choices(tiles, None, by_key)
        call.card.launch(Launch(attention_backward_diagonals, programs, arguments, *choices))
    programs = heads * count_tiles(width, 2 * side)
    call.card.launch(
        Launch(attention_add_records, programs, (records, grad_table, width), (2 * side,))
    )


@functools.cache
def _choices(
    tiles: Tiles, walked: str | None, constants: tuple[Any, ...], *facts: Any
) -> tuple[Any, ...]:
    def constants_for(each: Tiles) -> tuple[Any, ...]:
        pieces = tiles.queries * tiles.keys // (each.queries * each.keys)
        return _variant(each, pieces, *facts), *constants

    fallbacks = tuple((constants_for(each), *each[2:]) for each in leaner_tiles(tiles, walked))
    return constants_for(tiles), tiles.warps, tiles.stages, fallbacks


def _variant(
    tiles: Tiles, pieces: int, far: bool, head_size: int, value_size: int, *facts: Any
) -> Variant:
    shapes = [
        compile_time(TileShape(rows, max(power_of_two(size), NARROWEST_PRODUCT), size, far))
        for rows, size in (
            (tiles.queries, head_size),
            (tiles.keys, head_size),
            (tiles.keys, value_size),
            (tiles.queries, value_size),
        )
    ]
    return Variant(*shapes, pieces, *facts)


def _broadcast_strides(term: Tensor) -> tuple[int, ...]:
    pairs = zip(term.shape[:3], term.stride(), strict=False)
    return tuple([stride if size > 1 else 0 for size, stride in pairs])


def _score_term(term: Tensor, key_length: int) -> tuple[View, str]:
    """A mask or a bias as the kernels read it, and what it varies by."""
    if 0 in term.stride():  # an expanded axis is a broadcast one
        term = term[tuple([slice(None if stride else 1) for stride in term.stride()])]
    if term.shape[2] == 1 and term.shape[3] == key_length:
        term = term if term.stride(3) == 1 else term.contiguous()
        return View(term, _broadcast_strides(term), 1), "key"
    if term.shape[3] == 1:
        return View(term, _broadcast_strides(term), 1), "query"
    # Padding the rows costs one pass, and lets every length share the code with 16-byte loads.
    vector = VECTOR_BYTES // term.itemsize
    if key_length % vector or not is_aligned(term, vector):
        padded = term.new_empty((*term.shape[:3], count_tiles(key_length, vector) * vector))
        padded[..., :key_length].copy_(term)
        padded[..., key_length:].zero_()
        term = padded
    return View(term, _broadcast_strides(term), vector), "pair"
