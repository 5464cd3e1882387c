"""Every call and command line that a release took is still taken, and means the same."""

import json

import pytest

from tests.released import interface, label, stored

pytestmark = pytest.mark.parametrize("path", stored("interface.json"), ids=label)


def positional(parameters):
    return [name for name, kind in parameters.items() if kind.startswith("positional")]


def breaks(old, new):
    """How the parameters `new` fail a caller of `old`."""
    if positional(new)[: len(positional(old))] != positional(old):
        yield "the positional parameters changed"
    for name, before in old.items():
        now = new.get(name, "gone")
        widened = before.replace("keyword-only", "positional or keyword")
        if not {now, now.partition(" = ")[0]} & {before, widened}:
            yield f"{name} was {before}, and is {now}"
    for name, now in new.items():
        if name not in old and " = " not in now and not now.startswith("variadic"):
            yield f"{name} is new and has no default"


def test_signatures_only_grow(path):
    today = interface.signatures()
    released = json.loads(path.read_text("utf-8"))["signatures"]
    assert not released.keys() - today.keys()
    assert not [
        f"{name}: {why}" for name, old in released.items() for why in breaks(old, today[name])
    ]


def test_flags_only_grow(path):
    today = interface.flags()
    for command, released in json.loads(path.read_text("utf-8"))["flags"].items():
        assert not released.keys() - today[command].keys(), command
        for name, now in today[command].items():
            before = released.get(name, now | {"required": False})
            assert now["required"] <= before["required"], (command, name)
            assert now["values"] in {None: (None, "?", "+", "*")}.get(
                before["values"], (before["values"], "*")
            ), (command, name)
            if before["choices"] and now["choices"]:
                assert set(before["choices"]) <= set(now["choices"]), (command, name)
