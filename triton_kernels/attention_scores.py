"""From a tile of Q·Kᵀ to its scores, for the forward and the backward kernels alike.

`queries` and `keys` are indices within the sequence, shaped to broadcast against the tile, so the
same code serves a tile and its transpose.
"""

import triton.language as tl
from fastformer.triton_kernels.attention_inputs import Inputs, Sequence, head_start, row_offsets
from fastformer.triton_kernels.numerics import (
    INTERPRETED,
    MINUS_INFINITY,
    device_function,
    tanh,
    widen,
)
from fastformer.triton_kernels.view import View


@device_function
def _load_term(
    view: View,
    varies: tl.constexpr,
    sequence: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """A mask or a bias, read only along the axes on which it varies."""
    start = head_start(view, sequence.number, head)
    if varies == "key":
        offsets, inside = keys, keys < sequence.key_length
    else:
        offsets = row_offsets(view, queries, variant.queries.far)
        inside = queries < sequence.query_length
        if varies == "pair":
            # Rows are padded to 16-byte vectors, and a bound between vectors keeps loads whole.
            vector: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
            offsets = offsets + keys
            inside = inside & (keys < (sequence.key_length + (vector - 1)) // vector * vector)
    return tl.load(start + offsets, inside, other=0)


@device_function
def load_bias(
    inputs: Inputs,
    sequence: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    varies: tl.constexpr = variant.bias_varies
    bias = _load_term(inputs.bias, varies, sequence, head, queries, keys, variant)
    return widen(bias)


@device_function
def present_keys(
    inputs: Inputs, sequence: Sequence, head: tl.tensor, keys: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    """The keys that exist and are not padding. The others may hold NaN."""
    present = keys < sequence.key_length
    if variant.mask_varies == "key":
        present = present & (
            _load_term(inputs.mask, "key", sequence, head, None, keys, variant) != 0
        )
    if variant.bias_varies == "key":
        present = present & (
            load_bias(inputs, sequence, head, None, keys, variant) != MINUS_INFINITY
        )
    return present


@device_function
def hide_origin(mask: tl.tensor) -> tl.tensor:
    """The identity. Triton lays a product out for 8-bit operands, at twice the instructions, if it
    can trace one of them back to a load of bytes; it does not look through a reduction.
    """
    if not INTERPRETED:
        mask = tl.max(tl.expand_dims(mask.to(tl.int32), -1), -1) != 0
    return mask


@device_function
def allowed_pairs(
    inputs: Inputs,
    sequence: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    present: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """Narrows `present` by the window, and by a mask that varies with the query."""
    if inputs.window_left is not None:
        present = present & (keys >= queries + (sequence.shift - inputs.window_left.to(tl.int32)))
    if inputs.window_right is not None:
        present = present & (keys <= queries + (sequence.shift + inputs.window_right.to(tl.int32)))
    varies: tl.constexpr = variant.mask_varies
    if varies == "query" or varies == "pair":
        mask = _load_term(inputs.mask, varies, sequence, head, queries, keys, variant)
        present = present & hide_origin(mask != 0)
    return present


@device_function
def table_column(inputs: Inputs, ahead: tl.tensor) -> tl.tensor:
    """Of the relative bias, for a key this far ahead of a query's position."""
    radius = inputs.relative_bias.radius.to(tl.int32)
    return tl.minimum(tl.maximum(ahead + radius, 0), 2 * radius)


@device_function
def tile_scores(
    products: tl.tensor,
    inputs: Inputs,
    sequence: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    """Scores before masking. They are never scaled by log₂e, which a huge bias would overflow."""
    scores = products
    if inputs.softcap is not None:
        scores = tanh(products * (inputs.scale / inputs.softcap)) * inputs.softcap
    elif not variant.raw_scores:
        scores = products * inputs.scale
    if inputs.bias is not None:
        scores = scores + load_bias(inputs, sequence, head, queries, keys, variant)
    if inputs.relative_bias is not None:
        row = inputs.relative_bias.table + head * (2 * inputs.relative_bias.radius + 1)
        scores = scores + tl.load(row + table_column(inputs, keys - (queries + sequence.shift)))
    if inputs.slopes is not None:
        distance = (queries + sequence.shift).to(tl.float32) - keys.to(tl.float32)
        scores = scores - tl.load(inputs.slopes + head) * tl.abs(distance)
    return scores


@device_function
def drop_weights(weights: tl.tensor, kept: tl.tensor, inputs: Inputs) -> tl.tensor:
    # Given a literal zero, LLVM would round first, and unpack each pair of halves to select.
    return tl.where(kept, weights, inputs.keep_scale * 0)


@device_function
def through_softcap(grad_scores: tl.tensor, products: tl.tensor, inputs: Inputs) -> tl.tensor:
    if inputs.softcap is not None:
        capped = tanh(products * (inputs.scale / inputs.softcap))
        grad_scores = grad_scores * (1 - capped * capped)
    return grad_scores
