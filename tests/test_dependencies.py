"""The tree has the layers of docs/architecture.md, and each uses only those above it."""

import ast
import graphlib
import os
import re
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import pytest

import shoal

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python/shoal"

# The other public headers hold plain values, and belong to src/base.
PUBLIC_HEADERS = {
    "src/transport": ["shared_buffer"],
    "src/rendezvous": ["launch"],
    "src/collectives": ["bootstrap", "communicator", "mpi", "shoal", "stats", "work"],
}
# Other projects' headers, and the only folders that may include them.
CONFINED = {r"(torch|ATen|c10)/": ["bindings/torch"], r"pybind11/|Python\.h": ["bindings"]}


def rows_under(heading):
    """The names in the first column of a table, row by row."""
    page = (ROOT / "docs/architecture.md").read_text()
    table = page[page.index(f"\n| {heading} |") :].split("\n\n")[0]
    return [re.findall(r"`(.+?)`", row.split("|")[1]) for row in table.strip().splitlines()[2:]]


def wrong_ways(uses, rows):
    """`uses` has (user, used, where). Within a row, only a cycle is wrong."""

    def row_of(name):
        for index, row in enumerate(rows):
            if any(fnmatch(name, pattern) for pattern in row):
                return index
        pytest.fail(f"{name} has no row in docs/architecture.md")

    graph, wrong = defaultdict(set), []
    for user, used, where in uses:
        if row_of(used) > row_of(user):
            wrong.append(f"{where}: {user} uses {used}")
        elif used != user:
            graph[user].add(used)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        wrong.append(f"a cycle: {' <- '.join(error.args[1])}")
    return wrong


def includes():
    for top in ("include", "src", "bindings"):
        for path in (ROOT / top).rglob("*"):
            if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
                for mark, name in re.findall(r'^# *include (["<])(.+)[">]', path.read_text(), re.M):
                    yield path, name, mark == '"'


def layer_of(path):
    parts = path.parts
    if parts[0] == "include":
        return next((at for at, stems in PUBLIC_HEADERS.items() if path.stem in stems), "src/base")
    return "/".join(parts[:2]) if len(parts) > 2 else f"{parts[0]}/*.h"


def our_includes():
    """Pairs of a file and a header of ours that it includes, relative to the root."""
    for path, name, is_ours in includes():
        if is_ours:
            folders = (path.parent, ROOT / "src", ROOT / "include", ROOT / "bindings/torch")
            used = next(folder / name for folder in folders if (folder / name).exists())
            yield path.relative_to(ROOT), Path(os.path.normpath(used)).relative_to(ROOT)


def test_cpp_layers():
    uses = [(layer_of(path), layer_of(used), path) for path, used in our_includes()]
    assert wrong_ways(uses, rows_under("Folder")) == []


def test_public_headers_include_only_each_other():
    used = {used for path, used in our_includes() if path.is_relative_to("include")}
    assert {header.parent for header in used} == {Path("include/shoal")}


def test_the_bindings_include_only_public_headers_and_each_layers_api():
    apis = {path.relative_to(ROOT) for path in ROOT.glob("src/*/api.h")}
    apis.add(Path("src/kernels/gpu/api.h"))
    private = [
        f"{path} includes {used}"
        for path, used in our_includes()
        if path.is_relative_to("bindings") and used.is_relative_to("src") and used not in apis
    ]
    assert private == []


def test_the_library_knows_neither_torch_nor_python():
    for path, name, _ in includes():
        for pattern, folders in CONFINED.items():
            if re.match(pattern, name):
                assert any(path.is_relative_to(ROOT / folder) for folder in folders), (path, name)


def test_every_row_exists():
    for heading, folder in (("Folder", ROOT), ("Modules", PACKAGE)):
        for name in (name for row in rows_under(heading) for name in row):
            assert [*folder.glob(name), *folder.glob(f"{name}.py")], name


def test_every_layer_of_the_library_has_a_folder_of_tests():
    layers = {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    assert layers <= {path.name for path in (ROOT / "tests").iterdir()}


def modules_used_in(source):
    """Also those that it reaches inside functions, or through `import shoal`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this test"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "shoal":
            names = [f"shoal.{node.attr}"]
        else:
            continue
        for parts in (name.split(".") for name in names if name.startswith("shoal.")):
            yield shoal._HOMES.get(parts[1], f"shoal.{parts[1]}").split(".")[1]


def test_python_layers():
    uses = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        user = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        uses += [(user, used, path) for used in {user, *modules_used_in(path.read_text())}]
    assert wrong_ways(uses, rows_under("Modules")) == []


def test_the_check_sees_what_points_the_wrong_way():
    source = "import shoal.a\ndef f():\n    from shoal import b\n    shoal.save_checkpoint()"
    assert set(modules_used_in(source)) == {"a", "b", "checkpoint"}
    rows = [["a"], ["b*"]]
    assert wrong_ways([("b1", "a", "x"), ("b1", "b2", "x")], rows) == []
    assert wrong_ways([("a", "b1", "x")], rows) == ["x: a uses b1"]
    assert "cycle" in wrong_ways([("b1", "b2", "x"), ("b2", "b1", "x")], rows)[0]
