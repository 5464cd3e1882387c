"""A stand-in for a head's logits, which follows a model's own code from the head to its loss.

Heads differ in how they shift, scale, cap and flatten. Each such step has an equivalent on the
hidden states, so the loss can still be fused. Any other use computes the real logits, by replaying
the steps as they were written.
"""

import math
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.ops.arguments import autocast_dtype
from fastformer.ops.cross_entropy import linear_cross_entropy

_LOSS_OPTIONS = ("weight", "ignore_index", "reduction", "label_smoothing")
_ADDITIONS = (Tensor.add, Tensor.__add__, Tensor.__radd__)
# Python looks for operators on the class, where __getattr__ does not answer.
_OTHER_OPERATORS = "setitem len iter neg sub rsub rtruediv pow matmul lt le gt ge eq ne"


class Formula(NamedTuple):
    """z = scale · linear(rows, weight, bias), or cap · tanh(z), in `dtype`."""

    rows: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class Head:
    """One call of a projection, and what became of it."""

    def __init__(self, projection: nn.Linear, hidden_states: Tensor) -> None:
        self.projection, self.hidden_states = projection, hidden_states
        self.gave_loss = self.gave_logits = False

    def defer(self) -> "DeferredLogits":
        rows, weight = self.hidden_states, self.projection.weight
        dtype = autocast_dtype(rows.device) or weight.dtype
        return DeferredLogits(self, Formula(rows, weight, self.projection.bias, dtype), None)

    def project(self) -> Tensor:
        self.gave_logits = True
        return F.linear(self.hidden_states, self.projection.weight, self.projection.bias)


class DeferredLogits:
    """Not a Tensor, so that nothing can read memory that is not there."""

    def __init__(self, head: Head, formula: Formula, step: tuple[Any, ...] | None) -> None:
        self._head, self._formula, self._step = head, formula, step
        self._grad_enabled = torch.is_grad_enabled()
        self._computed: Any = None
        self.shape = torch.Size((*formula.rows.shape[:-1], formula.weight.shape[0]))
        self.ndim, self.dtype, self.device = len(self.shape), formula.dtype, formula.rows.device

    def compute(self) -> Any:
        if self._computed is None:
            with torch.set_grad_enabled(self._grad_enabled):
                self._computed = self._head.project() if self._step is None else _run(*self._step)
        return self._computed

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            if func is torch.tanh:
                return args[0].tanh(**kwargs)
            if func is F.cross_entropy:
                return args[0]._cross_entropy(*args[1:], **kwargs)
        elif func in _ADDITIONS and isinstance(args[1], cls) and not kwargs:
            return args[1].__add__(args[0])  # the compiler turns `logits + bias` round
        return _run(func, args, kwargs)

    def _cross_entropy(self, target: Tensor, *args: Any, **options: Any) -> Tensor:
        rows, weight, bias, dtype, scale, cap = self._formula
        legacy = [options.get(name) for name in ("size_average", "reduce")]
        plain = rows.dim() == 2 and target.dtype == torch.int64 and legacy == [None, None]
        if self._head.gave_logits or args or not plain:
            return F.cross_entropy(self.compute(), target, *args, **options)
        if target.shape != rows.shape[:1]:
            raise ValueError(
                f"labels must have shape {list(self._head.hidden_states.shape[:-1])} (one for each "
                f"token), and came to {target.numel()} for {rows.shape[0]} positions"
            )
        scale *= cap or 1  # since a soft cap divides its argument first
        if not math.isclose(scale, 1):
            rows, bias = rows * scale, None if bias is None else bias * scale
        options = {name: value for name, value in options.items() if name in _LOSS_OPTIONS}
        self._head.gave_loss = True
        # Autocast is the op's way to give an fp32 loss for half-precision weights.
        widened = dtype != weight.dtype and not autocast_dtype(rows.device)
        with torch.autocast(rows.device.type, weight.dtype) if widened else nullcontext():
            return linear_cross_entropy(
                rows, weight, target, linear_bias=bias, softcap=cap, **options
            )


def _run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*_computed(args), **{name: _computed(v) for name, v in kwargs.items()})


def _computed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_computed(item) for item in value])
    return value.compute() if isinstance(value, DeferredLogits) else value


# Each rule gives the formula after a step, or None if there is none.


def _to(f: Formula, *args: Any, **kwargs: Any) -> Formula | None:
    for target in (*args, *kwargs.values()):
        if target is torch.float32 or target is f.dtype:
            f = f._replace(dtype=target)
        elif not isinstance(target, torch.device) or target != f.rows.device:
            return None
    return f


def _reshape(f: Formula, *shape: Any) -> Formula | None:
    if len(shape) < 2 or shape[-1] != f.weight.shape[0]:
        return None
    return f._replace(rows=f.rows.reshape(*shape[:-1], f.rows.shape[-1]))


def _index(f: Formula, index: Any) -> Formula | None:
    """Only where the classes, which are the last axis, stay whole."""
    parts = index if isinstance(index, tuple) else (index,)
    last = parts[-1]
    whole = isinstance(last, slice) and last.start is last.stop is last.step is None
    axes = sum(p.dim() if isinstance(p, Tensor) else 1 for p in parts)
    leading = axes < f.rows.dim() and not any(part is ... for part in parts)
    return f._replace(rows=f.rows[index]) if whole or leading else None


def _multiply(f: Formula, factor: Any) -> Formula | None:
    if not isinstance(factor, (int, float)) or factor <= 0:
        return None
    return f._replace(scale=f.scale * factor) if f.cap is None else f._replace(cap=f.cap * factor)


def _divide(f: Formula, divisor: Any) -> Formula | None:
    return _multiply(f, 1 / divisor) if isinstance(divisor, (int, float)) and divisor else None


def _add(f: Formula, bias: Any) -> Formula | None:
    classes = f.weight.shape[0]
    if not isinstance(bias, Tensor) or bias.shape not in ((classes,), (1, classes)):
        return None
    if f.scale != 1 or f.cap is not None or bias.dtype != f.weight.dtype:
        return None
    total = bias.flatten() if f.bias is None else f.bias + bias.flatten()
    return f._replace(bias=total, dtype=torch.promote_types(f.dtype, bias.dtype))


def _no_rule(f: Formula, *args: Any) -> None:
    return None


def _method(function: Any, rule: Any) -> Any:
    def method(self: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
        step = function, (self, *args), kwargs
        formula = None if self._head.gave_logits else rule(self._formula, *args, **kwargs)
        return _run(*step) if formula is None else DeferredLogits(self._head, formula, step)

    return method


for _name, _function, _rule in (
    ("float", Tensor.float, lambda f: _to(f, torch.float32)),
    ("to", Tensor.to, _to),
    ("contiguous", Tensor.contiguous, lambda f: f),
    ("view", Tensor.view, _reshape),
    ("reshape", Tensor.reshape, _reshape),
    ("tanh", Tensor.tanh, lambda f: f._replace(cap=1.0) if f.cap is None else None),
    ("__getitem__", operator.getitem, _index),
    ("__mul__", operator.mul, _multiply),
    ("__rmul__", operator.mul, _multiply),
    ("__truediv__", operator.truediv, _divide),
    ("__add__", operator.add, _add),
    ("__radd__", operator.add, _add),
    *(
        (f"__{name}__", getattr(Tensor, f"__{name}__"), _no_rule)
        for name in _OTHER_OPERATORS.split()
    ),
):
    setattr(DeferredLogits, _name, _method(_function, _rule))
