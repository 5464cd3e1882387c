"""Fills an empty key-value cache beside a block, for training with a config's `use_cache=True`.

The block keeps its keys and values to itself, so they are projected once more. That pays only
where a backward pass follows, which does not come this way unless the cache is used.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fastformer.blocks import reading
from fastformer.blocks.composed import find
from fastformer.blocks.spec import Block
from fastformer.huggingface.rotations import Rotating
from fastformer.structure.links import number_at
from fastformer.structure.symbolic import Node

# While they are empty, their `update` gives back what it gets.
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Caching(NamedTuple):
    cache: int | str  # the layer's argument
    place: str  # the path of the layer's place in it

    def can_fill(self, cache: Any, block: Block, layer: nn.Module) -> bool:
        if not (layer.training and torch.is_grad_enabled()) or type(cache) is not DynamicCache:
            return False
        index = find(layer, self.place)
        if cache.offloading or not 0 <= index < len(cache.layers):
            return False
        if type(cache.layers[index]) not in _PLAIN_LAYERS or cache.get_seq_length(index):
            return False
        return reading.read(block, layer) is not None  # else a hook could see a second call

    def fill(
        self,
        arguments: dict[Any, Any],
        block: Block,
        layer: nn.Module,
        x: Tensor,
        rotating: Rotating | None,
    ) -> None:
        """With the model's own modules and rotation, which settle the dtypes."""
        step: Any = block.steps[0]
        x = x if step.pre is None else find(layer, step.pre)(x)
        shape = -1, find(layer, step.body.head_size)
        key, value = (find(layer, path)(x).unflatten(-1, shape) for path in step.body.inputs[1:])
        if step.body.head_norms is not None:
            key = find(layer, step.body.head_norms[1])(key)
        key, value = key.transpose(1, 2), value.transpose(1, 2)
        if rotating is not None:
            key = rotating.rotate(key[:, :0], key, *arguments[rotating.tables])[1]
        arguments[self.cache].update(key, value, find(layer, self.place))


def before_update(key: Any, value: Any) -> tuple[Caching | None, Any, Any]:
    """Of `key, value = cache.update(key, value, self.layer_idx)`, if that is what made them."""
    match key, value:
        case Node("item", (Node("call") as call, 0)), Node("item", (same, 1)) if call is same:
            match call.args:
                case Node("attribute", (Node("input", (slot,)), "update")), new, other, index, *_:
                    if path := number_at(index):
                        return Caching(slot, path), new, other
    return None, key, value
