"""Links that lose packets, pause, or go dead without a word."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend.checks import MIB, assert_equal, assert_group_works, group_fails, promptly, ramp
from ranks import exchange, host_of, run_ranks

from benchmarks.hosts import Host


def lose_a_host(rank, size, fault, count):
    group = dist.new_group(timeout=timedelta(seconds=1.5))
    x = torch.zeros(count)
    dist.all_reduce(x, group=group)
    if rank == size - 1:
        threading.Timer(0.05, fault, [host_of(rank)]).start()
    # The lost host's rank is as much in the dark, and names one of the others.
    with group_fails(culprit=size - 1 if rank != size - 1 else r"\d"):
        while True:
            dist.all_reduce(x, group=group)
    exchange("told", rank)
    with promptly():
        dist.destroy_process_group(group)
    dist.group.WORLD.abort()  # A group in good health would wait a while for its farewells.


@pytest.mark.parametrize(
    ("fault", "count"), [(Host.lose_packets, MIB), (Host.unplug, 1)], ids=["partition", "lost host"]
)
def test_silence_is_reported_by_the_timeout(new_hosts, fault, count):
    options = {"hosts": new_hosts(3), "nodes": [0, 1, 0, 2], "fault": fault, "count": count}
    run_ranks(lose_a_host, 4, **options)


def check_calls(rank, size):
    for count in (1, 1000, MIB // 4):
        assert_group_works(count=count)
    x = torch.empty(MIB // 4)
    send = dist.isend(ramp(rank, len(x)), (rank + 1) % size)
    dist.recv(x, (rank - 1) % size)
    send.wait()
    assert_equal(x, ramp((rank - 1) % size, len(x)))


def work_until_packets_are_lost(rank, size):
    lost = torch.zeros(1)
    while lost < 20:
        check_calls(rank, size)
        if rank == 0:
            lost.fill_(host_of(0).packets_lost())
        dist.broadcast(lost, 0)


def test_one_percent_of_packets_lost_changes_nothing(new_hosts):
    hosts = new_hosts(2)
    for host in hosts:
        # Otherwise the switch sees 64 KiB as one packet.
        host.ip("link set eth0 gso_max_segs 1")
    hosts[0].lose_packets(0.01)
    run_ranks(work_until_packets_are_lost, 3, hosts=hosts)


def work_through_a_pause(rank, size):
    resumed = threading.Event()

    def pause():
        with host_of(rank).cut_off():
            time.sleep(3)
            assert host_of(rank).packets_lost() > 0
        resumed.set()

    if rank == 0:
        threading.Timer(0.05, pause).start()
    is_over = torch.zeros(1)
    while not is_over:
        check_calls(rank, size)
        dist.broadcast(is_over.fill_(resumed.is_set()), 0)
    check_calls(rank, size)


def test_pause_of_three_seconds_changes_nothing(new_hosts):
    run_ranks(work_through_a_pause, 3, hosts=new_hosts(2))
