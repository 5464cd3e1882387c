"""Reading and running the examples in the README, the docs and the notebook."""

import argparse
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from fastformer.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    """Each is preceded by blank lines, so that a traceback gives its place in the page."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for block in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


def run_blocks(page, containing=""):
    """Runs a page's Python examples in order, and returns the namespace that they share."""
    chosen = [block for block in blocks(page, "python") if containing in block]
    assert chosen, f"{page} has no such example"
    namespace = {"__name__": "__main__"}
    for block in chosen:
        exec(compile(block, ROOT / page, "exec"), namespace)
    return namespace


def commands(script):
    """The arguments of each `fastformer` command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.split(r"&&|[|;]", line):
            if found := re.match(r"\s*(?:\w+=\S+ +|torchrun .*-m +)*fastformer ([^<>]*)", command):
                yield shlex.split(found[1], comments=True)


def assert_parses(arguments):
    """The real parser takes them, and the command is stopped before it runs."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, argv):
        parse(parser, argv)
        raise SystemExit(0)

    patch = mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with patch, pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0, f"fastformer {shlex.join(arguments)}"
