"""Lines of text, from files as people have them."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

_BLOCK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = (  # UTF-32's begins as UTF-16's does
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Undecodable bytes become a NUL, which no text holds, so that the fault is met on its own line.
_MARK_FAULTS = "fastformer.mark"
codecs.register_error(_MARK_FAULTS, lambda error: ("\0", getattr(error, "end", 0)))


class InputError(Exception):
    """A fault in the user's files or settings, shown without a traceback."""


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Streams UTF-8, UTF-16 or UTF-32, gzipped or not. "-" is standard input.

    Only LF and CRLF end a line, so that a Unicode line separator or a stray CR never shifts two
    parallel files against each other. CR alone does so in a file that has no LF.
    """
    name = "standard input" if path == "-" else os.fspath(path)
    number = 0
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            stream, head = _peek(raw)
            if head.startswith(_GZIP_MAGIC):
                stream, head = _peek(stack.enter_context(gzip.GzipFile(fileobj=stream)))
            encoding = _encoding(head)
            text = io.TextIOWrapper(stream, encoding, _MARK_FAULTS, newline="\n")
            for number, line in enumerate(_split(text), 1):
                if "\0" in line:
                    raise InputError(
                        f"{name}, line {number}: bytes that are not {encoding.upper()} text at "
                        f"column {line.index(chr(0)) + 1}; save the file as UTF-8"
                    )
                yield line.lstrip("\ufeff")  # joined files have a mark at each seam
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file, after line {number}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None


def _split(text: io.TextIOWrapper) -> Iterator[str]:
    first = text.readline()
    if not first.endswith("\n"):
        if first.lstrip("\ufeff"):
            yield from first.removesuffix("\r").split("\r")
        return
    yield first.rstrip("\r\n")
    for line in text:
        yield line.rstrip("\r\n")


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # In UTF-16 without a mark, spaces, line ends and Latin letters have a zero byte on one side.
    zeros = [match.start() % 2 for match in re.finditer(b"\0", head)]
    if len(zeros) * 20 > len(head):
        return "utf-16-le" if 2 * sum(zeros) > len(zeros) else "utf-16-be"
    return "utf-8"


def _peek(stream: Any) -> tuple[io.BufferedReader, bytes]:
    """The first bytes, and a stream that still has them. A pipe cannot be rewound."""
    head = stream.read(4096)
    return io.BufferedReader(_Rejoined(head, stream), _BLOCK_BYTES), head


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: Any) -> None:
        self.head, self.rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.head.readinto(buffer) or self.rest.readinto(buffer)
