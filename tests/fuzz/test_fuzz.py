"""The fuzzers of every parser."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]


@pytest.mark.long(suite="fuzz")
@pytest.mark.skipif(not shutil.which("clang++-22"), reason="Clang 22 is not installed")
@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="Atheris is not installed")
def test_no_input_breaks_a_parser(run_script):
    build, compiler = ROOT / "build/fuzz", f"-DCMAKE_CXX_COMPILER={ROOT}/scripts/clang.sh"
    subprocess.run(["cmake", "-S", FOLDER, "-B", build, "-G", "Ninja", compiler], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    assert run_script(FOLDER / "fuzz.py") == 0
