"""Only shoal._compat uses the private names of other libraries."""

import ast
import importlib
import inspect
import re

import pytest
import torch
from private_names import COMPAT, TREES, members_defined_in, uses_in

OURS = set().union(*map(members_defined_in, TREES.values()))
# Shoal's optimizers have `_parameters` as every nn.Module does, so the owner's name must tell.
ALSO_A_MODULES = OURS & vars(torch.nn.Module()).keys()
# The supervisor is a script that imports nothing of Shoal.
EXEMPT = {("shoal.launch.run.supervisor", "_run_module_as_main")}


def imported_from_others(tree):
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if getattr(node, "module", alias.name).split(".")[0] != "shoal":
                yield alias.asname or alias.name.split(".")[0]


def foreign_uses(tree):
    others = set(imported_from_others(tree))
    for name, line, owner in uses_in(tree):
        is_ambiguous = name in ALSO_A_MODULES and not re.search(r"^self$|optimizer$", owner)
        if name not in OURS or owner.split(".")[0] in others or is_ambiguous:
            yield name, line


def foreign_members(kind, definition):
    """The private members that a class defines and another library's base class has too."""
    bases = [it for it in kind.__mro__ if it.__module__.split(".")[0] not in ("shoal", "builtins")]
    written_in_python = (it for it in bases if inspect.isfunction(vars(it).get("__init__")))
    sources = "".join(map(inspect.getsource, written_in_python))
    return {
        name
        for name in members_defined_in(definition)
        if any(hasattr(base, name) for base in bases) or re.search(rf"self\.{name}\b", sources)
    }


def test_no_other_module_uses_a_private_name():
    found = [
        f"{module}:{line}: {name}"
        for module, tree in TREES.items()
        if module not in COMPAT
        for name, line in foreign_uses(tree)
        if (module, name) not in EXEMPT
    ]
    assert found == []


def test_no_other_module_overrides_a_private_member():
    found = [
        f"{module}.{node.name}.{name}"
        for module, tree in TREES.items()
        if module not in COMPAT
        for node in tree.body
        if isinstance(node, ast.ClassDef) and node.bases and members_defined_in(node)
        for name in foreign_members(getattr(importlib.import_module(module), node.name), node)
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree",
        "importlib.import_module('torch._inductor')",
        "group._get_backend(device)",
        "getattr(model, '_keep_in_fp32_modules', None)",
        "cached_file(name, _raise_exceptions_for_missing_entries=False)",
        "module._parameters",
        "import torch\ntorch._native",
    ],
)
def test_the_check_sees_a_use(source):
    assert list(foreign_uses(ast.parse(source)))


def test_the_check_sees_an_override():
    source = "class A:\n def _apply(self): self._modules = self._own = None"
    kind = type("A", (torch.nn.Linear,), {"__module__": "shoal"})
    assert foreign_members(kind, ast.parse(source)) == {"_apply", "_modules"}
