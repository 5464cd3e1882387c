"""Imports run one way, and the core needs no more than torch."""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A part may import those on later rows. "" is the package's own __init__, which gathers the API.
LAYERS = (
    ("__main__",),
    ("cli",),
    ("recipes", "bench", "flash_attn"),
    ("",),
    ("acceleration",),
    ("models", "huggingface", "step"),
    ("nn", "optim"),
    ("structure",),
    ("blocks",),
    ("ops",),
    ("backends",),
    ("triton_kernels", "version", "moved"),
)
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def module_name(path):
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
    return ".".join(parts if parts[0] == "fastformer" else ["fastformer", *parts])


MODULES = {
    module_name(path): ast.parse(path.read_text(encoding="utf-8"))
    for folder in ("fastformer", "triton_kernels")
    for path in (ROOT / folder).rglob("*.py")
}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def part(module):
    return f"{module}.".split(".")[1]


def test_each_part_imports_only_those_below_it():
    upward = [
        f"{module} imports {other}"
        for module, tree in MODULES.items()
        for other in imported(ast.walk(tree))
        if other in MODULES
        and part(other) != part(module)
        and DEPTH[part(other)] <= DEPTH[part(module)]
    ]
    assert not upward
    assert {part(module) for module in MODULES} <= set(DEPTH)


def test_no_modules_import_each_other():
    graph = {name: set(imported(tree.body)) & set(MODULES) for name, tree in MODULES.items()}
    assert "fastformer.ops.attention" in graph["fastformer"]
    TopologicalSorter(graph).prepare()  # raises, naming a cycle


def test_the_package_and_its_command_load_without_any_extra():
    pending, seen = ["fastformer.cli"], set()
    while pending:
        if (module := pending.pop()) not in seen:
            seen.add(module)
            if module in MODULES:
                pending += [module.rpartition(".")[0] or module, *imported(MODULES[module].body)]
    packages = {module.partition(".")[0] for module in seen}
    assert packages - sys.stdlib_module_names == {"fastformer", "torch", "tqdm"}
