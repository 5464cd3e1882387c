"""Recognises a loop in which nothing but the next layer sees a layer's output."""

import ast
import functools
import inspect
import textwrap
from types import CodeType


@functools.cache
def only_chains(code: CodeType, line: int) -> bool:
    """Whether this line begins `for layer in self.layers: x = layer(x, ...)`, and no more."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return False
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For))
    return any(loop.lineno + first - 1 == line and _is_chain(loop) for loop in loops)


def _is_chain(loop: ast.For) -> bool:
    layers, layer = loop.iter, loop.target
    match layers, layer:
        case ast.Call(ast.Name("enumerate"), [counted], []), ast.Tuple([_, second]):
            layers, layer = counted, second
    match layers:
        case ast.Subscript(sliced, ast.Slice()):
            layers = sliced
    match layers, layer, loop.body:
        case (
            ast.Attribute(ast.Name("self")),
            ast.Name(name),
            [
                ast.Assign(
                    [ast.Name(result)], ast.Call(ast.Name(called), [ast.Name(given), *_]) as call
                )
            ],
        ) if (called, given) == (name, result):
            within = list(ast.walk(call))
            reads = sum(isinstance(node, ast.Name) and node.id == result for node in within)
            return reads == 1 and sum(isinstance(node, ast.Call) for node in within) == 1
    return False
