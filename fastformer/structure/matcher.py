"""Keeps what a pattern made of a method's dataflow, for each class and kind of call."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from fastformer.structure.conditions import Conditions
from fastformer.structure.symbolic import Rules, Trace, Unknown

Found = TypeVar("Found")

_MOST_VARIANTS = 64  # of one class under one kind of call; further ones run as stock
_LITERALS = {id(value): repr(value) for value in (None, True, False)}


class _Variant(NamedTuple):
    conditions: Conditions
    found: Any  # None if the pattern does not fit


class Matcher(Generic[Found]):
    """`pattern` takes a trace and its result, and raises `Unknown` if they do not fit it."""

    def __init__(self, method: str, rules: Rules, pattern: Callable[[Trace, Any], Found]) -> None:
        self.method, self.rules, self.pattern = method, rules, pattern
        self._variants: dict[Any, tuple[_Variant, ...]] = {}

    def match(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Found, list[Any]] | None:
        """What the pattern found for this call, and the modules by the trace's indices."""
        literals = map(_LITERALS.get, map(id, (*args, *kwargs.values())))
        key = type(module), *kwargs, len(args), *literals
        for conditions, found in self._variants.get(key, ()):
            if (modules := conditions.check(module)) is not None:
                return None if found is None else (found, modules)
        return self._learn(key, module, args, kwargs)

    def match_tensors(self, module: nn.Module, count: int) -> tuple[Found, list[Any]] | None:
        """For a call with so many tensors. A compiler can follow this, but learns nothing new."""
        key = type(module), count, *[None] * count
        for conditions, found in self._variants.get(key, ()):
            if (modules := conditions.check(module)) is not None:
                return None if found is None else (found, modules)
        return (
            None if torch.compiler.is_compiling() else self._learn(key, module, (...,) * count, {})
        )

    def _learn(
        self, key: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Found, list[Any]] | None:
        variants, trace = self._variants.get(key, ()), Trace(module, self.rules)
        if len(variants) >= _MOST_VARIANTS:
            return None
        try:
            found = self.pattern(trace, trace.run(self.method, args, kwargs))
        except Unknown:
            found = None
        self._variants[key] = (*variants, _Variant(trace.conditions, found))
        return None if found is None else (found, list(trace.modules.values()))
