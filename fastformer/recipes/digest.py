"""How a resumed run knows its data again."""

import hashlib
from collections.abc import Iterable


class Digest:
    """Of the data as read, so that the form of its file does not count."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._state = hashlib.sha256()
        for item in items:
            self.add(item)

    def add(self, item: object) -> None:
        self._state.update(ascii(item).encode())

    def __str__(self) -> str:
        return self._state.hexdigest()[:16]
