"""The cache of plans, and of whatever else is worked out once for many calls."""

from collections.abc import Hashable
from typing import Any, TypeVar

from fastformer.backends import choice
from fastformer.backends.interface import Request

Value = TypeVar("Value")

_caches: list["Cache[Any]"] = []


class Cache(dict[Hashable, Value]):
    """Starts afresh when it is full, so that a hit costs no more than a dictionary's."""

    def __init__(self, most: int = 4096) -> None:
        self._most = most
        _caches.append(self)

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self._most:
            self.clear()
        self[key] = value
        return value


_plans: Cache[Any] = Cache()


def get(name: str, request: Request) -> Any:
    """The plan of the kernel back end that `choice.select` named."""
    backend = choice.kernels(name)
    key: Any = (backend, backend.settings(request.device), type(request), request)
    return _plans.get(key) or _plans.keep(key, backend.plan(request))


def forget() -> None:
    for cache in _caches:
        cache.clear()
