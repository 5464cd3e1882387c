"""Rotary positions over strided [A, B, C, size] tensors. A tile's rows are heads."""

import triton
import triton.language as tl
from fastformer.triton_kernels.numerics import device_function, store_rounded, widen
from fastformer.triton_kernels.rows import tile_at
from fastformer.triton_kernels.view import View


@device_function
def _heads(view: View, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return view.pointer + a * view.strides[0] + b * view.strides[1] + c * view.strides[2]


@triton.jit
def rotary(
    x: View,
    cos: View,
    sin: View,
    out: View,  # may be `x`
    count: tl.tensor,  # A·B·C
    size_b: tl.tensor,
    size_c: tl.tensor,
    sign: tl.tensor,  # of sin
    tiling: tl.constexpr,  # its width is the pairs
    copied: tl.constexpr,  # features past the pairs
    interleaved: tl.constexpr,
) -> None:
    band, chunk = tl.program_id(0) // tiling.chunks, tl.program_id(0) % tiling.chunks
    tile = tile_at(band, chunk, count, tiling)
    line, c = tile.rows // size_c, tile.rows % size_c
    a, b = line // size_b, line % size_b
    source, target, present = _heads(x, a, b, c), _heads(out, a, b, c), tile.rows < count
    cosines = widen(tl.load(_heads(cos, a, b, c) + tile.columns, tile.inside))
    sines = widen(tl.load(_heads(sin, a, b, c) + tile.columns, tile.inside)) * sign

    if interleaved:
        columns = chunk * (tiling.columns * 2) + tl.arange(0, tiling.columns * 2)[None, :]
        inside = present & (columns < tiling.width * 2)
        values = widen(tl.load(source + columns, inside))
        u, v = tl.split(tl.reshape(values, (tiling.rows, tiling.columns, 2)))
    else:
        u = widen(tl.load(source + tile.columns, tile.inside))
        v = widen(tl.load(source + tiling.width + tile.columns, tile.inside))
    u, v = u * cosines - v * sines, v * cosines + u * sines
    if interleaved:
        values = tl.reshape(tl.join(u, v), (tiling.rows, tiling.columns * 2))
        store_rounded(target + columns, values, inside)
    else:
        store_rounded(target + tile.columns, u, tile.inside)
        store_rounded(target + tiling.width + tile.columns, v, tile.inside)

    for start in range(0, copied, tiling.chunks * tiling.columns):
        rest = tiling.width * 2 + start + tile.columns
        within = present & (start + tile.columns < copied)
        tl.store(target + rest, tl.load(source + rest, within), within)
