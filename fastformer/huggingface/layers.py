"""Runs a Hugging Face layer as a block, unless something has to see the modules within it.

It then runs its stock `forward`, in which the smaller parts are still fused.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Cross, Layout
from fastformer.blocks.run import run
from fastformer.huggingface import families
from fastformer.huggingface.families import Attending
from fastformer.huggingface.masks import layout_of
from fastformer.huggingface.recording import is_unobserved, wants_weights
from fastformer.huggingface.support import calls_registered_attention
from fastformer.nn import chains
from fastformer.nn.leaves import count_inputs
from fastformer.nn.swapping import fuse
from fastformer.structure.matcher import Matcher

_ROWS = Matcher("forward", families.RULES, families.row_of)
_CHUNKS = Matcher("feed_forward_chunk", families.RULES, chains.chain_of)
_TABLES = "position_embeddings"


class WholeLayer(chains.Twin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        recorded = torch.compiler.is_dynamo_compiling() or torch._C._get_tracing_state()
        match = None if recorded else _ROWS.match(self, args, kwargs)
        if match is None:
            return super().forward(*args, **kwargs)
        row, modules = match
        arguments: dict[Any, Any] = dict(enumerate(args), **kwargs)
        x, attention, context = arguments[row.tokens], modules[row.own.module], None
        if (
            type(x) is Tensor
            and x.dim() == 3
            and not (row.clamps_half and x.dtype == torch.float16)
            and is_unobserved([*map(modules.__getitem__, row.bypassed)], kwargs)
            and not (row.nones and wants_weights(attention, kwargs))
        ):
            layout = arguments.get(row.own.mask)
            if not isinstance(layout, Layout):
                causal = row.own.causal
                causal = getattr(attention, "is_causal", True) if causal is None else causal
                handed_on = {}
                for name, slot in row.own.keywords:
                    handed_on[name] = arguments[slot]
                layout = layout_of(layout, x, bool(causal), handed_on)
            if layout is not None and row.cross is not None:
                context = _with_memory(layout, x, row.cross, modules[row.cross.module], arguments)
            elif layout is not None:
                context = Context(layout)
        if context is not None and (rotating := row.own.rotating) is not None:
            rotation = rotating.of_call(arguments[rotating.tables], x)
            context = rotation and context._replace(rotation=rotation)
        if context is None:
            return super().forward(*args, **kwargs)
        out = run(row.block, self, x, context)
        return out if row.nones is None else (out, *[None] * row.nones)

    def feed_forward_chunk(self, *args: Any, **kwargs: Any) -> Any:
        parts = None if kwargs else chains.parts_of(self, _CHUNKS, args)
        if parts is None:
            return super().feed_forward_chunk(*args, **kwargs)  # type: ignore[misc]
        return chains.run(parts, args)


def _with_memory(
    layout: Layout, x: Tensor, cross: Attending, attention: nn.Module, arguments: dict[Any, Any]
) -> Context | None:
    memory, mask = arguments[cross.memory], arguments.get(cross.mask)
    if type(memory) is not Tensor or memory.dim() != 3:
        return None
    if isinstance(mask, Cross):
        return Context(layout, memory, mask.keys) if layout.rows is not None else None
    causal = getattr(attention, "is_causal", True) if cross.causal is None else cross.causal
    if layout.cu_seqlens is not None or memory.shape[0] != x.shape[0] or (causal and mask is None):
        return None
    keys = layout_of(mask, memory, False)
    return None if keys is None or keys.cu_seqlens is not None else Context(layout, memory, keys)


def swap_layers(root: nn.Module) -> list[str]:
    """Returns the name of each layer that is swapped, now or already."""
    names = []
    for module in root.modules():
        if isinstance(module, WholeLayer) or (
            _has_gain(module) and fuse(module, {type(module): WholeLayer})
        ):
            names.append(type(module).__name__)
            _has_chunk(module)  # under its new class, for a compiler to find
    return names


def _is_block(layer: nn.Module) -> bool:
    """Whether it is one in its simplest call: with tokens, any rotary tables, and else None."""
    if not inspect.ismethod(layer.forward):
        return False
    names, count = list(inspect.signature(layer.forward).parameters), count_inputs(layer.forward)
    args = (..., *[... if name == _TABLES else None for name in names[1:count]])
    return _ROWS.match(layer, args, {_TABLES: ...} if _TABLES in names[count:] else {}) is not None


def _has_gain(module: nn.Module) -> bool:
    near = (each for child in module.children() for each in (child, *child.children()))
    if any(map(calls_registered_attention, near)) and _is_block(module):
        return True
    return type(module).__module__.startswith("transformers.") and _has_chunk(module)


def _has_chunk(module: nn.Module) -> bool:
    has_method = hasattr(type(module), _CHUNKS.method)
    return has_method and _CHUNKS.match_tensors(module, 1) is not None
