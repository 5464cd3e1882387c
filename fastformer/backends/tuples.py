"""Named tuples in code that is compiled. torch 2.8 traces neither their `_replace` nor a slice."""

from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record", bound=NamedTuple)


def replaced(record: Record, **changes: Any) -> Record:
    kind: Any = type(record)
    kept = {name: getattr(record, name) for name in kind._fields}
    return kind(**{**kept, **changes})
