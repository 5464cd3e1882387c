import bz2
import gzip
import io
import lzma
import sys

import pytest

from fastformer.recipes.text_files import InputError, read_lines

LINES = ["Größe\tzwei\xa0m", "", "a\u2028b\u2029c\x85d\x0be\x0cf\x1cg", "日本語 😀", "last"]


def read(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    return list(read_lines(tmp_path / "text"))


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_form_gives_the_same_lines(tmp_path, end, encoding, mark, packed):
    for last_end in ("", end):
        data = packed((mark + end.join(LINES) + last_end).encode(encoding))
        assert read(tmp_path, data) == LINES


def test_utf_32(tmp_path):
    assert read(tmp_path, "\n".join(LINES).encode("utf-32")) == LINES


def test_a_stray_carriage_return_ends_no_line(tmp_path):
    assert read(tmp_path, b"a\rb\nc\r\r\n") == ["a\rb", "c"]


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"\xff\xfe", gzip.compress(b"", mtime=0)])
def test_empty_files(tmp_path, data):
    assert read(tmp_path, data) == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"fine\n" * 5000 + "Größe\n".encode("latin-1"), "line 5001: .* UTF-8 text at column 3"),
        ("a\nb".encode("utf-16")[:-1], "line 2: .* UTF-16"),
        (b"fine\n" * 9 + b"a\0b\n", "line 10"),
        (gzip.compress(b"fine\n" * 5000)[:-9], "damaged after line"),
    ],
    ids=["latin-1", "half a character", "binary", "cut gzip"],
)
def test_faults_name_the_file_and_the_line(tmp_path, data, message):
    with pytest.raises(InputError, match=f"text.*{message}"):
        read(tmp_path, data)


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_is_not_a_file(tmp_path, name):
    with pytest.raises(InputError, match="cannot read"):
        list(read_lines(tmp_path / name))


def test_standard_input(monkeypatch):
    stream = io.BytesIO(gzip.compress("\n".join(LINES).encode("utf-16")))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    assert list(read_lines("-")) == LINES
    assert not stream.closed


@pytest.mark.parametrize("packed", [gzip.compress, bz2.compress, lzma.compress, bytes])
@pytest.mark.parametrize("name", ["text", "text.gz"])
def test_the_contents_decide_the_compression(tmp_path, name, packed):
    (tmp_path / name).write_bytes(data := packed("\n".join(LINES).encode()))
    assert list(read_lines(tmp_path / name)) == LINES
    if packed is not bytes:
        with pytest.raises(InputError, match="damaged"):
            read(tmp_path, data[:-9])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["Привет, как дела", "مرحبا بالعالم", "😀 ok 😀", "£5 £6"])
def test_unicode_without_a_mark(tmp_path, line, encoding):
    assert read(tmp_path, f"{line}\n{line}\n".encode(encoding)) == [line, line]


@pytest.mark.parametrize(
    ("line", "encoding"), [("£5", "cp1252"), ("Да нет", "cp1251"), ("今天天气很好", "gbk")]
)
@pytest.mark.parametrize("plain_lines", [0, 1, 300_000])
def test_a_legacy_encoding_is_named_and_never_guessed(tmp_path, line, encoding, plain_lines):
    with pytest.raises(InputError, match=f"line {plain_lines + 1}: .* --encoding"):
        read(tmp_path, ("fine\n" * plain_lines + f"{line}\n").encode(encoding))
    assert list(read_lines(tmp_path / "text", encoding))[-1] == line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_unicode_stays_unicode_beside_a_legacy_file(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Größe\n".encode(encoding))
    assert list(read_lines(tmp_path / "text", "cp1252")) == ["Größe"]


@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_the_limit_on_a_line(tmp_path, monkeypatch, end):
    monkeypatch.setattr("fastformer.recipes.text_files.LONGEST_LINE", 10)
    assert read(tmp_path, f"a\n{'b' * 10}{end}".encode()) == ["a", "b" * 10]
    assert read(tmp_path, b"short\r" * 9) == ["short"] * 9
    for line in ("b" * 11, "b" * 10 + "\r\rb"):
        with pytest.raises(InputError, match="line 2: longer than the limit of 10"):
            read(tmp_path, f"a\n{line}{end}".encode())
