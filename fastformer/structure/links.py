"""Reads the simplest things in a dataflow: calls that take one tensor and give one, and gates."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import activations
from fastformer.blocks.spec import Rate
from fastformer.structure.symbolic import Node

# As in a spec: the path of something to call, a dropout rate, or an activation function.
Link = str | Rate | Callable[[Tensor], Tensor]

_DROPOUT = inspect.signature(F.dropout)


def link_of(node: Any) -> tuple[Link, Node] | None:
    """What made this node, and from which."""
    match node:
        case Node("call", (Node("part", (path, _)), Node() as x), keywords) if not keywords:
            return ".".join(path), x
        case Node("call", (Node("global", (F.dropout,)), *args), keywords):
            return _functional_dropout(args, keywords)
        case Node("call", (Node("global", (function,)), Node() as x), keywords):
            if function is F.gelu and keywords == {"approximate": "tanh"}:
                return activations.FUNCTIONS["gelu_tanh"], x
            if not keywords and any(function is known for known in activations.NAMES):
                return None if isinstance(function, type) else (function, x)
    return None


class Gate(NamedTuple):
    """activation(gate(x)) * up(x)."""

    inputs: tuple[str, ...]  # those two modules, or one that gives both side by side
    activation: str | Callable[[Tensor], Tensor]
    x: Node


def gate_of(node: Any) -> Gate | None:
    if not (isinstance(node, Node) and node.op == "mul"):
        return None
    for activated, up in (node.args, node.args[::-1]):
        activation, gate = link_of(activated) or (None, None)
        if activation is None or isinstance(activation, Rate):
            continue
        match gate, up:
            case Node("item", (halves, 0)), Node("item", (same, 1)) if halves is same:
                match link_of(_halved(halves)):
                    case (str(both), x):
                        return Gate((both,), activation, x)
        match link_of(gate), link_of(up):
            case (str(first), x), (str(second), same) if x is same:
                return Gate((first, second), activation, x)
    return None


def _halved(node: Node) -> Node | None:
    match node:
        case Node("call", (Node("attribute", (whole, "chunk")), 2, *axis), keywords):
            return whole if [*axis, *keywords.values()] == [-1] else None
    return None


def number_at(node: Any) -> str | None:
    """The path of the setting, if that is what the node is."""
    match node:
        case Node("part", (path, value)) if type(value) in (int, float):
            return ".".join(path)
    return None


def _functional_dropout(args: list[Any], keywords: dict[str, Any]) -> tuple[Rate, Node] | None:
    given = dict(zip(_DROPOUT.parameters, args, strict=False)) | keywords
    match given:
        case {"input": Node() as x, "p": p, "training": Node("part", ((*owner, "training"), _))}:
            if len(given) == 3 and (path := number_at(p)):
                return Rate(path, ".".join(owner)), x
    return None
