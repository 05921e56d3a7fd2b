"""Holds the import directions of the architecture page."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "tritonexec"

# Imports made inside a function, against the direction.
LATE = {
    ("ir", "formats"): "Graph.save",
    ("programs", "formats"): "Program.save, and pickling",
    ("primitives", "backends"): "a custom op's reference is its kernel, interpreted",
}


def levels():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: level for level, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}


def imports(path):
    """Each layer that the file imports, and whether it does so inside a function."""
    tree = ast.parse(path.read_text())
    late = {node for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) for node in ast.walk(each)}
    for node in ast.walk(tree):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            package, *parts = (prefix + alias.name).split(".")
            if package == "tritonexec" and parts and not parts[0].startswith("__"):
                yield parts[0], node in late


def files():
    found = ((path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path) for path in PACKAGE.rglob("*.py"))
    return [(layer, path) for layer, path in found if not layer.startswith("__")]


def test_the_table_lists_every_layer():
    assert set(levels()) == {layer for layer, _ in files()}


def test_imports_go_one_way():
    level = levels()
    against = {
        (layer, other, late)
        for layer, path in files()
        for other, late in imports(path)
        if other != layer and level[other] >= level[layer]
    }
    assert against == {(*pair, True) for pair in LATE}


def test_the_runtime_knows_nothing_of_the_compiler():
    used = {other for layer, path in files() if layer == "runtime" for other, _ in imports(path)}
    assert used <= {"errors", "host", "lru", "options", "ir", "plan", "backends", "runtime"}
