"""Attention's backward pass, without atomics: each gradient has one owner, so results repeat.

The query kernel runs first and leaves rowsum(dO·O), called delta, for the others.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from fastformer.triton_kernels.attention_inputs import (
    Inputs,
    Rows,
    Sequence,
    dense_sequence,
    head_number,
    load_rows,
    locate,
    row_values,
    store_rows,
)
from fastformer.triton_kernels.attention_scores import (
    allowed_pairs,
    drop_weights,
    hide_origin,
    present_keys,
    through_softcap,
    tile_scores,
)
from fastformer.triton_kernels.attention_walk import plan_walk, visit
from fastformer.triton_kernels.dropout import kept_in_scores
from fastformer.triton_kernels.numerics import (
    MINUS_INFINITY,
    as_operand,
    device_function,
    narrow,
    product,
    widen,
)
from fastformer.triton_kernels.view import View


class Saved(NamedTuple):
    grad_out: View
    stats: tl.tensor  # as the forward kernel wrote them
    plane: tl.tensor
    delta: tl.tensor  # one more plane


class RowStats(NamedTuple):
    peak: tl.tensor
    log_total: tl.tensor
    delta: tl.tensor


@device_function
def _load_stats(
    inputs: Inputs, saved: Saved, sequence: Sequence, head: tl.tensor, queries: tl.tensor
) -> RowStats:
    exists = queries < sequence.query_length
    stats = row_values(saved.stats, inputs, sequence, head)
    return RowStats(
        tl.load(stats + queries, exists, other=0),
        tl.load(stats + saved.plane + queries, exists, other=0),
        tl.load(row_values(saved.delta, inputs, sequence, head) + queries, exists, other=0),
    )


@device_function
def _differentiate(
    products: tl.tensor,
    grad_weights: tl.tensor,
    stats: RowStats,
    inputs: Inputs,
    seed: tl.tensor,
    sequence: Sequence,
    head: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    present: tl.tensor,
    variant: tl.constexpr,
    transposed: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's kept weights and the gradient of its scores. `present` is None in an inner tile."""
    query_axis: tl.constexpr = 1 if transposed else 0
    queries = tl.expand_dims(first_query + tl.arange(0, variant.queries.rows), 1 - query_axis)
    keys = tl.expand_dims(first_key + tl.arange(0, variant.keys.rows), query_axis)
    scores = tile_scores(products, inputs, sequence, head, queries, keys, variant)
    if present is not None:
        allowed = tl.expand_dims(present, query_axis) & (queries < sequence.query_length)
        allowed = allowed_pairs(inputs, sequence, head, queries, keys, allowed, variant)
        scores = tl.where(allowed, scores, MINUS_INFINITY)
    below_peak = scores - tl.expand_dims(stats.peak, 1 - query_axis)
    log_total = tl.expand_dims(stats.log_total, 1 - query_axis)
    weights = tl.exp2(below_peak * inputs.exponent_scale - log_total)
    kept_weights = weights
    if inputs.dropout is not None:
        kept = kept_in_scores(
            inputs.dropout,
            seed,
            head_number(inputs, sequence, head),
            first_key if transposed else first_query,
            first_query if transposed else first_key,
            products.shape[0],
            products.shape[1],
            transposed,
        )
        kept_weights = drop_weights(weights, kept, inputs)
        grad_weights = tl.where(kept, grad_weights, 0) * inputs.keep_scale
    grad_scores = weights * (grad_weights - tl.expand_dims(stats.delta, 1 - query_axis))
    if inputs.query.pointer.dtype.element_ty == tl.float32:
        # A row with one key has no gradient, and in fp32 what rounding leaves of it would show.
        grad_scores = tl.where(log_total == 0, 0, grad_scores)
    return kept_weights, grad_scores


@triton.jit
def attention_backward_query(
    inputs: Inputs,
    saved: Saved,
    out: View,
    remainder: View,
    grad_query: View,
    lists: View,
    slots: tl.tensor,
    variant: tl.constexpr,
) -> None:
    """A program holds a tile of queries and walks over the keys, as in the forward pass."""
    sequence, head, tile = locate(inputs, slots, variant, False)
    first_query = tile * variant.queries.rows
    if (tile < 0) | (first_query >= sequence.query_length):
        return
    query_rows = Rows(sequence.query_entry, head, first_query)
    queries = first_query + tl.arange(0, variant.queries.rows)
    exists = queries < sequence.query_length
    grad_out = load_rows(saved.grad_out, query_rows, exists, variant.results)
    result = widen(load_rows(out, query_rows, exists, variant.results))
    if remainder is not None:
        result += widen(load_rows(remainder, query_rows, exists, variant.results))
    delta = tl.sum(result * widen(as_operand(grad_out, variant.tf32)), 1)
    stats = _load_stats(inputs, saved, sequence, head, queries)
    stats = RowStats(stats.peak, stats.log_total, delta)
    tl.store(row_values(saved.delta, inputs, sequence, head) + queries, delta, exists)

    query = load_rows(inputs.query, query_rows, exists, variant.queries)
    key_head = head // inputs.group.to(tl.int32)
    seed = None if inputs.dropout is None else tl.load(inputs.dropout.seed)
    total = tl.full((variant.queries.rows, variant.queries.columns), 0, tl.float32)
    walk = plan_walk(inputs, lists, sequence, head, tile, variant, False)
    for edge in tl.static_range(2):
        for step in range(walk.edge_count if edge else walk.inner_count):
            first_key = (
                visit(walk, step, edge, lists, sequence, head, tile, variant) * variant.keys.rows
            )
            key_rows = Rows(sequence.key_entry, key_head, first_key)
            keys = first_key + tl.arange(0, variant.keys.rows)
            present = (
                hide_origin(present_keys(inputs, sequence, head, keys, variant)) if edge else None
            )
            key = load_rows(inputs.key, key_rows, present, variant.keys)
            value = load_rows(inputs.value, key_rows, present, variant.values)
            products = product(query, tl.trans(key), None, variant.tf32)
            grad_weights = product(grad_out, tl.trans(value), None, variant.tf32)
            _, grad_scores = _differentiate(
                products,
                grad_weights,
                stats,
                inputs,
                seed,
                sequence,
                head,
                first_query,
                first_key,
                present,
                variant,
                False,
            )
            grad_products = narrow(through_softcap(grad_scores, products, inputs), key.dtype)
            total = product(grad_products, key, total, variant.tf32)
    store_rows(grad_query, query_rows, exists, variant.queries, total * inputs.scale)


@triton.jit
def attention_backward_key(
    inputs: Inputs,
    saved: Saved,
    grad_key: View,
    grad_value: View,
    lists: View,
    slots: tl.tensor,
    variant: tl.constexpr,
) -> None:
    """A program holds a tile of keys and walks over the queries of every head that shares them.

    Scores are transposed here, so that they feed the next products straight from registers.
    """
    sequence, key_head, tile = locate(inputs, slots, variant, True)
    first_key = tile * variant.keys.rows
    if (tile < 0) | (first_key >= sequence.key_length):
        return
    key_rows = Rows(sequence.key_entry, key_head, first_key)
    keys = first_key + tl.arange(0, variant.keys.rows)
    seed = None if inputs.dropout is None else tl.load(inputs.dropout.seed)
    key_total = tl.full((variant.keys.rows, variant.keys.columns), 0, tl.float32)
    value_total = tl.full((variant.values.rows, variant.values.columns), 0, tl.float32)
    group = inputs.group.to(tl.int32)
    for member in range(group if variant.grouped else 1):
        head = key_head * group + member
        present = hide_origin(present_keys(inputs, sequence, head, keys, variant))
        key = load_rows(inputs.key, key_rows, present, variant.keys)
        value = load_rows(inputs.value, key_rows, present, variant.values)
        walk = plan_walk(inputs, lists, sequence, head, tile, variant, True)
        for edge in tl.static_range(2):
            for step in range(walk.edge_count if edge else walk.inner_count):
                first_query = (
                    visit(walk, step, edge, lists, sequence, head, tile, variant)
                    * variant.queries.rows
                )
                query_rows = Rows(sequence.query_entry, head, first_query)
                queries = first_query + tl.arange(0, variant.queries.rows)
                exists = queries < sequence.query_length if edge else None
                query = load_rows(inputs.query, query_rows, exists, variant.queries)
                grad_out = load_rows(saved.grad_out, query_rows, exists, variant.results)
                stats = _load_stats(inputs, saved, sequence, head, queries)
                products = product(key, tl.trans(query), None, variant.tf32)
                grad_weights = product(value, tl.trans(grad_out), None, variant.tf32)
                weights, grad_scores = _differentiate(
                    products,
                    grad_weights,
                    stats,
                    inputs,
                    seed,
                    sequence,
                    head,
                    first_query,
                    first_key,
                    present if edge else None,
                    variant,
                    True,
                )
                weights = narrow(weights, value.dtype)
                value_total = product(weights, grad_out, value_total, variant.tf32)
                grad_products = narrow(through_softcap(grad_scores, products, inputs), key.dtype)
                key_total = product(grad_products, query, key_total, variant.tf32)
    inside = keys < sequence.key_length
    store_rows(grad_key, key_rows, inside, variant.keys, key_total * inputs.scale)
    store_rows(grad_value, key_rows, inside, variant.values, value_total * inputs.keep_scale)


@device_function
def score_gradients(
    inputs: Inputs,
    saved: Saved,
    seed: tl.tensor,
    sequence: Sequence,
    head: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """Of one tile, with nothing held from the last."""
    keys = first_key + tl.arange(0, variant.keys.rows)
    queries = first_query + tl.arange(0, variant.queries.rows)
    exists = queries < sequence.query_length
    present = hide_origin(present_keys(inputs, sequence, head, keys, variant))
    query_rows = Rows(sequence.query_entry, head, first_query)
    key_rows = Rows(sequence.key_entry, head // inputs.group.to(tl.int32), first_key)
    query = load_rows(inputs.query, query_rows, exists, variant.queries)
    key = load_rows(inputs.key, key_rows, present, variant.keys)
    products = product(query, tl.trans(key), None, variant.tf32)
    grad_out = load_rows(saved.grad_out, query_rows, exists, variant.results)
    value = load_rows(inputs.value, key_rows, present, variant.values)
    grad_weights = product(grad_out, tl.trans(value), None, variant.tf32)
    stats = _load_stats(inputs, saved, sequence, head, queries)
    _, grad_scores = _differentiate(
        products,
        grad_weights,
        stats,
        inputs,
        seed,
        sequence,
        head,
        first_query,
        first_key,
        present,
        variant,
        False,
    )
    return grad_scores


@triton.jit
def attention_backward_bias(
    inputs: Inputs,
    saved: Saved,
    partial_sums: tl.tensor,  # fp32 zeros [splits, batch, heads, Lq or 1, Lk]
    splits: tl.tensor,
    batch: tl.tensor,  # of the bias: 1 where it is broadcast
    heads: tl.tensor,
    variant: tl.constexpr,
    sum_queries: tl.constexpr,
) -> None:
    """A program holds a tile of the gradient and walks over the tiles of scores that share it.

    The walk is cut into `splits` parts when there are too few tiles to fill the card.
    """
    splits, batch, heads = splits.to(tl.int32), batch.to(tl.int32), heads.to(tl.int32)
    query_tiles = ((inputs.query_rows + (variant.queries.rows - 1)) // variant.queries.rows).to(
        tl.int32
    )
    key_tiles = ((inputs.key_rows + (variant.keys.rows - 1)) // variant.keys.rows).to(tl.int32)
    own_tiles = 1 if sum_queries else query_tiles
    shared_tiles, shared_heads = query_tiles // own_tiles, inputs.heads.to(tl.int32) // heads
    members = inputs.sequences.to(tl.int32) // batch * shared_heads * shared_tiles

    program = tl.program_id(0)
    first_key = program % key_tiles * variant.keys.rows
    tile, matrix = program // key_tiles % own_tiles, program // key_tiles // own_tiles
    keys = first_key + tl.arange(0, variant.keys.rows)
    if not sum_queries:
        position = tile * variant.queries.rows + dense_sequence(inputs, tile, variant).shift
        if inputs.window_left is not None:
            members = tl.where(
                first_key + variant.keys.rows > position - inputs.window_left, members, 0
            )
        if inputs.window_right is not None:
            members = tl.where(
                first_key < position + variant.queries.rows + inputs.window_right, members, 0
            )

    seed = None if inputs.dropout is None else tl.load(inputs.dropout.seed)
    total = tl.full((variant.queries.rows, variant.keys.rows), 0, tl.float32)
    for member in range(matrix // heads // batch, members, splits):
        # On each axis, either the program's index or the member's is zero.
        first_query = (tile + member % shared_tiles) * variant.queries.rows
        head = matrix % heads + member // shared_tiles % shared_heads
        entry = matrix // heads % batch + member // shared_tiles // shared_heads
        sequence = dense_sequence(inputs, entry, variant)
        total += score_gradients(
            inputs, saved, seed, sequence, head, first_query, first_key, variant
        )

    if sum_queries:
        row = partial_sums + matrix.to(tl.int64) * inputs.key_rows
        tl.store(row + keys, tl.sum(total, 0), keys < inputs.key_rows)
    else:
        rows = tile * variant.queries.rows + tl.arange(0, variant.queries.rows)[:, None]
        pointers = partial_sums + (matrix.to(tl.int64) * inputs.query_rows + rows) * inputs.key_rows
        inside = (rows < inputs.query_rows) & (keys[None, :] < inputs.key_rows)
        tl.store(pointers + keys[None, :], total, inside)
