"""Recognises the function with which a family rotates its queries and keys, and checks its tables.

Its dataflow shows that it only moves and multiplies its arguments. A trial at the model's own
widths then shows which features it pairs, and which entries of the tables it reads for each.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastformer.blocks.composed import Rotation
from fastformer.huggingface.flattening import has_values
from fastformer.huggingface.internals import plain_function
from fastformer.ops import fixed_size
from fastformer.structure import trials
from fastformer.structure.symbolic import Node, Rules, Trace, Unknown

Pairing = Literal["halves", "interleaved"]

_OPERATIONS = {"add", "sub", "mul", "neg", "floordiv", "item"}
_METHODS = {"unsqueeze", "flatten", "chunk", "repeat_interleave", "contiguous"}
_METHODS |= {"dtype", "float", "to", "type_as"}


class _Form(NamedTuple):
    pairing: Pairing
    # Where a table has each pair's entry: [a, b, a, b], [a, a, b, b], or [a, b, unread, unread].
    entries: Literal["halves", "interleaved", "first half"]


_FORMS = (
    _Form("halves", "halves"),
    _Form("interleaved", "interleaved"),
    _Form("interleaved", "first half"),
)


class Rotating(NamedTuple):
    tables: int | str  # the layer's argument that holds (cos, sin)
    pairing: Pairing
    rotate: Callable[..., Any]  # the family's own function
    form_at: Callable[[int], _Form | None]  # takes the tables' width

    def of_call(self, tables: Any, x: Tensor) -> Rotation | None:
        """None if only the stock function can apply these to the [B, L, width] tokens `x`."""
        if type(tables) is not tuple or len(tables) != 2:
            return None
        cos, sin = tables
        if type(cos) is not Tensor or type(sin) is not Tensor:
            return None
        shape, (batch, length, _) = cos.shape, x.shape
        if len(shape) != 3 or shape[0] not in (1, batch) or shape[1] != length:
            return None
        if (sin.shape, sin.dtype, sin.device, cos.device) != (shape, cos.dtype, x.device, x.device):
            return None
        form = self.form_at(shape[2])
        if form is None or form.pairing != self.pairing or cos.requires_grad or sin.requires_grad:
            return None
        if form.entries != "first half" and not _are_doubled(cos, sin, form.entries):
            return None
        if form.entries == "interleaved":
            cos, sin = cos[..., ::2].contiguous(), sin[..., ::2].contiguous()
        return Rotation(cos, sin, shape[2] // 2)


def call_behind(query: Any, key: Any) -> Node | None:
    """Of `query, key = function(query, key, cos, sin)`."""
    match query, key:
        case (
            Node("item", (Node("call", (Node("global"), _, _, _, _)) as call, 0)),
            Node("item", (same, 1)),
        ) if call is same:
            return call
    return None


def read(trace: Trace, call: Node, head_size: int) -> Rotating:
    match call.args:
        case (
            Node("global", (callee,)),
            _,
            _,
            Node("item", (Node("input") as tables, 0)),
            Node("item", (same, 1)),
        ) if tables is same and all(type(value) is int for value in call.kwargs.values()):
            pass
        case _:
            raise Unknown("the tables are not an argument of the layer")
    if not isinstance(function := plain_function(callee), FunctionType):
        raise Unknown("the rotation is no function")
    own = Trace(trace.modules[()], Rules(enters_functions=True))
    try:
        own.run(function, (...,) * 4, call.kwargs)
    finally:
        trace.conditions.functions.extend(own.conditions.functions)
    if not all(map(_only_moves_or_multiplies, own.operations)):
        raise Unknown("the rotation does more")
    rotate = functools.partial(function, **call.kwargs)
    form_at = functools.cache(functools.partial(_form_of, rotate, head_size))
    if (form := form_at(head_size)) is None:
        raise Unknown("the rotation is of another kind")
    return Rotating(tables.args[0], form.pairing, rotate, form_at)


def _only_moves_or_multiplies(operation: Node) -> bool:
    match operation:
        case Node("attribute", (_, name)):
            return name in _METHODS
        case Node("call", (Node("attribute") | Node("global", (torch.cat | torch.stack,)), *_)):
            return True
    return operation.op in _OPERATIONS


def _form_of(rotate: Callable[..., Any], head_size: int, width: int) -> _Form | None:
    if width % 2 or not 0 < width <= head_size:
        return None
    with trials.unseen():
        heads = trials.scattered(1, 2, 4, 3, head_size), trials.scattered(2, 2, 2, 3, head_size)
        tables = trials.scattered(3, 2, 3, width), trials.scattered(4, 2, 3, width)
        try:
            results = tuple(rotate(*heads, *tables))
        except (RuntimeError, IndexError, TypeError, ValueError):  # stock will raise it too
            return None
        for form in _FORMS:
            expected = [_rotated(x, *tables, form) for x in heads]
            if len(results) == 2 and all(map(_agree, results, expected)):
                return form
    return None


def _agree(result: Tensor, expected: Tensor) -> bool:
    return result.shape == expected.shape and bool((result - expected).abs().max() < 1e-6)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, form: _Form) -> Tensor:
    """Each feature takes its own entry, so that the trial tells which ones must be equal."""
    width, out = cos.shape[-1], x.clone()
    first, second = _sides(form.pairing, width)
    one, other = [slice(width // 2)] * 2 if form.entries == "first half" else (first, second)
    cos, sin = cos[:, None], sin[:, None]
    out[..., first] = x[..., first] * cos[..., one] - x[..., second] * sin[..., one]
    out[..., second] = x[..., second] * cos[..., other] + x[..., first] * sin[..., other]
    return out


def _sides(pairing: str, width: int) -> tuple[slice, slice]:
    if pairing == "halves":
        return slice(width // 2), slice(width // 2, width)
    return slice(0, width, 2), slice(1, width, 2)


# By the `id` of a living cos table: its sin table, what was asked, and the answer.
_checked: dict[int, tuple[Any, Any, bool]] = {}


def _are_doubled(cos: Tensor, sin: Tensor, entries: str) -> bool:
    """Whether both features of each pair have the same angle. A stack's layers share the answer."""
    question = entries, cos.is_inference() or cos._version, sin.is_inference() or sin._version
    known = _checked.get(id(cos))
    if known is not None and known[0]() is sin and known[1] == question:
        return known[2]
    if not has_values(cos):
        return False
    both = torch.stack((cos, sin))
    first, second = (both[..., side] for side in _sides(entries, cos.shape[-1]))
    answer = fixed_size.holds("rotary tables that repeat each angle", (first == second).all())
    if known is None:
        weakref.finalize(cos, _checked.pop, id(cos), None)
    _checked[id(cos)] = weakref.ref(sin), question, answer
    return answer
