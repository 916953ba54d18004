"""Finding the way to the other nodes, with no tuning and with the user's settings."""

import os
import re
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import torch
import torch.distributed as dist
from backend.checks import MIB, assert_group_works
from ranks import exchange, host_of, init_group, run_ranks
from spread import failure_to_start, on_nodes, standard_error

import shoal
from benchmarks.hosts import add_network


@pytest.fixture
def hosts(new_hosts):
    """Names resolve to loopback. Beside eth0 are a second network, and Docker's bridges."""
    hosts = new_hosts(2, loopback_names=True)
    add_network(hosts, "fast0", 1)
    for host in hosts:
        host.add_bridge("docker0", "172.17.0.1/16")
        host.add_bridge("apps", "10.0.0.1/24")  # Comes first by name and by address.
    return hosts


def interface_used(rank, size, master=None):
    """As Shoal reports it, and the kernel's counters confirm."""
    if master is None:
        init_group(rank, size)
    else:
        url = f"tcp://{master}:29500"
        dist.init_process_group("shoal", url, timedelta(seconds=20), size, rank)
    transport, _, interface = shoal.transport_to((rank + 1) % 2).partition("/")
    assert transport == "tcp"
    before = host_of(rank).bytes_sent(interface)
    assert_group_works(dist.new_group(), count=MIB)
    dist.barrier()
    assert host_of(rank).bytes_sent(interface) - before >= 4 * MIB
    return interface


def interfaces_used(hosts, size=2, **options):
    return set(run_ranks(interface_used, size, backend=None, hosts=hosts, **options))


@pytest.mark.parametrize(
    ("master", "interface"), [("host0", "eth0"), ("10.77.0.1", "eth0"), ("10.77.1.1", "fast0")]
)
def test_interface_follows_the_route_to_the_store(hosts, master, interface):
    assert hosts[0].run("getent", "hosts", "host0").startswith("127.")
    assert interfaces_used(hosts, 3, master=master) == {interface}


def test_without_a_tcp_store_the_interface_leads_to_the_other_nodes(hosts):
    assert interfaces_used(hosts) in ({"eth0"}, {"fast0"})


def test_bridge_that_only_one_host_has_is_passed_over(new_hosts):
    hosts = new_hosts(2)
    hosts[0].add_bridge("apps", "10.0.0.1/24")
    hosts[1].add_bridge("apps", "10.0.1.1/24")
    assert interfaces_used(hosts) == {"eth0"}


@pytest.mark.parametrize(
    "setting", ["fast0", "fa", "^eth", "^lo,docker,eth0", "10.77.1.1, 10.77.1.2", "ib0,fast0"]
)
def test_setting_picks_the_interface(hosts, setting):
    options = {"master": "host0", "env": {"SHOAL_INTERFACES": setting}}
    assert interfaces_used(hosts, **options) == {"fast0"}


def start_with(rank, size, settings):
    os.environ.update(settings[rank])
    return failure_to_start(rank, size)


def failures(*settings, **options):
    """What each rank says when it starts with its own of `settings`."""
    return run_ranks(start_with, len(settings), backend=None, settings=settings, **options)


@pytest.mark.parametrize("on_both", [True, False], ids=["both", "one"])
def test_wrong_interface_lists_the_real_ones_on_all_ranks(hosts, on_both):
    wrong = {"SHOAL_INTERFACES": "eht0"}
    for message in failures(wrong if on_both else {}, wrong, hosts=hosts):
        assert re.search(r"SHOAL_INTERFACES.*eht0.*eth0 \(10\.77\.0\.\d\).*fast0.*docker0", message)


def test_loopback_is_not_offered_to_another_host(hosts):
    for message in failures(*[{"SHOAL_INTERFACES": "lo"}] * 2, hosts=hosts):
        assert "SHOAL_INTERFACES" in message and "eth0" in message


def test_interface_that_leads_nowhere_fails_with_the_addresses_tried(hosts):
    for message in failures(*[{"SHOAL_INTERFACES": "docker0"}] * 2, hosts=hosts, timeout=3):
        assert re.search(r"host\d, 172\.17\.0\.1 on docker0", message)


def test_firewall_fails_with_the_addresses_tried(new_hosts):
    hosts = new_hosts(2)
    hosts[1].lose_packets()
    for message in failures({}, {}, {}, hosts=hosts, timeout=2):
        assert all(word in message for word in ("10.77.0.1", "10.77.0.2", "host1", "firewall"))


def test_missing_ucx_on_one_node_is_named_on_all():
    missing = {"SHOAL_UCX_LIBRARY": "/missing/libucp.so.0"}
    for message in failures({}, missing, {}, nodes=[0, 1, 0]):
        assert re.search(r"rank 1\b.*needs UCX.*/missing/libucp\.so\.0.*Install", message)


def test_users_ucx_devices_win(hosts):
    options = {"master": "host0", "env": {"UCX_NET_DEVICES": "fast0"}}
    assert interfaces_used(hosts, **options) == {"fast0"}


def test_users_ucx_transports_win():
    for message in failures(*[{"UCX_TLS": "self"}] * 2, nodes=[0, 1], timeout=3):
        assert "UCX" in message


# UCX's own defaults, which Shoal's differ from.
@on_nodes("01", env={"UCX_TCP_TX_SEG_SIZE": "8K", "UCX_RNDV_THRESH": "auto"})
def test_users_ucx_tuning_gives_right_results(rank, size):
    for count in (1, 10_000, MIB):
        assert_group_works(count=count)


def process_settings():
    status = Path("/proc/self/status").read_text()
    caught = int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16)
    variables = [line for line in os.popen("env") if line.startswith("UCX_")]
    return variables, caught >> (signal.SIGHUP - 1) & 1


@on_nodes("01", backend=None, env={"UCX_TCP_NODELAY": "y"})
def test_start_is_silent_and_leaves_the_process_as_it_was(rank, size):
    before = process_settings()
    with standard_error() as written:
        init_group(rank, size)
        assert_group_works()
        dist.destroy_process_group()
        exchange("destroyed", rank)
        assert written() == ""
    assert process_settings() == before


def test_verbose_logs_the_choice(hosts):
    env = {"SHOAL_VERBOSE": "1", "SHOAL_INTERFACES": "fast0"}
    for rank, log in enumerate(run_ranks(log_of_start, 2, backend=None, hosts=hosts, env=env)):
        assert re.search(rf"shoal: rank {rank} uses TCP .*10\.77\.1\.{rank + 1} on fast0", log)


def log_of_start(rank, size):
    with standard_error() as written:
        init_group(rank, size)
        return written()


def test_hosts_with_one_name_are_still_two_nodes(new_hosts):
    assert run_ranks(start_under_one_name, 2, backend=None, hosts=new_hosts(2)) == [0, 1]


def start_under_one_name(rank, size):
    assert socket.gethostname() == host_of(rank).name
    socket.sethostname("localhost")
    init_group(rank, size)
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x.item() == size
    return shoal.node_of(rank)


SCRIPT = """
import torch, torch.distributed as dist, shoal
shoal.init()
x = torch.ones(1)
dist.all_reduce(x)
print(x.item(), shoal.transport_to(1 - dist.get_rank()))
dist.barrier()
"""


def test_launchers_variables_are_enough(hosts):
    job = {"MASTER_ADDR": "host0", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    ranks = [
        Popen(
            [*host.prefix, "timeout", "100", sys.executable, "-c", SCRIPT],
            env=os.environ | job | {"RANK": str(rank)},
            stdout=PIPE,
            text=True,
        )
        for rank, host in enumerate(hosts)
    ]
    assert [(rank.communicate()[0], rank.returncode) for rank in ranks] == [
        ("2.0 tcp/eth0\n", 0)
    ] * 2
