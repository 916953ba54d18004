import socket
import subprocess
import sys

import pytest


@pytest.fixture
def start_python():
    """Starts Python with the given arguments, and ends it with the test."""
    processes = []

    def start(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, text=True, **pipes, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_python(start_python):
    def run(*arguments):
        process = start_python(*arguments)
        output, errors = process.communicate(timeout=300)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    return run


@pytest.fixture
def torchrun():
    """Python's arguments to start that many ranks."""

    def arguments(ranks):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]

    return arguments
