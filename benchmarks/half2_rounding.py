"""A fast model of the P100's fp16 product. A test holds it to the emulated kernel, bit for bit."""

import ctypes
import functools
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import nvidia
from fastformer.backends.cuda import emulator, matmul, source
from fastformer.backends.cuda.matmul import TILE

terms: Counter[int | str] = Counter()  # of all products so far, by their chain or as "redone"


def multiply(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    accumulate: bool = False,
    full_range: bool = False,
) -> None:
    """As `Backend.matmul`, for fp16 operands on the CPU."""
    (rows, depth), columns = a.shape, b.shape[1]
    multiprocessors = nvidia.card(matmul.ARCHITECTURE).multiprocessors
    chain, split_depth = matmul.schedule(matmul.layout(a, b), rows, columns, depth, multiprocessors)
    left = F.pad(a.float(), (0, 0, 0, -rows % TILE)).contiguous().view(-1, TILE, depth)
    right = F.pad(b.float(), (0, -columns % TILE)).unflatten(1, (-1, TILE))
    right = right.transpose(0, 1).contiguous()
    sums = torch.zeros(len(left), len(right), TILE, TILE)
    blocks = range(len(left)), range(len(right)), range(0, depth, split_depth)
    for i, j, begin in itertools.product(*blocks):
        addresses = (each.data_ptr() for each in (left[i], right[j], sums[i, j]))
        end = min(begin + split_depth, depth)
        is_redone = _add_block()(*addresses, depth, begin, end, chain)
        terms["redone" if is_redone else chain] += end - begin
    result = sums.transpose(1, 2).reshape(len(left) * TILE, -1)[:rows, :columns]
    addend = out if accumulate else bias
    out.copy_(result if addend is None else result + addend)


@functools.cache
def _add_block() -> Any:
    emulator._run_grid()  # which has the conversions, for a processor without them
    text = source.amalgamate(Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8"))
    function = emulator._load(
        "half2_rounding", text, emulator.half2_flags(), ctypes.RTLD_LOCAL
    ).add_block
    function.argtypes, function.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int] * 4, ctypes.c_bool
    return function
