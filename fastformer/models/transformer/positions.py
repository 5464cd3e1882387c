"""Sinusoids, for adding to embeddings and for rotating queries and keys."""

import torch
from torch import Tensor

from fastformer.blocks.composed import Rotation
from fastformer.ops.arguments import count


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[N, width] in fp32, sines in the even columns and cosines in the odd."""
    angles = _angles(positions, width)
    return torch.stack((angles.sin(), angles.cos()), dim=2).flatten(1)[:, :width]


def sinusoids_2d(
    rows: int, columns: int, width: int, *, device: torch.device | str | None = None
) -> Tensor:
    """[rows · columns, width] in fp32, to add to an image's patches in reading order.

    The first half of the features are the sinusoids of a patch's row, and the rest of its column.
    """
    rows, columns = count("rows", rows), count("columns", columns)
    if count("width", width) % 2 or not width:
        raise ValueError(f"width must be even and positive, not {width}")
    patches = torch.arange(rows * columns, device=device)
    return torch.cat([sinusoids(p, width // 2) for p in (patches // columns, patches % columns)], 1)


def rotation(positions: Tensor, head_size: int) -> Rotation:
    angles = _angles(positions, head_size)
    return Rotation(angles.cos(), angles.sin(), head_size // 2)


def _angles(positions: Tensor, width: int) -> Tensor:
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width
    return positions[:, None] * 10000**-exponents
