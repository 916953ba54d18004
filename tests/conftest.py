"""Its presence puts this folder on sys.path, so that every suite can import `ranks`."""

import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks.hosts import make_hosts, why_no_hosts


def pytest_addoption(parser):
    parser.addoption("--script-options", default="", help="for the script that a long test runs")


@pytest.fixture
def run_script(pytestconfig, capfd):
    """Runs a long suite's script with its progress in sight, and gives its exit status."""

    def run(script, *arguments):
        command = [sys.executable, script] if script.suffix == ".py" else [script]
        command += [*arguments, *shlex.split(pytestconfig.getoption("script_options"))]
        # Not subprocess.run, which on Ctrl-C would kill the script before it has cleaned up.
        with capfd.disabled(), subprocess.Popen(command, cwd=pytestconfig.rootpath) as process:
            return process.wait()

    return run


@pytest.fixture
def new_hosts():
    """`make_hosts`, for the length of the test, which is skipped if there can be none."""
    if reason := why_no_hosts():
        pytest.skip(reason)
    with ExitStack() as stack:
        yield lambda count, **options: stack.enter_context(make_hosts(count, **options))
