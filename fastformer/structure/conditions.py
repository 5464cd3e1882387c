"""What a symbolic run read from the modules. Its dataflow holds for any module that agrees."""

from typing import Any, NamedTuple

from torch import nn

Path = tuple[str, ...]
ABSENT = object()


class Conditions(NamedTuple):
    """A module is known by its index: the root is 0, and each child has the next."""

    children: list[tuple[int, str, type]]  # the parent, the name, the class
    # Attributes, or attributes of attributes: the value if it decided a branch, and else its type.
    values: list[tuple[int, Path, Any]]
    types: list[tuple[int, Path, type]]
    stored: list[tuple[int, str, str, Any]]  # an attribute, a key of its `vars`, and the value
    methods: list[tuple[type, str, Any]]
    inherited: list[tuple[int, str]]  # methods that the module itself must not replace
    functions: list[tuple[dict[str, Any], str, Any]]  # globals, which libraries patch

    def check(self, root: nn.Module) -> list[Any] | None:
        """The modules by index, if all holds. This runs on every call, so it calls no function."""
        modules: list[Any] = [root]
        for index, name, kind in self.children:
            child = modules[index]._modules.get(name)
            if type(child) is not kind:
                return None
            modules.append(child)
        for index, names, kind in self.types:
            value = modules[index]
            for name in names:
                value = getattr(value, name, ABSENT)
            if type(value) is not kind:
                return None
        for index, names, expected in self.values:
            value = modules[index]
            for name in names:
                value = getattr(value, name, ABSENT)
            if type(value) is not type(expected) or value != expected:
                return None
        for index, name, key, expected in self.stored:
            state = object.__getattribute__(getattr(modules[index], name), "__dict__")
            if state.get(key) != expected:
                return None
        for owner, name, function in self.methods:
            if getattr(owner, name) is not function:
                return None
        for index, name in self.inherited:
            if name in modules[index].__dict__:
                return None
        for scope, name, function in self.functions:
            if scope.get(name) is not function:
                return None
        return modules
