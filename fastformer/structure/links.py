"""Reads the simplest things in a dataflow: calls that take one tensor and give one."""

import inspect
from collections.abc import Callable
from typing import Any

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
