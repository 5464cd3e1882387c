"""From an attention problem to launches. Nothing here reads a value from the device."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastformer.backends.problems import UNBOUNDED, AttentionProblem, is_packed
from fastformer.backends.torch_cuda import allows_tf32
from fastformer.backends.triton.arguments import (
    VECTOR_BYTES,
    count_tiles,
    dropout_and_scale,
    input_view,
    is_aligned,
    power_of_two,
    result_view,
)
from fastformer.backends.triton.launch import Card, Launch
from fastformer.backends.triton.tiles import NARROWEST_PRODUCT, Tiles, attention_tiles, leaner_tiles
from fastformer.triton_kernels.attention_backward import (
    Saved,
    attention_backward_bias,
    attention_backward_key,
    attention_backward_query,
)
from fastformer.triton_kernels.attention_forward import attention_forward
from fastformer.triton_kernels.attention_inputs import Inputs, TileShape, Variant
from fastformer.triton_kernels.attention_walk import attention_list_tiles
from fastformer.triton_kernels.numerics import compile_time
from fastformer.triton_kernels.view import View

_LOG2_E = math.log2(math.e)
_SMALLEST_RAW_SCALE = 1e-30  # must stay positive in fp32
_BIAS_PROGRAMS_PER_PROCESSOR = 8


def forward(
    card: Card, problem: AttentionProblem, out: Tensor, remainder: Tensor | None, stats: Tensor
) -> None:
    call = _Call(card, problem)
    arguments = (call.result(out), call.result(remainder), stats, stats.numel() // 2)
    call.walk(attention_forward, call.tiles.forward, arguments, by_key=False)


def backward(
    card: Card,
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
    call = _Call(card, problem)
    if not call.inputs.heads:  # key heads that no query head reads
        grad_key.zero_()
        grad_value.zero_()
        return
    plane = stats.numel() // 2
    saved = Saved(call.input(grad_out), stats, plane, stats.new_empty(plane))
    for_query = (saved, call.input(out), call.input(remainder), call.result(grad_query))
    call.walk(attention_backward_query, call.tiles.query, for_query, by_key=False)
    for_key = (saved, call.result(grad_key), call.result(grad_value))
    call.walk(attention_backward_key, call.tiles.key, for_key, by_key=True)
    if grad_bias is not None and plane and grad_bias.numel():
        _bias_gradient(call, saved, grad_bias)


class _Call:
    """What the launches of one pass share."""

    def __init__(self, card: Card, problem: AttentionProblem) -> None:
        p = problem
        self.card, self.packed = card, is_packed(p)
        mask = None if p.mask is None else p.mask.view(torch.uint8)
        mask_view, mask_varies = _score_term(mask, p.key.shape[2])
        bias_view, bias_varies = _score_term(p.bias, p.key.shape[2])
        self.row_stride = max(view.strides[2] if view else 0 for view in (mask_view, bias_view))
        raw_scores = (
            p.bias is None
            and p.alibi_slopes is None
            and not p.softcap
            and p.scale > _SMALLEST_RAW_SCALE
        )
        heads, key_heads = p.query.shape[1], p.key.shape[1]
        length_axis = 0 if self.packed else 2
        self.inputs = Inputs(
            self.input(p.query),
            self.input(p.key),
            self.input(p.value),
            mask_view,
            bias_view,
            p.alibi_slopes,
            p.cu_seqlens_q,
            p.cu_seqlens_k,
            *dropout_and_scale(p.seed, p.dropout_p),
            p.query.shape[0] if p.cu_seqlens_q is None else p.cu_seqlens_q.shape[0] - 1,
            heads,
            heads // max(key_heads, 1),
            p.query.shape[length_axis],
            p.key.shape[length_axis],
            None if p.window_left == UNBOUNDED else p.window_left,
            None if p.window_right == UNBOUNDED else p.window_right,
            p.scale,
            p.softcap or None,
            p.scale * _LOG2_E if raw_scores else _LOG2_E,
        )
        sizes = p.query.shape[-1], p.value.shape[-1]
        busy = p.seed is not None or "pair" in (mask_varies, bias_varies) or bool(p.softcap)
        self.tiles = attention_tiles(card.architecture, p.query.dtype, max(sizes), busy)
        self.mask_varies, self.bias_varies = mask_varies, bias_varies
        tf32 = p.query.dtype == torch.float32 and allows_tf32()
        # The two alignments differ only in what depends on a query's position.
        positional = p.window_left != UNBOUNDED or p.window_right != UNBOUNDED
        top_left = p.top_left and (positional or p.alibi_slopes is not None)
        grouped = heads != key_heads
        self.facts = (*sizes, mask_varies, bias_varies, raw_scores, grouped, top_left, tf32)

    def input(self, tensor: Tensor | None) -> Any:
        return self._by_entry(input_view(tensor))

    def result(self, tensor: Tensor | None) -> Any:
        return self._by_entry(result_view(tensor))

    def _by_entry(self, view: View | None) -> View | None:
        if view is None:
            return None
        if self.packed:
            row, head = view.strides
            view = View(view.pointer, (row, head, row), view.alignment)
        self.row_stride = max(self.row_stride, view.strides[2])
        return view

    def choices(self, tiles: Tiles, walked: str | None, *constants: Any) -> tuple[Any, ...]:
        """A launch's last four fields, for the tensors viewed so far."""
        rows = max(self.inputs.query_rows, self.inputs.key_rows) + 2 * max(tiles[:2])
        far = rows * self.row_stride >= 2**31
        return _choices(tiles, walked, constants, far, *self.facts)

    def walk(self, kernel: Any, tiles: Tiles, arguments: tuple[Any, ...], by_key: bool) -> None:
        """Launch one program for each tile of queries, or of keys."""
        inputs = self.inputs
        if by_key:
            heads, rows, held = inputs.heads // inputs.group, inputs.key_rows, tiles.keys
        else:
            heads, rows, held = inputs.heads, inputs.query_rows, tiles.queries
        if self.packed:
            slots = rows // held + inputs.sequences + 2  # as `locate` hands them out
            programs = heads * slots
        else:
            slots = count_tiles(rows, held)
            programs = heads * slots * inputs.sequences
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
        torch.sum(partial_sums, 0, out=grad_bias)


@functools.cache
def _choices(
    tiles: Tiles, walked: str | None, constants: tuple[Any, ...], *facts: Any
) -> tuple[Any, ...]:
    def constants_for(each: Tiles) -> tuple[Any, ...]:
        pieces = tiles.queries * tiles.keys // (each.queries * each.keys)
        return _variant(each, pieces, *facts), *constants

    fallbacks = tuple((constants_for(each), each.stages) for each in leaner_tiles(tiles, walked))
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


def _score_term(term: Tensor | None, key_length: int) -> tuple[View | None, str]:
    """A mask or a bias as the kernels read it, and what it varies by."""
    if term is None:
        return None, ""
    if 0 in term.stride():  # an expanded axis is a broadcast one
        term = term[tuple([slice(None if stride else 1) for stride in term.stride()])]
    if term.shape[2] == 1 and term.shape[3] == key_length:
        term = term if term.stride(3) == 1 else term.contiguous()
        return View(term, _broadcast_strides(term), 1), "key"
    if term.shape[3] == 1:
        return View(term, _broadcast_strides(term), 1), "query"
    # Padding the rows costs one pass, and lets every length share the code with 16-byte loads.
    vector = VECTOR_BYTES // term.element_size()
    if key_length % vector or not is_aligned(term, vector):
        padded = term.new_empty((*term.shape[:3], count_tiles(key_length, vector) * vector))
        padded[..., :key_length] = term
        padded[..., key_length:] = 0
        term = padded
    return View(term, _broadcast_strides(term), vector), "pair"
