"""What a user is told on a machine whose compiler, CMake or C++ runtime is too old."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADVICE = (ROOT / "cmake/getting_gcc.txt").read_text().splitlines()


def run(*command, **variables):
    inherited = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def assert_refused(done, culprit):
    assert done.returncode != 0
    assert str(culprit) in done.stderr and "too old" in done.stderr, done.stderr
    assert [line for line in ADVICE if line not in done.stderr] == [], done.stderr


@pytest.fixture
def old_compiler():
    found = [path for version in range(11, 16) if (path := shutil.which(f"g++-{version}"))]
    return found[0] if found else pytest.skip("none of g++-11 to g++-15 is installed")


@pytest.fixture
def old_cmake():
    for path in (Path(folder, "cmake") for folder in os.get_exec_path()):
        if path.is_file() and run(path, "--version").stdout.startswith("cmake version 3."):
            return path
    pytest.skip("CMake 3 is not installed")


@pytest.fixture
def checkout(tmp_path):
    """What make reads of a fresh clone."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    for folder in ("cmake", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def test_make_refuses_an_old_compiler_before_it_installs_anything(checkout, old_compiler):
    assert_refused(run("make", "-C", checkout, "demo", CXX=old_compiler), old_compiler)
    assert_refused(run("make", "-C", checkout, f"CXX={old_compiler}"), old_compiler)
    assert sorted(path.name for path in checkout.iterdir()) == ["Makefile", "cmake", "scripts"]


def test_make_refuses_an_old_cmake(checkout, old_cmake):
    (programs := checkout / "bin").mkdir()
    (programs / "cmake").symlink_to(old_cmake)
    assert_refused(run("make", "-C", checkout, PATH=f"{programs}:{os.environ['PATH']}"), "cmake")


def test_help_needs_no_compiler(checkout):
    assert "test-long" in run("make", "-C", checkout, "help", CXX="no-such-compiler").stdout


def test_cmake_refuses_an_old_compiler_and_then_takes_a_new_one(old_compiler, tmp_path):
    configure = ("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja")
    assert_refused(run(*configure, CXX=old_compiler), old_compiler)
    again = run(*configure)
    assert again.returncode == 0, again.stderr


def test_an_old_cmake_refuses_itself(old_cmake, tmp_path):
    assert_refused(run(old_cmake, "-S", ROOT, "-B", tmp_path), "CMake 3.")


@pytest.mark.parametrize("script", ["import torch, shoal", "import shoal; shoal.Communicator"])
def test_the_import_explains_an_old_cpp_runtime(script):
    runtimes = sorted(Path("/usr/lib").glob("*-linux-gnu/libstdc++.so.6.0.3[0-4]"))
    if not runtimes:
        pytest.skip("the system has no libstdc++ of GCC 12 to 15")
    done = run(sys.executable, "-c", script, LD_PRELOAD=str(runtimes[0]))
    assert "ImportError: shoal needs the C++ runtime of GCC 16" in done.stderr, done.stderr
    assert f"{runtimes[0]}, which lacks " in done.stderr and "libstdcxx>=16" in done.stderr
