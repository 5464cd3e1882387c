"""Finds forward hooks that treat the axes of packed tokens as those of examples and positions.

A hook is the user's code, with state of its own, so it can only be judged while it really runs.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastformer.blocks.examples import source_of

_LIBRARIES = ("torch.", "transformers.", "fastformer.", "accelerate.", "deepspeed.")
_BY_PLACE = ("select", "index", "index_put", "index_put_", "unbind")

Place = tuple[dict[int, Any], int]  # a module's table of hooks, and a key in it


class HookWatch:
    """Remembers a hook by its code, since many are registered anew for each call."""

    def __init__(self) -> None:
        self.harmless: dict[Any, bool] = {}

    def survey(self, modules: Iterable[nn.Module]) -> tuple[list[Place], str | None]:
        """The hooks that are yet to be judged, and any reason to run padded."""
        unknown = []
        for module in modules:
            for table in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in table.items():
                    if source_of(hook).startswith(_LIBRARIES):
                        continue
                    if (harmless := self.harmless.get(_code_of(hook))) is None:
                        unknown.append((table, key))
                    elif not harmless:
                        name = type(module).__name__
                        return [], f"a hook on {name} picks out examples or positions"
        return unknown, None

    @contextmanager
    def judging(self, places: list[Place]) -> Iterator[list[Any]]:
        """Yields a list that gains each hook that is cut short. The call must then be repeated."""
        stopped: list[Any] = []
        with ExitStack() as undo:
            # A shared module is met twice.
            for table, key in {(id(place[0]), place[1]): place for place in places}.values():
                undo.callback(_put_back, table, key, table[key])
                table[key] = partial(self._run, table[key], stopped)
            yield stopped

    def _run(self, hook: Any, stopped: list[Any], module: nn.Module, *call: Any) -> Any:
        tensors = (leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor))
        tokens = next((t.shape[1] for t in tensors if t.ndim > 2 and t.shape[0] == 1), 0)
        if tokens < 2:
            return hook(module, *call)
        try:
            with _Axes(tokens):
                result = hook(module, *call)
        except Exception:  # if it is not for the packing, the padded call will raise it again
            self.harmless[_code_of(hook)] = False
            stopped.append(hook)
            return None
        self.harmless.setdefault(_code_of(hook), True)
        return result


class _Axes(TorchDispatchMode):
    """Raises at an op that tells one packed token from another by its place."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.axes = 1, tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packed = [
            t for t in tree_leaves(args) if isinstance(t, Tensor) and t.shape[:2] == self.axes
        ]
        if packed and packed[0] is args[0] and func.overloadpacket.__name__ in _BY_PLACE:
            where = args[1] if len(args) > 1 else 0
            if isinstance(where, int):
                by_place = where % packed[0].ndim < 2
            else:
                by_place = any(index is not None for index in where[:2])
            if by_place:
                raise IndexError("the tokens are packed")
        out = func(*args, **(kwargs or {}))
        reshaped = isinstance(out, Tensor) and out.ndim > 1 and out.shape[:2] != self.axes
        if packed and reshaped and out.numel() != packed[0].numel():
            raise IndexError("the tokens are packed")
        return out


def _code_of(hook: Any) -> Any:
    while isinstance(hook, partial):
        hook = hook.func
    return getattr(hook, "__code__", type(hook))


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:  # or it has removed itself
        table[key] = hook
