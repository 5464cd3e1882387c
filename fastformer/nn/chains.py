"""Modules that pass one tensor through their parts in turn: MLPs, output blocks, `nn.Sequential`.

Only what measures faster is fused: two projections around an activation, and dropout with the sum
that follows it. Every other part is called.
"""

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.blocks.composed import find
from fastformer.blocks.spec import Rate
from fastformer.nn import shortcuts
from fastformer.nn.restoring import restore_for_scripting
from fastformer.structure.links import Link, link_of
from fastformer.structure.matcher import Matcher
from fastformer.structure.symbolic import TWINS, Node, Rules, Trace, Unknown

FEWEST_ELEMENTS = 2**13  # of the input; below that, looking costs more than fusing saves


class Plus(NamedTuple):
    argument: int
    comes_first: bool  # the first operand decides the sum's strides


class Links(NamedTuple):
    links: tuple[Link | Plus, ...]
    entered: tuple[int, ...]  # the submodules whose `forward` the links stand for


def chain_of(trace: Trace, node: Any) -> Links:
    links: list[Link | Plus] = []
    while node is not trace.inputs.get(0) or node is None:
        match node:
            case Node("add", (Node("input", (int(argument),)), Node("call") as node)):
                links.append(Plus(argument, True))
            case Node("add", (Node() as node, Node("input", (int(argument),)))):
                links.append(Plus(argument, False))
            case _ if found := link_of(node):
                link, node = found
                links.append(link)
            case _:
                raise Unknown("not a chain")
    if trace.dtypes_ruled_out:
        raise Unknown("a branch depends on a dtype")
    return Links(tuple(reversed(links)), tuple(map(trace.index, trace.entered)))


FORWARDS = Matcher("forward", Rules(), chain_of)


class Twin(nn.Module):
    """Goes in front of a class that is not known in advance, and keeps its methods' signatures."""

    def __init_subclass__(cls, **options: Any) -> None:
        twin = cls.__bases__[0]
        if twin is Twin:
            TWINS.update(each.__code__ for each in _methods(cls).values())
        elif Twin in twin.__bases__:
            for name, ours in _methods(twin).items():
                if stock := getattr(super(twin, cls), name, None):
                    copy = FunctionType(ours.__code__, ours.__globals__, closure=ours.__closure__)
                    setattr(cls, name, functools.wraps(stock)(copy))
        super().__init_subclass__(**options)

    __prepare_scriptable__ = restore_for_scripting


def _methods(twin: type) -> dict[str, FunctionType]:
    return {name: each for name, each in vars(twin).items() if isinstance(each, FunctionType)}


class Chain(Twin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = None if kwargs else parts_of(self, FORWARDS, args)
        return super().forward(*args, **kwargs) if parts is None else run(parts, args)


class Sequential(Twin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not is_worth_a_look(args):
            return super().forward(*args, **kwargs)
        return run(list(self._modules.values()), args)


def parts_of(module: nn.Module, matcher: Matcher[Links], args: tuple[Any, ...]) -> list[Any] | None:
    """What this call passes its tensor through, or None if it is left to the stock method."""
    match = matcher.match_tensors(module, len(args)) if is_worth_a_look(args) else None
    if match is None:
        return None
    found, modules = match
    if any(leaves.is_intercepted(modules[index]) for index in found.entered):
        return None
    return [resolve(module, link) for link in found.links]


def resolve(module: nn.Module, link: Link | Plus) -> Any:
    if isinstance(link, Rate):
        return float(find(module, link.path)) if find(module, link.owner).training else 0.0
    return find(module, link) if isinstance(link, str) else link


def is_worth_a_look(args: tuple[Any, ...]) -> bool:
    if not args or any(type(each) is not Tensor for each in args) or not shortcuts.are_open():
        return False
    return torch.compiler.is_compiling() or args[0].numel() >= FEWEST_ELEMENTS


def run(parts: Sequence[Any], args: tuple[Any, ...]) -> Any:
    parts = [part for part in parts if not _does_nothing(part)]
    x, at = args[0], 0
    while at < len(parts):
        part, following = parts[at], parts[at + 1 : at + 3]
        rate = leaves.dropout_rate(part)
        if isinstance(part, Plus):
            x = args[part.argument] + x if part.comes_first else x + args[part.argument]
        elif len(following) == 2 and shortcuts.fits_feed_forward(x, part, *following):
            x, at = shortcuts.expand_and_contract(x, part, *following), at + 2
        elif rate is None or getattr(part, "inplace", False) or not shortcuts.fits_dropout(x, rate):
            x = nn.functional.dropout(x, part) if isinstance(part, float) else part(x)
        elif following and isinstance(following[0], Plus) and _is_like(args[following[0][0]], x):
            x, at = leaves.add(x, rate, args[following[0].argument]), at + 1
        else:
            x = leaves.add(x, rate, None)
        at += 1
    return x


def _does_nothing(part: Any) -> bool:
    return leaves.is_plain(part, nn.Identity) or (
        part is not None and leaves.dropout_rate(part) == 0
    )


def _is_like(residual: Tensor, x: Tensor) -> bool:
    return (
        shortcuts.is_ordinary(residual) and residual.is_contiguous() and residual.shape == x.shape
    )


def has_gain(parts: Sequence[Any]) -> bool:
    """Whether `run` can fuse some of these, in training or in evaluation."""
    drops = [isinstance(part, (float, nn.Dropout)) for part in parts]
    sums = [isinstance(part, Plus) for part in parts]
    rest = [p for p, d in zip(parts, drops, strict=True) if not d and type(p) is not nn.Identity]
    triples = zip(rest, rest[1:], rest[2:], strict=False)
    return (
        any(isinstance(part, float) for part in parts)
        or any(drop and plus for drop, plus in zip(drops, sums[1:], strict=False))
        or any(shortcuts.is_feed_forward(*triple) for triple in triples)
    )
