"""Dropout, which is the same in every op.

A seed is one int64 on the inputs' device, or None for no draw. An element is dropped when 16 random
bits, a function of the seed and the element's position, are below `drop_threshold(dropout_p)`; the
rest are multiplied by `keep_scale(dropout_p)`.
"""


def drop_threshold(dropout_p: float) -> int:
    """From 0 (keep all) to 65536 (drop all)."""
    return round(dropout_p * 65536)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
