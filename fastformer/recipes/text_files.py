"""Lines of text, from files as people have them."""

import codecs
import io
import os
import sys
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from fastformer.models.folders import require

LONGEST_LINE = 5_000_000  # characters; "War and Peace" has about three million
_HEAD_BYTES = 1 << 20
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Undecodable bytes become a NUL, which no text holds, so that the fault is met on its own line.
_MARK_FAULTS = "fastformer.mark"
codecs.register_error(_MARK_FAULTS, lambda error: ("\0", getattr(error, "end", 0)))


class InputError(Exception):
    """A fault in the user's files or settings, shown without a traceback."""


class Reading(NamedTuple):
    encoding: str | None = None  # of the files that are not Unicode
    skip_bad_rows: bool = False
    say: Callable[[str], None] = lambda note: None


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> Iterator[str]:
    """The lines of `read_text`, without their ends."""
    for number, line in enumerate(read_text(path, encoding), 1):
        if len(line.removesuffix("\n").removesuffix("\r")) > LONGEST_LINE:
            raise InputError(
                f"{_name(path)}, line {number}: longer than the limit of {LONGEST_LINE:,} "
                "characters; split it into lines"
            )
        yield line.rstrip("\r\n").lstrip("\ufeff")  # joined files have a mark at each seam


def read_text(path: str | os.PathLike[str], encoding: str | None) -> Generator[str, None, None]:
    """Streams a file, compressed or not, as lines or pieces of long ones. "-" is standard input.

    Only LF and CRLF end a line, so that a Unicode line separator or a stray CR never shifts two
    parallel files against each other. CR alone does so in a file that starts without any LF.
    """
    name, number = _name(path), 0
    xopen, detect = require("xopen").xopen, require("chardet").detect
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if path != "-":  # nameless, so that the contents decide and not the extension
                file = stack.enter_context(open(file.fileno(), "rb", closefd=False))
            stream = io.BufferedReader(xopen(file, "rb", threads=0), _HEAD_BYTES)
            head = stream.peek()
            found = detect(head, include_encodings=("ascii", *_UNICODE), no_match_encoding="ascii")
            is_unicode = str(found["encoding"]).lower() in _UNICODE
            encoding = found["encoding"] if is_unicode else encoding or "utf-8"
            start = head.decode(encoding, "ignore")
            newline = None if "\r" in start and "\n" not in start else "\n"
            text = io.TextIOWrapper(stream, encoding, _MARK_FAULTS, newline)
            stack.callback(lambda: file.closed or text.detach().detach())  # stdin stays open
            for line in iter(lambda: text.readline(LONGEST_LINE + 2), ""):
                if "\0" in line and zipfile.is_zipfile(path):
                    raise InputError(f"{name} is a zip archive or a workbook: extract its text")
                if "\0" in line:
                    raise InputError(
                        f"{name}, line {number + 1}: bytes that are not {encoding.upper()} text at "
                        f"column {line.index(chr(0)) + 1}; name the encoding, as in "
                        "--encoding windows-1252, or save the file as UTF-8"
                    )
                number += line.endswith("\n")
                yield line
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each decompressor has errors of its own
            cause = getattr(error, "strerror", None) or f"damaged after line {number} ({error})"
            raise InputError(f"cannot read {name}: {cause}") from None


def _name(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == "-" else os.fspath(path)
