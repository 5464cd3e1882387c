"""Finds ops whose result depends on how many tokens share a row.

They may do nothing on a small probe, and much on a real batch: an expert's capacity is not reached,
or a scale that grows with the position is still one.
"""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NEIGHBOURS = ("convolution", "conv1d", "conv2d", "pool", "fft")
_SCANS = ("cumsum", "cumprod", "cummax", "logcumsumexp", "topk", "sort")
_LOOKUPS = ("index", "gather", "scatter", "take")


class Watch(TorchDispatchMode):
    """`tokens` must be a prime that divides none of the model's sizes."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.finding: str | None = None
        self.counters: dict[int, Tensor] = {}  # integers that follow from a place in the row

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        out = result[0] if isinstance(result, (tuple, list)) and result else result
        if isinstance(out, Tensor) and self.finding is None:
            self.finding = self._judge(func, args, kwargs or {}, out)
        return result

    def _judge(self, func: Any, args: Any, kwargs: dict[str, Any], out: Tensor) -> str | None:
        name, tokens = func.overloadpacket.__name__, self.tokens
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if any(part in name for part in _NEIGHBOURS):
            return "mixes tokens outside attention"
        if out.shape.count(tokens) > 1:
            return "compares tokens with one another outside attention"
        if name in _SCANS and source is not None and source.ndim > 1:
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            if source.shape[given.get("dim", -1)] == tokens:
                return "ranks or counts the tokens of a row, as a limit on experts does"

        has_tokens = source is not None and any(size % tokens == 0 for size in source.shape)
        counts = tokens in out.shape and (name == "arange" or (name == "slice" and not has_tokens))
        if not counts and any(id(leaf) in self.counters for leaf in tree_leaves((args, kwargs))):
            # Using a count to fetch tokens, as experts do, makes nothing depend on it.
            fetches = has_tokens and id(source) not in self.counters
            counts = not (fetches and name.startswith(_LOOKUPS))
        if counts and out.is_floating_point():
            return "takes a token's place in its row for its position"
        if counts:
            self.counters[id(out)] = out
        return None
