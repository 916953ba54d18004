"""Every snippet has a test, and what the pages link to or name exists."""

import importlib
import pkgutil
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from snippets import PAGES, ROOT, SNIPPETS, claims, snippets_of

every_page = pytest.mark.parametrize("page", PAGES)

MAKEFILE = (ROOT / "Makefile").read_text()
TARGETS = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\.PHONY:((?:.*\\\n)*.*)", MAKEFILE))))
SUITES = set(re.findall(r"[\w-]+", re.search(r"^SUITES :=((?:.*\\\n)*.*)", MAKEFILE, re.M)[1]))
OPTIONS_OF_OTHER_PROGRAMS = {"--bind-to", "--build-arg", "--build-context", "--index-url"}
OPTIONS_OF_OTHER_PROGRAMS |= {"--help", "--local-rank", "--no-build-isolation", "-fsanitize"}
OPTIONS_OF_OTHER_PROGRAMS |= {"-rP"}


def inline(page, *kinds):
    return [part for token in PAGES[page] for part in token.children or () if part.type in kinds]


def code_in(page):
    return [span.content for span in inline(page, "code_inline")]


def anchors_of(page):
    tokens = PAGES[page]
    titles = [tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-") for title in titles}


def test_every_snippet_is_run():
    for module in Path(__file__).parent.glob("*.py"):
        importlib.import_module(module.stem)
    assert [pattern for pattern, found in claims.items() if not found] == []
    claimed = {snippet for found in claims.values() for snippet in found}
    left = [f"{snippet}: {snippet.text}" for snippet in SNIPPETS if snippet not in claimed]
    assert not left, "\n".join(["Give each a test, or mark sample output as `text`:", *left])


def test_no_kind_of_block_escapes():
    page = "```\na\n```\n\n    b\n\n- ~~~sh\n  c \\\n  d\n  # e\n  f\n  ~~~\n\n```text\ng\n```"
    found = snippets_of("page", MarkdownIt().parse(page))
    assert [snippet.text for snippet in found] == ["a\n", "b\n", "c \\\nd", "f"]


@every_page
def test_links(page):
    for link in inline(page, "link_open", "image"):
        address = urlsplit(link.attrs.get("href") or link.attrs["src"])
        if not address.scheme:
            path = ((ROOT / page).parent / unquote(address.path or Path(page).name)).resolve()
            assert path.exists()
            if address.fragment:
                assert address.fragment in anchors_of(str(path.relative_to(ROOT.resolve())))


def test_a_link_leads_to_every_page():
    links = [link.attrs["href"] for page in PAGES for link in inline(page, "link_open")]
    linked = {Path(urlsplit(link).path).name for link in links}
    assert [page for page in PAGES if "/" in page and Path(page).name not in linked] == []


@every_page
def test_make_targets(page):
    code = "\n".join(code_in(page))
    named = re.findall(r"\bmake ([a-z][\w-]*)", code) + re.findall(r"^test-[\w-]+$", code, re.M)
    assert set(named) <= TARGETS
    assert set(re.findall(r"\bSUITE=([a-z][\w-]*)", code)) <= SUITES


def test_the_few_make_targets_are_all_listed():
    assert len(TARGETS) <= 15
    assert TARGETS - set(code_in("docs/commands.md")) == set()
    shown = subprocess.check_output(["make", "help"], cwd=ROOT, text=True)
    assert TARGETS - {line.partition(" ")[0] for line in shown.splitlines()} == set()


def test_every_long_suite_is_listed_and_can_be_run():
    assert SUITES - set(code_in("docs/testing.md")) == set()
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    marked = set(re.findall(r'mark\.long\(suite="([\w-]+)"\)', sources))
    assert marked | set(re.findall(r"^([\w-]+)\.run =", MAKEFILE, re.M)) == SUITES


@pytest.fixture(scope="module")
def options():
    folders = ("python", "benchmarks", "examples", "scripts", "tests")
    sources = (path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    parsers = "".join(source for source in sources if "import argparse\n" in source)
    # The benchmarks also make an option of each key of a dict of lists.
    keys = [f"--{key}" for key in re.findall(r'"(\w+)": (?:\[|list\()', parsers)]
    return {one.replace("_", "-") for one in re.findall(r'"(--?[a-z][\w-]*)"', parsers) + keys}


@every_page
def test_options(page, options):
    commands = [one.text for one in SNIPPETS if one.page == page and one.text.startswith("make ")]
    ours = commands + [
        code for code in code_in(page) if re.match(r"-|shoal |make |ARGS=|python -m sh", code)
    ]
    named = re.findall(r"(?<![\w-])--?[a-z][\w-]*", "\n".join(ours))
    named = {option.replace("_", "-") for option in named}
    assert named - options - OPTIONS_OF_OTHER_PROGRAMS == set()


@every_page
def test_python_names_and_paths(page):
    for code in code_in(page):
        if name := re.match(r"shoal(\.\w+)+", code):
            pkgutil.resolve_name(name[0])
        if re.fullmatch(r"(src|include|bindings|python|tests|benchmarks|examples)/[\w/.-]*", code):
            assert (ROOT / code).exists()
