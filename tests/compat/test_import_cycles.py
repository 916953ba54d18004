"""No modules import each other, whether at the top, inside a function or for type checkers."""

import ast
import graphlib

import pytest
from private_names import TREES


def imports_of(module, trees):
    for node in ast.walk(trees[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in trees else node.module for name in names)


def check(trees):
    # `shoal` itself loads the modules behind its names only when they are used.
    graph = {module: set(imports_of(module, trees)) for module in trees if module != "shoal"}
    graphlib.TopologicalSorter(graph).prepare()


def test_there_is_no_cycle():
    check(TREES)


def test_the_check_sees_a_cycle():
    sources = {
        "p.a": "def f():\n    from p import b",
        "p.b": "if TYPE_CHECKING:\n    from p.a import f",
    }
    with pytest.raises(graphlib.CycleError):
        check({name: ast.parse(source) for name, source in sources.items()})
