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
from fastformer.huggingface.empty_rows import leaves_a_query_no_key
from fastformer.huggingface.families import Attending, Row
from fastformer.huggingface.masks import layout_of
from fastformer.huggingface.packing.relative import T5Attention
from fastformer.huggingface.recording import is_unobserved, wants_weights
from fastformer.huggingface.support import calls_registered_attention
from fastformer.nn import chains
from fastformer.nn.leaves import count_inputs
from fastformer.nn.swapping import fuse
from fastformer.structure.matcher import Matcher
from fastformer.structure.symbolic import TWINS

TWINS.add(T5Attention.forward.__code__)  # given a bias, as in any block, it only passes the call on

_ROWS = Matcher("forward", families.RULES, families.row_of)
_CHUNKS = Matcher("feed_forward_chunk", families.RULES, chains.chain_of)
_POSITIONS = ("position_embeddings", "position_bias")


class WholeLayer(chains.Twin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        recorded = torch.compiler.is_dynamo_compiling() or torch._C._get_tracing_state()
        match = None if recorded else _ROWS.match(self, args, kwargs)
        if match is None:
            return super().forward(*args, **kwargs)
        row, modules = match
        arguments: dict[Any, Any] = dict(enumerate(args), **kwargs)
        x, caching = arguments[row.tokens], row.own.caching
        context = None
        if (
            (caching is None or caching.can_fill(arguments[caching.cache], row.block, self))
            and type(x) is Tensor
            and x.dim() == 3
            and not (row.clamps_half and x.dtype == torch.float16)
            and not (row.casts_for and _mixes_dtypes(modules, row.casts_for, x))
            and is_unobserved([*map(modules.__getitem__, row.bypassed)], kwargs)
            and not (row.rest and wants_weights(modules[row.own.module], kwargs))
        ):
            context = _context(row, modules, arguments, x)
        if context is None:
            return super().forward(*args, **kwargs)
        out = run(row.block, self, x, context)
        if caching is not None:
            caching.fill(arguments, row.block, self, x, row.own.rotating)
        return out if row.rest is None else (out, *map(arguments.get, row.rest))

    def feed_forward_chunk(self, *args: Any, **kwargs: Any) -> Any:
        parts = None if kwargs else chains.parts_of(self, _CHUNKS, args)
        if parts is None:
            return super().feed_forward_chunk(*args, **kwargs)  # type: ignore[misc]
        return chains.run(parts, args)


def _mixes_dtypes(modules: list[Any], indices: tuple[int, ...], x: Tensor) -> bool:
    return {modules[index].weight.dtype for index in indices} != {x.dtype}


def _context(row: Row, modules: list[Any], arguments: dict[Any, Any], x: Tensor) -> Context | None:
    """None if only the stock layer can serve these masks, biases and tables."""
    own, cross = row.own, row.cross
    layout = arguments.get(own.mask)
    if not isinstance(layout, Layout):
        causal = own.causal
        causal = getattr(modules[own.module], "is_causal", True) if causal is None else causal
        handed_on = {}
        for name, slot in own.keywords:
            handed_on[name] = arguments[slot]
        if (layout := layout_of(layout, x, bool(causal), handed_on)) is None:
            return None
    context: Context | None = Context(layout)
    if cross is not None:
        context = _with_memory(layout, x, cross, modules[cross.module], arguments)
        if context is not None and cross.bias is not None:
            keys = _biased(context.memory_layout, arguments[cross.bias], layout)
            context = keys and context._replace(memory_layout=keys)
    if context is not None and own.bias is not None:
        bias = arguments[own.bias]
        if type(bias) is Tensor and bias.dim() == 2 and bias.numel() and layout.rows is not None:
            if _has_query_without_key(layout):
                return None
            context = context._replace(relative_bias=bias.contiguous())
        else:
            keys = _biased(layout, bias, layout)
            context = keys and context._replace(layout=keys)
    if context is not None and own.rotating is not None:
        rotation = own.rotating.of_call(arguments[own.rotating.tables], x)
        context = rotation and context._replace(rotation=rotation)
    return context


def _biased(keys: Any, bias: Any, queries: Layout) -> Layout | None:
    """Packed tokens get an empty table for no bias."""
    if type(bias) is not Tensor or not bias.is_floating_point() or _has_query_without_key(keys):
        return None
    if queries.cu_seqlens is not None:
        return keys if queries.rows is not None and bias.shape == (0, 0) else None
    return keys.restricted(bias.contiguous()) if bias.dim() == 4 else None


def _has_query_without_key(keys: Layout) -> bool:
    """Beside a bias, stock adds its mask, and such a query then attends to everything."""
    return keys.causal and keys.mask is not None and leaves_a_query_no_key(keys, keys.length)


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
    return names


def prepare_for_compiler(root: nn.Module) -> None:
    """It learns no dataflow itself, and one that is known holds only for the final classes."""
    for module in root.modules():
        if isinstance(module, WholeLayer):
            _has_chunk(module)


def _is_block(layer: nn.Module) -> bool:
    """Whether it is one in its simplest call: with tokens, their positions, and else None."""
    if not inspect.ismethod(layer.forward):
        return False
    names, count = list(inspect.signature(layer.forward).parameters), count_inputs(layer.forward)
    args = (..., *[... if name in _POSITIONS else None for name in names[1:count]])
    kwargs = {name: ... for name in names[count:] if name in _POSITIONS}
    return any(_ROWS.match(layer, args, each) is not None for each in (kwargs, {}))


def _has_gain(module: nn.Module) -> bool:
    children = [
        each
        for child in module.children()
        for each in (child if type(child) is nn.ModuleList else [child])
    ]
    near = (each for child in children for each in (child, *child.children()))
    if any(map(calls_registered_attention, near)) and _is_block(module):
        return True
    return type(module).__module__.startswith("transformers.") and _has_chunk(module)


def _has_chunk(module: nn.Module) -> bool:
    has_method = hasattr(type(module), _CHUNKS.method)
    return has_method and _CHUNKS.match_tensors(module, 1) is not None
