"""Real launchers, and the processes that they start."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.hosts import write_remote_shell
from benchmarks.plan import BUILD

PEERS = BUILD / "peers"
NAMES = {"openmpi": "Open MPI", "openmpi4": "Open MPI", "mpich": "MPICH", "intelmpi": "Intel MPI"}


def path_with(*folders):
    """This Python's programs come first."""
    return ":".join(map(str, [Path(sys.executable).parent, *folders, os.environ["PATH"]]))


def mpirun(peer, ranks, hosts=(), folder=None):
    """The words that start `ranks` ranks, here or spread over `hosts`. It has no MASTER_ADDR."""
    programs = PEERS / peer / "bin"
    if not programs.exists():
        pytest.skip(f"`make build/peers/{peer}/installed` has not been run")
    words = ["env", f"PATH={path_with(programs)}", programs / "mpiexec", "-n", str(ranks)]
    is_open_mpi = NAMES[peer] == "Open MPI"
    if is_open_mpi:
        words += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    if not hosts:
        return words
    shell, each = folder / "rsh", ranks // len(hosts)
    write_remote_shell(hosts, shell)
    names = [host.name for host in hosts]
    if is_open_mpi:
        words += ["--host", ",".join(f"{name}:{each}" for name in names)]
        words += ["--mca", "plm_rsh_agent" if peer == "openmpi4" else "plm_ssh_agent", shell]
    else:
        words += ["-hosts", ",".join(names), "-ppn", str(each), "-iface", "eth0"]
        words += ["-launcher", "rsh", "-launcher-exec", shell]
    return [*hosts[0].prefix, *words]


class Process(subprocess.Popen):
    """Ends with its `with` block, or with this process. Both of its streams go to one file."""

    def __init__(self, words, log, **options):
        self.log = log
        words = ["setpriv", "--pdeathsig=KILL", *words]
        with log.open("a") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            super().__init__(list(map(str, words)), start_new_session=True, **streams, **options)

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        super().__exit__(*error)

    @property
    def output(self):
        return self.log.read_text()

    def await_output(self, text, count=1):
        eventually(lambda: self.output.count(text) >= count or self.poll() is not None)
        assert self.output.count(text) >= count, self.output

    def succeed(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(120)
        assert self.returncode == 0, self.output
        return self.output


def run(words, folder, **options):
    """Returns the output of a command that must succeed."""
    with Process(words, folder / f"log-{time.monotonic_ns()}", **options) as process:
        return process.succeed()


def eventually(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def kill_all_on(host):
    """As when a machine or a container goes down. The test started all that runs there."""
    network = os.readlink(f"/proc/{host.holder}/ns/net")
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(entry.name) != host.holder and os.readlink(entry / "ns/net") == network:
                os.kill(int(entry.name), signal.SIGKILL)
