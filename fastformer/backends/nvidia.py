"""The limits of each architecture, from the CUDA programming guide's table of capabilities."""

from typing import NamedTuple


class Limits(NamedTuple):
    shared_per_block: int
    shared_per_multiprocessor: int
    multiprocessors: int  # of the card that the emulator stands in for


_KB = 1024
LIMITS = {
    60: Limits(48 * _KB, 64 * _KB, 56),  # P100
    61: Limits(48 * _KB, 96 * _KB, 30),  # P40
    62: Limits(48 * _KB, 64 * _KB, 2),  # Jetson TX2
    70: Limits(96 * _KB, 96 * _KB, 80),  # V100
    72: Limits(96 * _KB, 96 * _KB, 8),  # Jetson Xavier
    75: Limits(64 * _KB, 64 * _KB, 40),  # T4
    80: Limits(163 * _KB, 164 * _KB, 108),  # A100
    86: Limits(99 * _KB, 100 * _KB, 72),  # A10
    87: Limits(163 * _KB, 164 * _KB, 16),  # Jetson Orin
    89: Limits(99 * _KB, 100 * _KB, 58),  # L4
    90: Limits(227 * _KB, 228 * _KB, 132),  # H100
    100: Limits(227 * _KB, 228 * _KB, 148),  # B200
    103: Limits(227 * _KB, 228 * _KB, 148),  # B300
}


def card(architecture: int) -> Limits:
    """An architecture that is not listed gets the least that any card since Ampere offers."""
    return LIMITS.get(architecture, LIMITS[86])
