"""Adam over a table of tensors, which fastformer/backends/reference/adam.py describes.

A program takes one chunk of one tensor. `adam_squares` leaves a sum for each chunk, one program of
`adam_judge` adds those in a fixed order and counts the step, and `adam_update` does the rest.

Addresses come from the table, so their alignment is known only at run time. A chunk is therefore
walked in two loops: whole blocks by vectors, and then whatever is left by single elements.
"""

import triton
import triton.language as tl
from fastformer.triton_kernels.numerics import device_function, narrow, store_rounded, widen

BLOCK = tl.constexpr(1024)
_COLUMNS = tl.constexpr(8)  # of both tables


@device_function
def _find_chunk(places: tl.tensor, tensors: tl.tensor, chunk: tl.constexpr) -> tuple:
    """The tensor's number, and the range of its elements."""
    high = tensors + tl.zeros((), tl.int64)
    low = high * 0
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(places + middle * _COLUMNS + 7) <= tl.program_id(0)
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = (tl.program_id(0) - tl.load(places + low * _COLUMNS + 7)) * chunk
    return low, start, tl.minimum(start + chunk, tl.load(places + low * _COLUMNS + 6))


@device_function
def _floats(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.float32))


@device_function
def _end_of_vectors(start: tl.tensor, end: tl.tensor, joined_addresses: tl.tensor) -> tl.tensor:
    return tl.where((joined_addresses & 15) == 0, end - (end - start) % BLOCK, start)


@device_function
def _block(
    address: tl.tensor, start: tl.tensor, vectors: tl.constexpr, dtype: tl.constexpr = tl.float32
) -> tl.tensor:
    size: tl.constexpr = dtype.primitive_bitwidth // 8
    first = (address + start * size).to(tl.pointer_type(dtype))
    if vectors:  # of four elements in any dtype, so that a thread keeps the same ones
        first = tl.multiple_of(first, 4 * size)
    return first + tl.arange(0, BLOCK)


@device_function
def _inside(start: tl.tensor, end: tl.tensor, vectors: tl.constexpr) -> tl.tensor:
    return tl.full((BLOCK,), 1, tl.int1) if vectors else start + tl.arange(0, BLOCK) < end


@device_function
def _bias_correction(share: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 − (1 − share) ** step, by doubling. The power itself would cancel in fp32."""
    total, bits = share * 0, step.to(tl.int32)
    while bits > 0:
        total = tl.where((bits & 1) != 0, total + share * (1 - total), total)
        share, bits = share + share * (1 - share), bits >> 1
    return total


@triton.jit
def adam_squares(
    places: tl.tensor, tensors: tl.tensor, scale: tl.tensor, sums: tl.tensor, chunk: tl.constexpr
) -> None:
    tensor, start, end = _find_chunk(places, tensors, chunk)
    grad, total = tl.load(places + tensor * _COLUMNS + 1), tl.zeros((BLOCK,), tl.float32)
    factor = 1.0
    if scale is not None:
        factor = tl.div_rn(1.0, tl.load(scale))
    for vectors in tl.static_range(1, -1, -1):
        stop = _end_of_vectors(start, end, grad) if vectors else end
        while start < stop:
            g = tl.load(_block(grad, start, vectors), _inside(start, end, vectors), 0.0) * factor
            total += g * g
            start += BLOCK
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def adam_judge(
    places: tl.tensor,
    tensors: tl.tensor,
    scale: tl.tensor,
    overflowed: tl.tensor,
    max_norm: tl.tensor,
    sums: tl.tensor,
    sum_count: tl.tensor,
    outcome: tl.tensor,
) -> None:
    total, start = tl.zeros((BLOCK,), tl.float32), tl.zeros((), tl.int64)
    if sums is not None:
        while start < sum_count:
            at = start + tl.arange(0, BLOCK)
            total += tl.load(sums + at, at < sum_count, 0.0)
            start += BLOCK
    norm = tl.sqrt_rn(tl.sum(total))
    clip, skipped = max_norm / (norm + 1e-6), tl.zeros((), tl.float32)
    factor = tl.where(clip > 1, 1.0, clip)  # NaN stays NaN
    if overflowed is not None:
        skipped = tl.where(tl.load(overflowed) != 0, 1.0, skipped)
    if scale is not None:
        factor = tl.div_rn(factor, tl.load(scale))
        skipped = tl.where(norm < float("inf"), skipped, 1.0)
    tl.store(outcome, norm)
    tl.store(outcome + 1, skipped)
    tl.store(outcome + 2, factor)

    start = tl.zeros((), tl.int64)
    while start < tensors:
        rows = start + tl.arange(0, BLOCK)
        steps = tl.load(places + rows * _COLUMNS + 4, rows < tensors, 0)
        steps = steps.to(tl.pointer_type(tl.float32))
        tl.store(steps, tl.load(steps, rows < tensors) + (1 - skipped), rows < tensors)
        start += BLOCK


@triton.jit
def adam_update(
    places: tl.tensor,
    options: tl.tensor,
    tensors: tl.tensor,
    outcome: tl.tensor,
    chunk: tl.constexpr,
    copy_type: tl.constexpr,
) -> None:
    tensor, start, end = _find_chunk(places, tensors, chunk)
    place, own = places + tensor * _COLUMNS, options + tensor * _COLUMNS
    weight, grad = tl.load(place), tl.load(place + 1)
    mean, square = tl.load(place + 2), tl.load(place + 3)
    step, copy = tl.load(_floats(place + 4)), tl.load(place + 5)
    mean_share, square_decay, square_share = tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    eps, l2, shrink = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    updates, factor = tl.load(outcome + 1) == 0, tl.load(outcome + 2) * tl.load(own + 7)
    step_size = tl.div_rn(tl.load(own), _bias_correction(mean_share, step))
    boost = tl.div_rn(1.0, tl.sqrt_rn(_bias_correction(square_share, step)))

    for vectors in tl.static_range(1, -1, -1):
        stop = _end_of_vectors(start, end, weight | grad | mean | square | copy) if vectors else end
        while start < stop:
            inside, weights = _inside(start, end, vectors), _block(weight, start, vectors)
            w = tl.load(weights, inside)
            if updates:
                means, squares = _block(mean, start, vectors), _block(square, start, vectors)
                g = tl.load(_block(grad, start, vectors), inside) * factor
                g = tl.where(l2 != 0, g + l2 * w, g)
                m = tl.load(means, inside)
                m += mean_share * (g - m)
                v = square_decay * tl.load(squares, inside) + square_share * g * g
                w = w * shrink - step_size * m / (tl.sqrt_rn(v) * boost + eps)
                tl.store(weights, w, inside)
                tl.store(means, m, inside)
                tl.store(squares, v, inside)
            if copy_type is not None:  # noqa: SIM102 (one test is at compile time)
                if copy != 0:
                    store_rounded(_block(copy, start, vectors, copy_type), w, inside)
            start += BLOCK


@triton.jit
def adam_mend(
    places: tl.tensor, tensors: tl.tensor, chunk: tl.constexpr, copy_type: tl.constexpr
) -> None:
    """Writes a chunk's copy anew if any of its first elements is out of date."""
    tensor, start, end = _find_chunk(places, tensors, chunk)
    weight = _floats(places + tensor * _COLUMNS)
    copy = tl.load(places + tensor * _COLUMNS + 5).to(tl.pointer_type(copy_type))
    first = start + tl.arange(0, 256)
    wanted = widen(narrow(tl.load(weight + first, first < end), copy_type))
    differs = (wanted != widen(tl.load(copy + first, first < end))) & (first < end)
    start = tl.where(tl.max(differs.to(tl.int32)) > 0, start, end)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        store_rounded(copy + at, tl.load(weight + at, at < end), at < end)
        start += BLOCK
