"""What a group takes from the machine, and machines that grant little."""

import ctypes
import errno
import os
import platform
import signal
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cases import COLLECTIVES, SHARING, Case
from checks import (
    MIB,
    all_gather_single,
    assert_group_works,
    kernel_figure,
    reduce_scatter_single,
)
from ranks import die, exchange, init_group, on_ranks, run_ranks

import shoal

libc = ctypes.CDLL(None, use_errno=True)


def require(status, what):
    if status != 0:
        pytest.skip(f"cannot {what} here: {os.strerror(ctypes.get_errno())}")


def shared_bytes():
    """This process's share of the shared pages that it has touched."""
    return kernel_figure("/proc/self/smaps_rollup", "Pss_Shmem")


def status_bytes(name):
    return kernel_figure("/proc/self/status", name)


@on_ranks(3)
def test_staging_does_not_grow_with_the_message(rank, size):
    whole, other = torch.ones(2, 24 * MIB)
    part = other[: len(whole) // size]
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmHWM")

    dist.all_reduce(whole)
    dist.broadcast(whole, 1)
    reduce_scatter_single(part, whole)
    all_gather_single(whole, part)
    dist.all_to_all_single(other, whole)
    dist.barrier()

    assert sum(exchange("shared", rank, shared_bytes())) <= size * 16 * MIB
    # The peak counts the peers' staging too, and would show a private copy of the message.
    assert status_bytes("VmHWM") - before <= (size + 1) * 16 * MIB
    exchange("measured", rank)


@on_ranks(2)
def test_shared_tensors_are_not_staged(rank, size):
    x = shoal.empty(8 * MIB).fill_(1)
    before = sum(exchange("before", rank, shared_bytes()))
    dist.all_reduce(x)
    exchange("reduced", rank)
    assert sum(exchange("after", rank, shared_bytes())) - before < MIB
    assert x.eq(size).all()


@on_ranks(4)
def test_idle_group_is_small(rank, size):
    def used(moment):
        exchange(f"{moment}-reached", rank)
        return sum(exchange(moment, rank, shared_bytes() + status_bytes("RssAnon")))

    assert_group_works()
    before = used("before")
    groups = [dist.new_group() for _ in range(10)]
    for group in groups:
        dist.barrier(group, async_op=True).wait()
    assert (used("after") - before) / len(groups) / size < MIB


@on_ranks(2)
def test_waiting_rank_sleeps(rank, size):
    dist.barrier()
    start = time.process_time()
    time.sleep(rank)
    dist.barrier()
    assert time.process_time() - start < 0.25


def mount_private_dev_shm(options):
    new_mounts, new_users, recursive_private = 0x20000, 0x10000000, 0x44000
    user, group = os.getuid(), os.getgid()
    require(libc.unshare(new_users | new_mounts), "make a mount namespace")
    try:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    except PermissionError as error:
        pytest.skip(f"cannot set up a user namespace here: {error}")
    require(libc.mount(None, b"/", None, recursive_private, None), "make mounts private")
    require(libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, options.encode()), "mount a tmpfs")


def reduce_256_mib(rank, size):
    x = (shoal.empty if rank == 0 else torch.empty)(64 * MIB).fill_(rank)
    dist.all_reduce(x)
    assert x.min() == x.max() == sum(range(size))


@pytest.mark.parametrize("free_mib", [64, 1, 0])
@on_ranks(1, backend=None)
def test_small_dev_shm(rank, size, free_mib):
    mount_private_dev_shm(f"size={free_mib + 1}m")
    Path("/dev/shm/filler").write_bytes(bytes(MIB))
    run_ranks(reduce_256_mib, 4)


def work_until_all_are_killed(rank, size, delay):
    def kill_all():
        for pid in set(pids) - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        die()

    pids = exchange("pids", rank, os.getpid())
    if rank == 0:
        threading.Timer(delay, kill_all).start()
    with suppress(dist.DistBackendError):
        init_group(rank, size)
        while True:
            dist.all_reduce(shoal.empty(MIB // 4))
            dist.all_reduce(torch.empty(MIB // 4))
    signal.pause()


def work_once(rank, size):
    assert_group_works()


@on_ranks(1, backend=None)
def test_nothing_is_left_after_sigkill(rank, size, tmp_path):
    mount_private_dev_shm("size=64m")
    require(libc.unshare(0x8000000), "make an IPC namespace")
    options = {"backend": None, "killed": range(3), "env": {"TMPDIR": str(tmp_path)}}
    os.chdir(tmp_path)
    for attempt in range(20):
        run_ranks(work_until_all_are_killed, 3, delay=0.0005 * attempt**2, **options)
        assert os.listdir("/dev/shm") == os.listdir(tmp_path) == []
        assert Path("/proc/sysvipc/shm").read_text().splitlines()[1:] == []
    run_ranks(work_once, 3)


# ptrace, process_vm_readv, process_vm_writev and pidfd_getfd.
PRYING_CALLS = {"x86_64": [101, 310, 311, 438], "aarch64": [117, 270, 271, 438]}


def forbid_system_calls(numbers):
    def instruction(code, operand, if_true=0, if_false=0):
        return struct.pack("HBBI", code, if_true, if_false, operand)

    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    refuse, allow = 0x50000 | errno.EPERM, 0x7FFF0000
    program = [instruction(load_number, 0)]
    for number in numbers:
        program += [instruction(jump_if_equal, number, if_false=1), instruction(answer, refuse)]
    program.append(instruction(answer, allow))

    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    require(libc.prctl(no_new_privileges, 1, 0, 0, 0), "give up privileges")
    require(libc.prctl(set_seccomp, filter_mode, header, 0, 0), "install a seccomp filter")


@pytest.mark.skipif(platform.machine() not in PRYING_CALLS, reason="unknown system call numbers")
@pytest.mark.parametrize("who", ["all ranks", "one rank", "after the group formed"])
@on_ranks(3, backend=None)
def test_without_access_to_the_memory_of_peers(rank, size, who):
    numbers = PRYING_CALLS[platform.machine()]
    if who == "after the group formed":
        init_group(rank, size)
    if who != "one rank" or rank == 1:
        forbid_system_calls(numbers)
        assert libc.syscall(numbers[1], os.getpid(), None, 0, None, 0, 0) == -1
        assert ctypes.get_errno() == errno.EPERM
    if not dist.is_initialized():
        init_group(rank, size)

    for index, collective in enumerate(COLLECTIVES):
        fixed = {"dtype": torch.float32, "shape": (100_001,), "layout": "contiguous"}
        Case(index, rank, size, sharing=SHARING[index % 2], **fixed).check(collective)
    x = torch.full((MIB,), float(rank))
    if rank < 2:
        (dist.send if rank == 0 else dist.recv)(x, 1 - rank)
        assert not x.any()
