"""Each way to install Shoal, into a new environment."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INSTALL = Path(__file__).with_name("install.sh")


@pytest.mark.long(suite="wheel")
def test_the_wheel(run_script):
    if not list(ROOT.glob("dist/*.whl")):
        pytest.skip("`make wheel` has not been run")
    assert run_script(INSTALL, "wheel") == 0


@pytest.mark.long(suite="git-install")
def test_from_a_git_url(run_script):
    assert run_script(INSTALL, "git") == 0


@pytest.mark.long(suite="own-torch")
def test_beside_a_torch_that_is_installed(run_script):
    assert run_script(INSTALL, "own-torch") == 0


@pytest.mark.long(suite="clang")
def test_built_by_clang(run_script):
    assert run_script(INSTALL, "clang") == 0
