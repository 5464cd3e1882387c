"""Reads, in a dataflow, the many spellings of splitting tokens into heads and merging them."""

from types import EllipsisType
from typing import Any, NamedTuple

from fastformer.structure.links import link_of, number_at
from fastformer.structure.symbolic import Node, Trace, Unknown


class Split(NamedTuple):
    projected: Node
    size: Node  # the setting that holds a head's size
    factor: Node | None  # what the projection was multiplied by
    norm: str | None  # the path of a module that each head goes through


def split(trace: Trace, node: Any) -> Split:
    """Of [B, L, H·D] as [B, H, L, D]."""
    node, factor = _without_factor(node)
    norm, node = _without_module(node)
    match _method(node):
        case (tensor, "transpose", (1, 2) | (2, 1)) | (tensor, "permute", (0, 2, 1, 3)):
            norm, tensor = (norm, tensor) if norm else _without_module(tensor)
            projected, sizes = _unbound(tensor) or _reshaped(tensor)
        case _:
            raise Unknown("the heads are not transposed")
    if factor is None and norm is None:
        projected, factor = _without_factor(projected)
    if len(sizes) != 4 or not _is_batch(sizes[0]) or not number_at(sizes[3]):
        raise Unknown("the heads have another shape")
    if not _is_length(sizes[1], projected):
        if sizes[1] != -1 or not number_at(sizes[2]):
            raise Unknown("the heads have another length")
        if trace.pin(sizes[2]) * trace.pin(sizes[3]) != _width(trace, projected):
            raise Unknown("the heads regroup the tokens")
    return Split(projected, sizes[3], factor, norm)


def merged(node: Any) -> Node | None:
    """The call whose first result, of [B, L, H, D], this is as [B, L, H·D]."""
    match _reshaped(node):
        case Node("item", (Node("call") as call, 0)) as out, (batch, length, _):
            return call if _is_batch(batch) and _is_length(length, out) else None
    return None


def projections(trace: Trace, nodes: list[Node]) -> list[Node]:
    """The calls whose results, side by side, are the queries, keys and values."""
    if whole := _sliced(trace, nodes):
        return [whole]
    shared = [_piece(trace, node) for node in nodes]
    if not any(shared):
        return nodes
    own = 0 if shared[0] else 1
    whole = nodes[-1].args[0]
    for index, (node, piece) in enumerate(zip(nodes[own:], shared[own:], strict=True)):
        if piece is None or node.args[0] is not whole or piece[1:] != (index, 3 - own):
            raise Unknown("one projection is split in another way")
    return [*nodes[:own], shared[-1][0]]  # type: ignore[index]


def _sliced(trace: Trace, nodes: list[Node]) -> Node | None:
    """The projection that these are consecutive slices of, the last two equally wide."""
    wholes, bounds = [], []
    for node in nodes:
        match node:
            case Node("item", (whole, (EllipsisType(), Node("slice", (start, stop, None))))):
                wholes.append(whole)
                bounds.append((start or 0, stop or _width(trace, whole)))
            case _:
                return None
    (_, first), (_, second), _ = bounds
    end = _width(trace, whole)
    tiles = bounds == [(0, first), (first, second), (second, end)] and len(set(wholes)) == 1
    if not (tiles and type(first) is type(second) is int and 0 < second - first == end - second):
        raise Unknown("one projection is sliced in another way")
    return whole


def _piece(trace: Trace, node: Node) -> tuple[Node, int, int] | None:
    """If this is one of equal pieces of a last axis: the whole, its index, and their number."""
    match node:
        case Node("item", (Node("call", (cut, amount), {"dim": 2 | -1}), int(index))):
            match cut:
                case Node("attribute", (whole, "chunk")) if type(amount) is int:
                    return whole, index, amount
                case Node("attribute", (whole, "split")) if number_at(amount):
                    count, rest = divmod(_width(trace, whole), trace.pin(amount))
                    return None if rest else (whole, index, count)
        case Node("third", (whole, int(index))):
            return whole, index, 3
    return None


def _width(trace: Trace, node: Node) -> int:
    match node:
        case Node("call", (Node("part", (_, projection)), _)):
            if width := getattr(projection, "out_features", getattr(projection, "nf", None)):
                return width
    raise Unknown("a projection's width is not known")


def _method(node: Any) -> tuple[Any, str, tuple[Any, ...]] | None:
    """The tensor, the method and its arguments, of a call other than `contiguous`."""
    match node:
        case Node("call", (Node("attribute", (tensor, name)), *args), keywords) if not keywords:
            return _method(tensor) if name == "contiguous" else (tensor, name, tuple(args))
    return None


def _reshaped(node: Any) -> tuple[Any, tuple[Any, ...]]:
    match _method(node):
        case (tensor, "view" | "reshape", ([*sizes],) | [*sizes]):
            return tensor, tuple(sizes)
    return node, ()


def _unbound(node: Any) -> tuple[Node, tuple[Any, ...]] | None:
    """Of `whole.view(B, L, 3, H, D).unbind(2)[index]`: that third, and the sizes of its heads."""
    match node:
        case Node("item", (Node("call", (Node("attribute", (x, "unbind")), *axis), named), index)):
            whole, sizes = _reshaped(x)
            if [*axis, *named.values()] in ([2], [-3]) and len(sizes) == 5 and sizes[2] == 3:
                return Node("third", (whole, index)), (*sizes[:2], *sizes[3:])
    return None


def _without_module(node: Any) -> tuple[str | None, Any]:
    match link_of(node):
        case (str(path), x):
            return path, x
    return None, node


def _without_factor(node: Any) -> tuple[Any, Node | None]:
    match node:
        case Node("mul", (Node() as tensor, factor)) if number_at(factor):
            return tensor, factor
    return node, None


def _is_batch(size: Any) -> bool:
    match size:
        case Node("size", (tensor, 0)):
            return _origin(tensor) is not None
    return False


def _is_length(size: Any, tokens: Node) -> bool:
    match size:
        case Node("size", (tensor, 1)):
            return _origin(tensor) is _origin(tokens) is not None
    return False


def _before_heads(query: Any) -> Any:
    """What `split` will find to be projected."""
    match query:
        case Node("item", (Node("call", (Node("global"), unrotated, *_)), 0)):
            query = unrotated
    transposed = _method(_without_module(_without_factor(query)[0])[1])
    tensor = transposed and _without_module(transposed[0])[1]
    return (_unbound(tensor) or _reshaped(tensor))[0]


def _origin(node: Any) -> Node | None:
    """The layer's input whose first two axes this has, if the whole turns out to be a block."""
    match node:
        case Node("input"):
            return node
        case Node("item", (Node("call", (Node("attribute", (x, "split" | "chunk")), _)), _)):
            return _origin(x)
        case Node("item", (Node("call", (_, _, query, _, _, *_)), 0)):
            return _origin(_before_heads(query))
        case Node("third", (x, _)) | Node("item", (x, (EllipsisType(), Node("slice")))):
            return _origin(x)
        case Node("call", (Node("part" | "global"), x, *_)) | Node("mul", (x, _)):
            return _origin(x)
        case Node("add", (x, y)):
            return _origin(x) or _origin(y)
    return None
