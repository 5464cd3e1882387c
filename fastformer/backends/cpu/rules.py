"""Which calls torch runs faster on a CPU. Nothing is timed, so that results repeat bit for bit."""

import functools
import math

import torch
import torch.nn.functional as F

from fastformer.backends import switches
from fastformer.backends.interface import Job, Kind

# The product of a job's sizes, below which our call's fixed cost outweighs what the kernel gains.
# Measured in fp32; without instructions for them, torch's half-precision ops are slow at any size.
_LEAST_WORK = {
    "attention": 2**20,
    "add_layer_norm": 2**19,
    "feed_forward": 2**24,
    "gated_feed_forward": 2**24,
    "linear_cross_entropy": 2**24,
}
_LEAST_WEIGHTS = 2**17  # of a feed-forward net's matrix, from which our products gain at few rows
_MOST_DECODED_QUERIES = 4  # these take our path for decoding, which waits only for memory
_LEAST_SCORES_TO_LEAVE_A_BLOCK = 2**19
_MOST_FORMULA_KEYS = 128
_LONGEST_PROBE = 32  # beyond any vector's lanes


def for_job(job: Job, instruction_set: str) -> str | None:
    kind, work = job.kind, math.prod(job.sizes)
    if switches.has_saved_tensor_hooks():
        return None
    if kind.op == "attention":
        if job.sizes[1] <= _MOST_DECODED_QUERIES and not job.trains:
            return None
        if reason := for_tiles(kind, instruction_set):
            return None if job.in_block and work < _LEAST_SCORES_TO_LEAVE_A_BLOCK else reason
        if not set(kind.features) <= {"causal"}:
            return None
    elif kind.op.endswith("feed_forward") and math.prod(job.sizes[1:]) >= _LEAST_WEIGHTS:
        return None
    if job.in_block or kind.dtype != torch.float32:
        return None
    if work * (kind.head_size or 1) >= _LEAST_WORK.get(kind.op, 0):
        return None
    if kind.op == "attention":
        queries, keys = (min(length, _LONGEST_PROBE) for length in job.sizes[1:])
        if not _torch_shows_nan(queries, keys, "causal" in kind.features):
            return None
    return "torch's own ops have the lower fixed cost, and the call is small"


def for_tiles(kind: Kind, instruction_set: str) -> str | None:
    """With dropout or a learned bias, torch has no fused kernel and builds every score."""
    if kind.dtype != torch.bfloat16 or instruction_set == "amx" or not torch_has_tiles():
        return None
    # Its backward pass is wrong for a row whose whole bias is finfo.min.
    bias = ["bias"] if kind.case and not kind.case.trains else []
    if not set(kind.features) <= {"causal", "grouped", "mask", *bias}:
        return None
    return "torch multiplies bf16 on this CPU's AMX tiles, and these kernels do not"


def prefers_formula(job: Job) -> bool:
    """Over torch's fused kernel. On AMX tiles, batched products beat it for short sequences."""
    is_plain = job.kind.dtype == torch.bfloat16 and not job.kind.features
    return is_plain and job.trains and job.sizes[2] <= _MOST_FORMULA_KEYS


@functools.cache
def torch_has_tiles() -> bool:
    """Linux may refuse a process the tiles, though the CPU has them."""
    return torch.backends.mkldnn.is_available() and torch.cpu._init_amx()


@functools.cache
def _torch_shows_nan(queries: int, keys: int, is_causal: bool) -> bool:
    """Over less than a vector of keys, torch may take a row of NaN for a masked one."""
    query, key = (torch.ones(1, 1, n, 8, dtype=torch.float, device="cpu") for n in (queries, keys))
    out = F.scaled_dot_product_attention(query * math.nan, key, key, is_causal=is_causal)
    return bool(out.isnan().all())
