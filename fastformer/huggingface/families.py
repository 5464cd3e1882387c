"""Reads a layer's dataflow as a block: its row of attribute paths. No family is known by name.

    layer     = step ...
    step      = [norm] (x + [dropout] [norm] body([norm] x))
    body      = attention | feed_forward
    attention = linear(merge(registered attention([rotated] [norm] heads(linear) × 3, mask)))
    feed_forward = linear([dropout] (activation(linear) [* linear]))

That is BERT's layer, BART's, ViT's, GPT-2's, Llama's and Gemma's. Another kind of body is one more
function in `_BODIES`. Each takes the body's last node, and gives its spec and its first node.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import activations as stock_activations
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D, apply_chunking_to_forward

from fastformer.backends import activations
from fastformer.blocks import leaves
from fastformer.blocks.spec import (
    Attention,
    Block,
    Dropout,
    FeedForward,
    GatedFeedForward,
    Rate,
    Step,
)
from fastformer.huggingface import caches, heads, rotations
from fastformer.huggingface.internals import (
    IMPLEMENTATION_ATTRIBUTE,
    IMPLEMENTATION_PROPERTY,
    only_passes_on,
)
from fastformer.huggingface.support import NAME
from fastformer.nn import norms
from fastformer.structure.conditions import Path
from fastformer.structure.links import gate_of, link_of, number_at
from fastformer.structure.symbolic import Node, Rules, Trace, Unknown

leaves.LINEARS[Conv1D] = True
activations.NAMES |= {
    stock_activations.GELUActivation: "gelu",
    stock_activations.GELUTanh: "gelu_tanh",
    stock_activations.NewGELUActivation: "gelu_tanh",
    stock_activations.FastGELUActivation: "gelu_tanh",
    stock_activations.SiLUActivation: "silu",
}

Slot = int | str  # an argument's position or keyword
Body = Attention | FeedForward | GatedFeedForward

# The keywords with which `attention_forward` computes more than a block's attention.
_EXTRAS = {"s_aux", "sinks", "indices", "block_indices"}
_EXTRAS |= {"output_attentions"}


class Attending(NamedTuple):
    """How a step calls the registered attention."""

    module: int
    mask: Slot | None
    memory: Slot | None
    causal: bool | None  # None leaves it to the module
    keywords: tuple[tuple[str, Slot], ...]  # the layer's arguments that it hands on
    rotating: rotations.Rotating | None
    caching: caches.Caching | None
    bias: Slot | None  # T5's, for the tokens' positions


class Row(NamedTuple):
    """Modules are known by the trace's indices."""

    block: Block
    tokens: Slot
    own: Attending
    cross: Attending | None
    bypassed: tuple[int, ...]  # the modules that the block does not call: self-attention first
    rest: tuple[Slot | None, ...] | None  # what follows the tokens, if the layer returns a tuple
    clamps_half: bool  # it does more to float16 tokens
    # It casts in a way of its own unless these modules' weights have the tokens' dtype.
    casts_for: tuple[int, ...]


def _is_linear(module: Any) -> bool:
    """Adapters and quantised layers have the attribute too."""
    return type(module) in leaves.LINEARS or hasattr(module, "in_features")


def _is_norm(module: Any) -> bool:
    return any("Norm" in base.__name__ for base in type(module).__mro__)


def _is_read_through(module: nn.Module) -> bool:
    if type(module) is nn.Identity:
        return True
    is_part = _is_linear(module) or _is_norm(module)
    return bool(module._modules) and not is_part


def _in_one_chunk(function: Callable[..., Any], size: Any, axis: Any, *tensors: Any) -> Any:
    if size > 0:
        raise Unknown("the feed-forward net runs in chunks")
    return function(*tensors)


RULES = Rules(_is_read_through, only_passes_on, {apply_chunking_to_forward: _in_one_chunk})


def row_of(trace: Trace, result: Any) -> Row:
    """Raises `Unknown` if the layer is no block."""
    node, *rest = result if type(result) is tuple and result else (result,)
    reader = _Reader(trace)
    steps: list[Step] = []
    sums = []
    while not (isinstance(node, Node) and node.op == "input"):
        sums.append(node)
        step, node = reader.step(node)
        steps.insert(0, step)

    own = [each for each in reader.attending if each.memory is None]
    cross = [each for each in reader.attending if each.memory is not None]
    _require(len(own) == 1 and len(cross) <= 1 and len(set(reader.linears)) == len(reader.linears))
    _require(own[0].caching is None or (isinstance(steps[0].body, Attention) and not cross))
    clamps = [test for test in trace.dtypes_ruled_out if test.op == "eq"]
    for test in clamps:
        _require(test.args[0].args[0] in sums and test.args[1].args[0] is torch.float16)
    casts_for = [reader.cast_for(test) for test in trace.dtypes_ruled_out if test.op == "ne"]
    return Row(
        _shared_block(tuple(steps)),
        node.args[0],
        own[0],
        cross[0] if cross else None,
        tuple(dict.fromkeys([own[0].module, *map(trace.index, trace.entered + reader.head_norms)])),
        tuple(map(reader.returned, rest)) if type(result) is tuple else None,
        bool(clamps),
        tuple(map(trace.index, casts_for + reader.rms_norms)),
    )


_shared_block = functools.cache(Block)  # plans are kept by a block's identity


def _require(condition: Any) -> None:
    if not condition:
        raise Unknown("the layer is no block")


class _Reader:
    """Goes through the dataflow backwards."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.attending: list[Attending] = []
        self.attention_calls: list[Node] = []
        self.linears: list[str] = []
        self.rms_norms: list[Path] = []
        self.head_norms: list[Path] = []  # a hook would see their axes in another order

    def step(self, node: Any) -> tuple[Step, Node]:
        post, node = self.norm(node)
        _require(isinstance(node, Node) and node.op == "add")
        # The residual is the older of the two.
        order = [*self.trace.inputs.values(), *self.trace.operations]
        _require(all(isinstance(each, Node) and each in order for each in node.args))
        residual, update = sorted(node.args, key=order.index)
        dropout, update = self.dropout(update)
        inner, update = self.norm(update)
        found = next(filter(None, (read(self, update) for read in _BODIES)), None)
        if found is None:
            raise Unknown("the layer has another kind of body")
        body, start = found
        pre, start = (None, start) if start is residual else self.norm(start)
        _require(start is residual)
        return Step(body, pre, post, dropout, inner), residual

    def returned(self, node: Any) -> Slot | None:
        """An argument, or attention weights, which are None unless someone asks for them."""
        match node:
            case Node("item", (call, 1)) if call in self.attention_calls:
                return None
        return None if node is None else _slot(node)

    def cast_for(self, test: Node) -> Path:
        """The projection, of `x.dtype != projection.weight.dtype` just before `projection(x)`."""
        x, weight = (side.args[0] for side in test.args)
        _require(weight.op == "part" and weight.args[0][-1] == "weight")
        path = ".".join(weight.args[0][:-1])
        _require((path, x) in [self.optional(node, _is_linear) for node in self.trace.operations])
        return weight.args[0][:-1]

    def optional(self, node: Any, fits: Callable[[Any], bool]) -> tuple[str | None, Any]:
        """The path of the submodule that made this node, and its input; or None and the node."""
        match node:
            case Node("call", (Node("part", (path, module)), Node() as x), keywords):
                if not keywords and isinstance(module, nn.Module) and fits(module):
                    return ".".join(path), x
        return None, node

    def norm(self, node: Any) -> tuple[str | None, Any]:
        path, x = self.optional(node, _is_norm)
        if path is not None and norms.kind_of(self.module(path)):  # which tells blocks of its class
            _require(self.module(path).weight.dim() == 1)
            self.rms_norms.append(tuple(path.split(".")))
        return path, x

    def module(self, path: str) -> Any:
        return self.trace.modules.get(tuple(path.split(".")))

    def linear(self, node: Any) -> tuple[str, Any]:
        path, x = self.optional(node, _is_linear)
        if path is None:
            raise Unknown("a projection is missing")
        self.linears.append(path)
        return path, x

    def dropout(self, node: Any) -> tuple[Dropout, Any]:
        match link_of(node):
            case (Rate() as rate, x):
                return rate, x
        return self.optional(node, lambda module: isinstance(module, nn.Dropout))

    def feed_forward(self, node: Any) -> tuple[Body, Node] | None:
        second, node = self.linear(node)
        dropout, node = self.dropout(node)
        if gate := gate_of(node):
            _require(all(_is_linear(self.module(path)) for path in gate.inputs))
            self.linears += gate.inputs
            return GatedFeedForward(gate.inputs, gate.activation, second, dropout), gate.x
        activation, node = link_of(node) or (None, node)
        if activation is None or isinstance(activation, Rate):
            return None
        first, node = self.linear(node)
        return FeedForward(first, activation, second, dropout), node

    def attention(self, node: Any) -> tuple[Attention, Node] | None:
        call = heads.merged(self.optional(node, _is_linear)[1])
        if call is None:
            return None
        output = self.linear(node)[0]
        self.require_ours(call.args[0])
        keywords = dict(call.kwargs)
        _require(len(call.args) in (5, 6))
        _, module, *tensors = call.args[:5]
        mask = call.args[5] if len(call.args) == 6 else keywords.pop("attention_mask", ...)
        _require(isinstance(module, Node) and module.op == "part")
        _require(module.args[0] in self.trace.entered)

        caching, tensors[1], tensors[2] = caches.before_update(*tensors[1:])
        turn = rotations.call_behind(*tensors[:2])
        if turn is not None:
            tensors[:2] = turn.args[1:3]
        split = [heads.split(self.trace, tensor) for tensor in tensors]
        query, key, value = split
        _require(
            key.factor is value.factor is None and len({number_at(s.size) for s in split}) == 1
        )
        _require(value.norm is None)
        head_norms = None
        if query.norm is not None or key.norm is not None:
            head_norms = self.head_norm(query.norm), self.head_norm(key.norm)
        groups = heads.projections(self.trace, [each.projected for each in split])
        inputs, sources = zip(*map(self.linear, groups), strict=True)
        x, memory = sources[0], sources[-1]
        _require(all(source is memory for source in sources[1:]))

        _require(memory is x or (turn is None and head_norms is None))
        _require(caching is None or (memory is x and len(inputs) == 3))
        rotating = rotations.read(self.trace, turn, self.trace.pin(query.size)) if turn else None

        softcap = keywords.pop("softcap", None)
        _require(softcap is None or (number_at(softcap) and self.trace.pin(softcap) > 0))
        scale = keywords.pop("scaling", None)
        if query.factor is not None:
            _require(type(scale) is float and scale == 1)
            scale = query.factor
        _require(scale is None or type(scale) is float or number_at(scale))
        rate = keywords.pop("dropout", 0.0)
        _require(number_at(rate) or (type(rate) in (int, float) and rate == 0))
        causal, bias = keywords.pop("is_causal", None), keywords.pop("position_bias", None)
        _require(all(keywords.get(name) in (None, False) for name in _EXTRAS))

        self.attention_calls.append(call)
        self.attending.append(
            Attending(
                self.trace.index(module.args[0]),
                None if mask is None else _slot(mask),
                None if memory is x else _slot(memory),
                self.trace.pin(causal) if isinstance(causal, Node) else causal,
                _handed_on(keywords),
                rotating,
                caching,
                None if bias is None else _slot(bias),
            )
        )
        path = number_at(rate)
        dropout = None if path is None else Rate(path, ".".join(module.args[0]))
        scale = number_at(scale) or scale
        extras = head_norms, rotating.pairing if rotating else None, number_at(softcap)
        size = ".".join(query.size.args[0])
        return Attention(inputs, output, size, dropout, scale, memory is not x, *extras), x

    def head_norm(self, path: str | None) -> str:
        """Only one that is known to read the last axis alone can take the heads in any order."""
        norm = self.module(path or "")
        if path is None or norm is None or not (norms.kind_of(norm) or type(norm) in leaves.NORMS):
            raise Unknown("the heads go through another kind of module")
        _require(norm.weight is not None and norm.weight.dim() == 1)
        self.head_norms.append(tuple(path.split(".")))
        return path

    def require_ours(self, function: Node) -> None:
        match function:
            case Node("call", (Node("attribute", (registry, "get_interface")), name, _)):
                pass
            case Node("item", (registry, name)):
                pass
            case _:
                raise Unknown("attention is not the registered one")
        _require(registry.op == "global" and registry.args[0] is ALL_ATTENTION_FUNCTIONS)
        _require(isinstance(name, Node) and name.op == "part")
        path = name.args[0]
        _require(
            path[-2:] == ("config", IMPLEMENTATION_PROPERTY) and path[:-2] in self.trace.modules
        )
        _require(self.trace.pin_property(name, IMPLEMENTATION_ATTRIBUTE) == NAME)


_BODIES: tuple[Callable[[_Reader, Any], tuple[Body, Node] | None], ...] = (
    _Reader.attention,
    _Reader.feed_forward,
)


def _slot(node: Any) -> Slot:
    _require(isinstance(node, Node) and node.op == "input")
    return node.args[0]


def _handed_on(keywords: Mapping[str, Any]) -> tuple[tuple[str, Slot], ...]:
    """Attention ignores the rest, which are constants and settings."""
    return tuple((name, _slot(node)) for name, node in keywords.items() if not _is_setting(node))


def _is_setting(value: Any) -> bool:
    if isinstance(value, Node) and value.op == "part":
        value = value.args[1]
    return value is None or isinstance(value, (int, float))
