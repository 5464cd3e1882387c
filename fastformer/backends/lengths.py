"""How long attention's sequences are, as far as shapes and hints tell. No tensor is read."""

from typing import Any

MAX_ROWS = 2**29  # GPU kernels add positions and windows in 32 bits
# Up to here, small tiles save more on padding than they lose in reuse of their operands.
SHORT = 64
# The scores that small tiles save on a short sequence, about.
_SAVED_SCORES = 8192


def check_rows(queries: int, keys: int, kernels: str) -> None:
    if max(queries, keys) >= MAX_ROWS:
        raise ValueError(
            f"query has {queries} rows and key {keys}; "
            f"the {kernels} kernels take fewer than {MAX_ROWS}"
        )


def typical_length(rows: int, sequences: int, longest: int = 0) -> int:
    """Of packed sequences. `longest` is a hint: it may be 0, too small, or a loose bound.

    The mean, unless part of the buffer must be unused, or one sequence may outweigh all the others.
    """
    mean = -(-rows // max(sequences, 1))
    if not 0 < longest <= rows:
        return mean
    return longest if longest * longest > _SAVED_SCORES * sequences else min(mean, longest)


def typical_lengths(inputs: Any) -> tuple[int, int]:
    """Of the queries and of the keys, for attention's `Inputs`."""
    query, key, offsets = inputs.query, inputs.key, inputs.cu_seqlens_q
    if offsets is None:
        return query.shape[2], key.shape[2]
    sequences = offsets.numel() - 1
    return (
        typical_length(query.shape[0], sequences, inputs.max_seqlen_q),
        typical_length(key.shape[0], sequences, inputs.max_seqlen_k),
    )


def are_short(inputs: Any) -> bool:
    """Whether the call takes a GPU's small tiles. Any tile gives right results for any lengths."""
    return max(typical_lengths(inputs)) <= SHORT
