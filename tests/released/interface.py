"""The public signatures and the commands' flags, as plain data."""

import argparse
import inspect
from unittest import mock

import fastformer as ff
from fastformer.cli import main


def public_objects():
    """{dotted name: function or class}"""
    modules = {"ff": ff, "ff.nn": ff.nn, "ff.models": ff.models}
    return {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
        if callable(getattr(module, name))
    }


def signatures():
    """{dotted name: its parameters}, for the public objects and the methods that are ours."""
    found = public_objects()
    for prefix, owner in public_objects().items():
        for name, member in inspect.getmembers(owner, inspect.isroutine):
            module = getattr(member, "__module__", None) or ""
            if not name.startswith("_") and (name == "forward" or module.startswith("fastformer")):
                found[f"{prefix}.{name}"] = member
    return {name: parameters(function) for name, function in found.items()}


def parameters(function):
    """{name: "kind", or "kind = default"}, in order."""

    def describe(parameter):
        kind, default = parameter.kind.description, parameter.default
        if default is parameter.empty:
            return kind
        return f"{kind} = {default.__name__ if callable(default) else repr(default)}"

    return {name: describe(p) for name, p in inspect.signature(function).parameters.items()}


def flags():
    """{command: {flag or positional argument: what it takes}}"""

    class Built(Exception):
        pass

    def stop(parser, *_):
        raise Built(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            main([])
    except Built as built:
        (commands,) = built.args[0]._subparsers._group_actions
    return {
        command: {
            name: {
                "values": action.nargs,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }
