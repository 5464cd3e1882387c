"""Runs a layer: as one autograd node where it can, and else as composed ops."""

from typing import Any

from torch import Tensor, nn

from fastformer.blocks import composed, fused
from fastformer.blocks.composed import Context
from fastformer.blocks.spec import Block
from fastformer.ops.checking import watcher


def run(
    block: Block, layer: nn.Module, x: Tensor, context: Context, normalized: Tensor | None = None
) -> Any:
    """The layer's output, shaped as `x`; with a closing norm, that and its normalised form.

    `normalized` is what the layer before gave as such, and stands for the first step's norm.
    """
    if context.cache is None and context.weights is None and not watcher():
        result = fused.try_run(block, layer, x, normalized, context)
        if result is not None:
            return result
    return composed.run(block, layer, x, normalized, context)
