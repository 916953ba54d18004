"""Finds the private names that the package's source defines and uses."""

import ast
import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "python"
TREES = {
    ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in sorted(SOURCES.rglob("*.py"))
}
COMPAT = {name: tree for name, tree in TREES.items() if name.startswith("shoal._compat")}

# The standard library documents these.
_DOCUMENTED = {"_asdict", "_replace", "_exit"}


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name)) and name not in _DOCUMENTED


def members_defined_in(tree):
    """The methods and attributes of its classes."""
    names = set()
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in kind.body:
            if isinstance(statement, ast.FunctionDef):
                names.add(statement.name)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                targets = getattr(statement, "targets", None) or [statement.target]
                names.update(map(ast.unparse, targets))
        for node in ast.walk(kind):
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_stored and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return set(filter(is_private, names))


def uses_in(tree):
    """Each private name with its line, and the source of what it is taken from, or else ""."""
    for node in ast.walk(tree):
        names, owner = [], ""
        match node:
            case ast.Attribute():
                names, owner = [node.attr], ast.unparse(node.value)
            case ast.keyword(arg=str(name)):
                names = [name]
            case ast.Constant(value=str(text)) if not text.isupper():
                names = text.split(".") if re.fullmatch(r"(?!shoal\.)[\w.]+", text) else []
            case ast.Import():
                paths = (alias.name.split(".") for alias in node.names)
                names = [name for path in paths if path[0] != "shoal" for name in path]
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] != "shoal":
                names, owner = [*module.split("."), *(alias.name for alias in node.names)], module
        yield from ((name, node.lineno, owner) for name in names if is_private(name))
