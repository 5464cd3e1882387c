"""Runs a module's method on symbols, and gives its dataflow.

The method's own bytecode runs, so no source is needed, and names, annotations and temporaries leave
no trace. But its arguments, its `self` and every global are symbols: it can reach nothing real, and
so has no effect. Whatever symbols cannot stand for raises `Unknown`.
"""

import builtins
import dis
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from fastformer.structure.conditions import ABSENT, Conditions, Path

# The code of twins' methods. Each computes what the method behind it does, so that one is read.
TWINS: set[CodeType] = set()

_CONSTANTS = (type(None), bool, int, float, str)
# These reach past the symbols, or could swallow `Unknown`.
_REFUSED = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "PUSH_EXC_INFO", "SETUP_", "YIELD_")
_CALLING = ("__call__", "_call_impl", "__getattr__", "__getattribute__")


class Unknown(Exception):
    """The method is not what was looked for, or cannot be read."""


@dataclass(eq=False)
class Node:
    """
    | op             | args                                                                 |
    | input          | the position or keyword                                              |
    | part           | the path of a submodule or other attribute, and what stands there    |
    | global         | the object                                                           |
    | size           | the tensor, the axis                                                 |
    | call           | the callee, its arguments                                            |
    | attribute      | the object, the name                                                 |
    | slice          | the start, the stop, the step                                        |
    | item, add, ... | the operands                                                         |
    """

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


class Rules(NamedTuple):
    enters: Callable[[nn.Module], bool] = lambda module: False  # is its `forward` read too?
    # Whether a decorator's wrapper, given these keywords, only calls what it wraps.
    is_transparent: Callable[[Any, Mapping[str, Any]], bool] = lambda wrapper, keywords: False
    stand_ins: Mapping[Any, Callable[..., Any]] = {}  # called on symbols, for global functions
    enters_functions: bool = False  # are global Python functions read too?


class Trace:
    def __init__(self, root: nn.Module, rules: Rules) -> None:
        self.rules, self.conditions = rules, Conditions([], [], [], [], [], [], [])
        self.modules: dict[Path, nn.Module] = {(): root}  # in the order of their indices
        self.entered: list[Path] = []
        self.inputs: dict[int | str, Node] = {}
        self.operations: list[Node] = []
        # The `t.dtype == dtype` and the `t.dtype != u.dtype` that were taken for false.
        self.dtypes_ruled_out: list[Node] = []

    def run(self, method: str | FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, in nodes. Each argument but None, True and False becomes an input."""

        def given(slot: int | str, value: Any) -> Any:
            if value is None or isinstance(value, bool):
                return value
            self.inputs[slot] = Node("input", (slot,))
            return Symbol(self, self.inputs[slot])

        try:
            keywords = {name: given(name, value) for name, value in kwargs.items()}
            positional = itertools.starmap(given, enumerate(args))
            if isinstance(method, str):
                result = _nodes(self.call_method((), method, *positional, **keywords))
            else:
                result = _nodes(self._isolated(method)(*positional, **keywords))
        except Exception as error:  # the method's own, too: stock will raise it
            raise Unknown(error) from error
        used, pending = set(), [result, self.dtypes_ruled_out]
        while pending:
            for node in tree_leaves(pending.pop()):
                if isinstance(node, Node) and node not in used and node.op != "part":
                    used.add(node)
                    pending.append((node.args, node.kwargs))
        if not used.issuperset(self.operations):
            raise Unknown("an operation is there for its effect")
        return result

    def index(self, path: Path) -> int:
        return list(self.modules).index(path)

    def pin(self, node: Node) -> Any:
        """The value of a setting, which from now on is a condition."""
        if node.op != "part" or type(node.args[1]) not in _CONSTANTS:
            raise Unknown("a branch depends on the data")
        _note(self.conditions.values, (*self._locate(node.args[0]), node.args[1]))
        return node.args[1]

    def pin_property(self, node: Node, key: str) -> Any:
        """As `pin`, for a property that returns its owner's `key`. That is checked with no call."""
        index, names = self._locate(node.args[0])
        holder, _ = names
        value = vars(getattr(self.modules[node.args[0][:-2]], holder)).get(key)
        _note(self.conditions.stored, (index, holder, key, value))
        self.conditions.types[:] = [e for e in self.conditions.types if e[:2] != (index, names)]
        return value

    def _locate(self, path: Path) -> tuple[int, Path]:
        depth = max(depth for depth in range(len(path)) if path[:depth] in self.modules)
        return self.index(path[:depth]), path[depth:]

    def record(self, op: str, *args: Any, **kwargs: Any) -> "Symbol":
        self.operations.append(Node(op, _nodes(args), _nodes(kwargs)))
        return Symbol(self, self.operations[-1])

    def read(self, path: Path, owner: Any, name: str) -> Any:
        """An attribute of a module, or of something that a module holds."""
        place = (*path, name)
        if isinstance(owner, nn.Module):
            inherited = getattr(type(owner), name, None)
            if name in owner._modules and name not in vars(owner) and inherited is None:
                child = owner._modules[name]
                if place not in self.modules:
                    self.conditions.children.append((self.index(path), name, type(child)))
                    self.modules[place] = child  # type: ignore[assignment]
                return None if child is None else Symbol(self, Node("part", (place, child)))
            if isinstance(inherited, FunctionType):
                _note(self.conditions.inherited, (self.index(path), name))
                return functools.partial(self.call_method, path, name)
            if hasattr(inherited, "__get__"):
                raise Unknown(f"{name} is computed")
        value = getattr(owner, name, ABSENT)
        _note(self.conditions.types, (*self._locate(place), type(value)))
        if value is None or value is ABSENT:
            return value
        return Symbol(self, Node("part", (place, value)))

    def call(self, callee: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callee.op == "part" and callee.args[0] in self.modules:
            path, module = callee.args
            kind = type(module)
            if self.rules.enters(module):
                if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _CALLING):
                    raise Unknown(f"{kind.__name__} is called in its own way")
                _note(self.entered, path)
                _note(self.conditions.inherited, (self.index(path), "forward"))
                return self.call_method(path, "forward", *args, **kwargs)
        if (
            self.rules.enters_functions
            and callee.op == "global"
            and isinstance(callee.args[0], FunctionType)
        ):
            return self._isolated(callee.args[0])(*args, **kwargs)
        return self.record("call", callee, *args, **kwargs)

    def call_method(self, path: Path, name: str, /, *args: Any, **kwargs: Any) -> Any:
        module = self.modules[path]
        if name in vars(module) and (path or name != "forward"):
            raise Unknown(f"{name} was replaced")
        for owner in type(module).__mro__:
            if name not in vars(owner):
                continue
            function = vars(owner)[name]
            _note(self.conditions.methods, (owner, name, getattr(owner, name)))
            while function.__code__ not in TWINS and self.rules.is_transparent(function, kwargs):
                function = function.__wrapped__
            if function.__code__ not in TWINS:
                this = Symbol(self, Node("part", (path, module)))
                return self._isolated(function)(this, *args, **kwargs)
        raise Unknown(f"there is no {name}")

    def _isolated(self, function: FunctionType) -> FunctionType:
        code, keywords = function.__code__, function.__kwdefaults__
        defaults = (*(function.__defaults__ or ()), *(keywords or {}).values())
        if code.co_freevars or any(type(value) not in _CONSTANTS for value in defaults):
            raise Unknown("the method has state of its own")
        real = vars(builtins) | function.__globals__
        scope = {name: self.outer(real[name]) for name in _globals_of(code) if name in real}
        for name in scope:
            if isinstance(real[name], (FunctionType, nn.Module)):
                self.conditions.functions.append((function.__globals__, name, real[name]))
        copy = FunctionType(code, scope | {"__builtins__": {}}, None, function.__defaults__)
        copy.__kwdefaults__ = keywords
        return copy

    def outer(self, value: Any) -> Any:
        if type(value) in _CONSTANTS:
            raise Unknown("a global flag can change unseen")
        for known, stand_in in (*_BUILTINS.items(), *self.rules.stand_ins.items()):
            if value is known:
                return stand_in
        return Symbol(self, Node("global", (value,)))


class Symbol:
    __slots__ = ("_node", "_trace")
    _node: Node
    _trace: Trace

    def __init__(self, trace: Trace, node: Node) -> None:
        object.__setattr__(self, "_trace", trace)
        object.__setattr__(self, "_node", node)

    def __getattr__(self, name: str) -> Any:
        trace, node = self._trace, self._node
        if node.op == "part" and not isinstance(node.args[1], Tensor):
            if (value := trace.read(node.args[0], node.args[1], name)) is ABSENT:
                raise Unknown(f"there is no {name}")
            return value
        if node.op == "global" and isinstance(node.args[0], ModuleType):
            return trace.outer(getattr(node.args[0], name))
        if name not in ("shape", "size"):
            return trace.record("attribute", node, name)
        # A guess, which a pattern that accepts a size has to confirm: tokens have three axes, and
        # a result of a function that was itself looked up is attention's.
        match node:
            case Node("item", (Node("call", (Node("call" | "item"), *_)), 0)):
                rank = 4
            case _:
                rank = 3
        shape = tuple(Symbol(trace, Node("size", (node, axis))) for axis in range(rank))
        return shape if name == "shape" else lambda axis=slice(None): shape[axis]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._trace.call(self._node, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        match self._node:
            case Node("part", (path, nn.ModuleList() as modules)) if type(index) is int:
                if index < 0:  # which holds until the list grows
                    beyond = self._trace.index(path), str(len(modules)), type(None)
                    self._trace.conditions.children.append(beyond)
                    self._trace.modules[(*path, beyond[1])] = None  # type: ignore[assignment]
                return getattr(self, str(range(len(modules))[index]))
        return self._trace.record("item", self, index)

    def __neg__(self) -> "Symbol":
        return self._trace.record("neg", self)

    def __iter__(self) -> Iterator["Symbol"]:
        """Only `a, b = symbol`, where the assignment tells how many there are."""
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE" or self._node.op == "part":
            raise Unknown("a loop")
        return (Symbol(self._trace, Node("item", (self._node, index))) for index in range(count))

    def __bool__(self) -> bool:
        match self._node:
            case Node("eq", (Node("attribute", (_, "dtype")), Node("global"))) | Node(
                "ne", (Node("attribute", (_, "dtype")), Node("attribute", (_, "dtype")))
            ):
                self._trace.dtypes_ruled_out.append(self._node)
                return False
        return bool(self._trace.pin(self._node))

    def _refuse(self, *_: Any) -> Any:
        raise Unknown("an effect")

    __setattr__ = __delattr__ = __iadd__ = __imul__ = __format__ = __hash__ = _refuse


def _operation(name: str, swapped: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(symbol: Symbol, other: Any) -> Any:
        trace, operands = symbol._trace, (other, symbol) if swapped else (symbol, other)
        if all(map(_is_setting, operands)):
            values = (trace.pin(each._node) if type(each) is Symbol else each for each in operands)
            return getattr(operator, name)(*values)
        if name == "eq" and symbol._node.op == "global":  # as `x.dtype in (...)` may ask
            operands = other, symbol
        return trace.record(name, *operands)

    return method


def _is_setting(operand: Any) -> bool:
    if type(operand) is Symbol and operand._node.op == "part":
        operand = operand._node.args[1]
    return type(operand) in _CONSTANTS


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow")
for _name in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _operation(_name))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _operation(_name, swapped=True))


def _getattr(symbol: Symbol, name: str, default: Any = ABSENT) -> Any:
    if default is ABSENT:
        return getattr(symbol, name)
    if symbol._node.op != "part":
        raise Unknown("a branch depends on the data")
    value = symbol._trace.read(symbol._node.args[0], symbol._node.args[1], name)
    return default if value is ABSENT else value


def _isinstance(value: Any, kind: Symbol) -> bool:
    """The type of a constant is known, and that of a part is a condition already."""
    if type(value) is Symbol and value._node.op == "part":
        value = value._node.args[1]
    if type(value) is Symbol or kind._node.op != "global":
        raise Unknown("a branch depends on the data")
    return isinstance(value, kind._node.args[0])


_BUILTINS: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance,
    getattr: _getattr,
    hasattr: lambda symbol, name: _getattr(symbol, name, Unknown) is not Unknown,
}


def _nodes(value: Any) -> Any:
    return tree_map(_node, value)


def _node(leaf: Any) -> Any:
    if type(leaf) is slice:
        return Node("slice", _nodes((leaf.start, leaf.stop, leaf.step)))
    return leaf._node if type(leaf) is Symbol else leaf


def _note(entries: list[Any], entry: Any) -> None:
    if entry not in entries:
        entries.append(entry)


@functools.cache
def _globals_of(code: CodeType) -> frozenset[str]:
    """Also refuses code that could tell a symbol from what it stands for, as `x is True` does."""
    names = set()
    for before, this in itertools.pairwise([None, *dis.get_instructions(code)]):
        assert this is not None
        after_none = before and before.opname == "LOAD_CONST" and before.argval is None
        if this.opname.startswith(_REFUSED) or (this.opname == "IS_OP" and not after_none):
            raise Unknown(f"the method uses {this.opname}")
        if this.opname == "LOAD_GLOBAL":
            names.add(this.argval)
    inner = (_globals_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names.union(*inner))
