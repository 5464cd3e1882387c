"""Streams in blocks of bounded size, so that memory does not depend on the input's."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_ITEM_OVERHEAD = 100  # what a tokenizer spends on an empty text, in characters' worth


def blocks(items: Iterable[Item], size: Callable[[Item], int], full: int) -> Iterator[list[Item]]:
    """Consecutive items. A block ends with the item that brings its size to `full`."""
    block, total = [], 0
    for item in items:
        block.append(item)
        if (total := total + size(item)) >= full:
            yield block
            block, total = [], 0
    if block:
        yield block


def text_blocks(
    items: Iterable[Item], characters: Callable[[Item], int], full: int = 250_000
) -> Iterator[list[Item]]:
    """What to give a tokenizer at once. It needs some 150 bytes for each character."""
    return blocks(items, lambda item: characters(item) + _ITEM_OVERHEAD, full)
