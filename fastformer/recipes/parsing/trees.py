"""Constituency trees, in Penn brackets. Nothing here recurses, so a tree may have any depth."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fastformer.recipes.text_files import InputError, read_lines

OPEN, LEAF, CLOSE = range(3)
Event = tuple[int, str]  # one of those three, and its label or tag
_ROOTS = ("", "ROOT", "TOP", "VROOT", "S1")
_EMPTY = "-NONE-"
_TOKEN = re.compile(r"[()]|[^\s()]+", re.ASCII)  # a word may hold a no-break space
_CATEGORY = re.compile(r"-.*|.[^-=|]*")  # NP of NP-SBJ=1, and all of -LRB-


class Span(NamedTuple):
    label: str
    start: int
    end: int


class Tree(NamedTuple):
    """The root is implied. Spans are in the order of their opening brackets."""

    words: list[str]
    tags: list[str]
    spans: list[Span]

    @staticmethod
    def of(words: list[str], events: Iterable[Event]) -> "Tree":
        """A constituent without words is dropped."""
        tags: list[str] = []
        spans: list[Span] = []
        unclosed = []
        for kind, label in events:
            if kind == LEAF:
                tags.append(label)
            elif kind == OPEN:
                unclosed.append(len(spans))
                spans.append(Span(label, len(tags), 0))
            else:
                index = unclosed.pop()
                spans[index] = spans[index]._replace(end=len(tags))
        return Tree(words, tags, [span for span in spans if span.start < span.end])

    def events(self) -> Iterator[Event]:
        waiting, unclosed = self.spans[::-1], []
        for index, tag in enumerate(self.tags):
            while waiting and waiting[-1].start == index:
                unclosed.append(waiting.pop())
                yield OPEN, unclosed[-1].label
            yield LEAF, tag
            while unclosed and unclosed[-1].end == index + 1:
                yield CLOSE, unclosed.pop().label

    def __str__(self) -> str:
        words, parts = iter(self.words), []
        for kind, label in self.events():
            opened = f" ({label} {escape(next(words))})" if kind == LEAF else f" ({label}"
            parts.append(")" if kind == CLOSE else opened)
        return f"(ROOT{''.join(parts)})"


def words_of(line: str) -> list[str]:
    """As a treebank divides them, so that a no-break space stays within its word."""
    return [word for word in re.findall(r"[^\s\x85\u2028\u2029]+", line, re.ASCII) if word.strip()]


def escape(word: str) -> str:
    return word.replace("(", "-LRB-").replace(")", "-RRB-")


def read_trees(path: Path, encoding: str | None = None) -> Iterator[Tree]:
    """Without function tags and empty elements. A tree of nothing else has no words."""
    tokens: list[tuple[str, int]] = []  # of one tree, each with its line
    depth = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not depth and line.startswith(("#", "%%", "*x*")):
            continue
        for token in _TOKEN.findall(line):
            if not depth and token != "(":
                cause = "a closing bracket too many" if token == ")" else f"{token[:40]!r}"
                raise InputError(
                    f"{path}, line {number}: {cause} outside any tree; "
                    "expected balanced brackets, as in (S (NP (NNS Cats)) (VP (VBP sleep)))"
                )
            if token in _ROOTS[:3] and tokens[-1][0] == "(" and len(tokens) > 2:
                raise _unclosed(path, tokens, f"when another begins on line {number}")
            tokens.append((token, number))
            depth += (token == "(") - (token == ")")
            if not depth:
                yield _tree(path, tokens)
                tokens = []
    if tokens:
        raise _unclosed(path, tokens, "at the end of the file")


def _unclosed(path: Path, tokens: list[tuple[str, int]], when: str) -> InputError:
    return InputError(
        f"{path}, line {tokens[0][1]}: unbalanced brackets: the tree that begins here is "
        f"still open {when}"
    )


def _tree(path: Path, tokens: list[tuple[str, int]]) -> Tree:
    """From balanced tokens."""
    texts = [text for text, _ in tokens]
    shape = "".join(text if text in "()" else "w" for text in texts)
    words: list[str] = []
    events: list[Event] = []
    for part in re.finditer(r"\(ww\)|\(w?(?=\()|\)|.", shape):
        start, found = part.start(), part[0]
        if found == "(ww)" and texts[start + 1] != _EMPTY:
            events.append((LEAF, texts[start + 1]))
            words.append(texts[start + 2])
        elif found == ")":
            events.append((CLOSE, ""))
        elif found == "(w" or (found, start, shape[1]) == ("(", 0, "("):
            category = _CATEGORY.match(texts[start + 1]) if found == "(w" else None
            events.append((OPEN, category[0] if category else ""))
        elif shape[start : start + 2] == "((":
            raise _unclosed(path, tokens, f"when another begins on line {tokens[start][1]}")
        elif found != "(ww)":
            raise InputError(
                f"{path}, line {tokens[start][1]}: expected (TAG word) or (LABEL (...)) at "
                f"{' '.join(texts[start : start + 4])[:60]!r}; a bracket that is a word is "
                "written -LRB- or -RRB-"
            )
    tree = Tree.of(words, events)
    return tree._replace(spans=[span for span in tree.spans if span.label not in _ROOTS])
