"""The test hosts must do to the network what the other tests rely on, and leave nothing."""

import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import fetch, host_of, post, run_ranks

from benchmarks.hosts import write_remote_shell


def test_commands_run_on_their_host(new_hosts, tmp_path):
    hosts = new_hosts(2)
    shell = write_remote_shell(hosts, tmp_path / "shell")
    command = "cat /proc/sys/kernel/hostname; ls /sys/class/net | grep -e eth; pwd -P"
    answer = subprocess.check_output([shell, "host1", command], text=True)
    assert answer.splitlines() == ["host1", "eth0", os.getcwd()]


def connect_around_a_partition(rank, size):
    if rank == 0:
        with socket.create_server(("", 5000)):
            post("listening")
            fetch("done")
        return
    fetch("listening")
    with host_of(0).cut_off(), pytest.raises(TimeoutError):
        socket.create_connection(("host0", 5000), timeout=0.1)
    socket.create_connection(("host0", 5000)).close()
    post("done")


def test_partition_is_silent_and_ends(new_hosts):
    run_ranks(connect_around_a_partition, 2, backend=None, hosts=new_hosts(2))


def test_hosts_end_with_a_killed_maker(new_hosts):
    script = (
        "import sys; from benchmarks.hosts import make_hosts\n"
        "with make_hosts(2) as hosts:\n"
        "    print(hosts[0].switch.holder, *(host.holder for host in hosts), flush=True)\n"
        "    sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], **pipes
    ) as maker:
        holders = [os.pidfd_open(int(pid)) for pid in maker.stdout.readline().split()]
        maker.kill()
    assert len(holders) == 3
    for holder in holders:
        assert select.select([holder], [], [], 10)[0]
        os.close(holder)
