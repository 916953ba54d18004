"""Forming groups, asynchronous calls, and how long arrays are kept."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from array_groups import all_gather_by_notes, join, refused
from ranks import exchange, fetch, on_ranks, post, run_python, run_ranks, wait_until

import shoal
from benchmarks.mpi_libraries import LIBRARIES

# It ends with a call under way and a daemon thread waiting, and with no clean-up.
SCRIPT = """
import contextlib, sys, threading
import numpy as np
import shoal

comm, second = shoal.Communicator.from_env(), shoal.Communicator.from_env(name="second")

def listen():
    with contextlib.suppress(shoal.Error):
        comm.recv(np.zeros(1), comm.rank)

threading.Thread(target=listen, daemon=True).start()
x = np.array([comm.rank + 1])
comm.all_reduce(x)
second.all_reduce(x)
sys.stdout.write(f"{comm} {x} {'torch' in sys.modules}\\n")
comm.all_reduce(np.ones(1 << 21)[::2], async_op=True)
"""


def members_of(comm, name):
    comm.all_gather(np.array(name), members := np.empty(comm.size, int))
    return members.tolist()


def test_from_env_with_no_launcher():
    assert run_python("-c", SCRIPT) == "<shoal.Communicator, rank 0 of 1> [1] False\n"


@pytest.mark.parametrize("launcher", ["mpich", "torchrun"])
def test_from_env_under_a_launcher(launcher):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    command = {
        "mpich": LIBRARIES["mpich"].command(2, bound=False),
        "torchrun": [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    }[launcher]
    output = subprocess.check_output(
        [*command, sys.executable, "-c", SCRIPT], text=True, timeout=90
    )
    assert sorted(output.splitlines()) == [
        f"<shoal.Communicator, rank {rank} of 2> [6] False" for rank in range(2)
    ]


def over_an_all_gather(rank, size):
    all_gather = all_gather_by_notes(rank)
    # A rank that fails to join tells the others, however far they have come.
    for variable in ("SHOAL_SPLIT", "SHOAL_INTERFACES"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHOAL_SPLIT", "2")
            if rank == 1:
                patch.setenv(variable, "nonesuch")
            with pytest.raises(shoal.Error, match="nonesuch"):
                shoal.Communicator.from_all_gather(all_gather, rank, size)
    with pytest.raises(shoal.Error, match="rank 2 expects 9 ranks"):
        shoal.Communicator.from_all_gather(all_gather, rank, 9 if rank == 2 else size)
    with pytest.raises(shoal.Error, match="is not rank 0"):
        shoal.Communicator.from_all_gather(all_gather, 0, size)

    comm = shoal.Communicator.from_all_gather(all_gather, rank, size)
    assert members_of(comm, rank) == list(range(size))
    half = comm.split(None if rank == 1 else rank % 2, -rank)
    assert half is None if rank == 1 else isinstance(half, shoal.Communicator)
    assert half is None or members_of(half, rank) == ([3] if rank == 3 else [2, 0])
    assert (comm.transport_to(0) == "shm") == (comm.node_of(rank) == 0)
    return comm.node_of(rank)


@pytest.mark.parametrize("nodes", [[0, 0, 0, 0], [0, 1, 1, 2]], ids=str)
def test_from_all_gather_and_split(nodes):
    assert run_ranks(over_an_all_gather, 4, backend=None, nodes=nodes) == nodes


def test_threads_as_ranks(tmp_path):
    def work(rank):
        with join(rank, 3, tmp_path) as comm:
            members = members_of(comm, rank)
        with pytest.raises(shoal.Error, match="has been closed"):
            comm.barrier()
        return members

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [[0, 1, 2]] * 3


def test_bad_ways_to_form(tmp_path):
    with pytest.raises(TypeError, match="from_env"):
        shoal.Communicator()
    with refused("no rank 2"):
        join(2, 2, tmp_path)
    with refused("must be positive"):
        join(0, 1, tmp_path, timeout=float("nan"))
    with pytest.raises(shoal.Error, match=r'rank 1 did not join group "mine" within 0\.05 s'):
        join(0, 2, tmp_path, timeout=0.05, name="mine")
    with pytest.raises(ZeroDivisionError):
        shoal.Communicator.from_all_gather(lambda mine: 1 / 0, 0, 1)
    with pytest.raises(TypeError):
        shoal.Communicator.from_all_gather(lambda mine: [None], 0, 1)


def calls_on_one_view_keep_their_order(comm):
    view = np.ones(10)[::2]
    if comm.rank == 1:
        fetch("issued")
    works = [comm.all_reduce(view, async_op=True) for _ in range(3)]
    if comm.rank == 0:
        assert not works[0].wait(0.01)
        assert not works[0].done()
        post("issued")
    comm.all_reduce(view)
    assert (view == 16).all()
    assert all(work.wait(float("inf")) for work in works)


def a_receive_can_be_polled(comm):
    if comm.rank == 1:
        return comm.send(np.arange(3.0), 0, tag=4)
    work = comm.irecv(view := np.zeros(6)[::2], tag=4)
    wait_until(work.done)
    assert (view.tolist(), work.source) == ([0, 1, 2], 1)


def arrays_live_as_long_as_their_calls(comm):
    array, out = np.ones(1 << 20), np.zeros(1 << 20)
    is_alive = weakref.ref(array)
    if comm.rank == 1:
        fetch("dropped")
    comm.all_reduce(array, out, async_op=True)
    del array
    if comm.rank == 0:
        assert is_alive() is not None
        post("dropped")
    comm.barrier()
    assert (out == 2).all()
    comm.barrier()
    assert is_alive() is None

    references = sys.getrefcount(out)
    comm.all_reduce(out)
    work = comm.all_reduce(out, async_op=True)
    work.wait()
    with refused("read-only"):
        comm.all_reduce(out, np.broadcast_to(0.0, len(out)))
    assert sys.getrefcount(out) == references


@on_ranks(2, backend=None)
def test_asynchronous_calls(rank, size, tmp_path):
    comm = join(rank, size, tmp_path)
    calls_on_one_view_keep_their_order(comm)
    a_receive_can_be_polled(comm)
    arrays_live_as_long_as_their_calls(comm)

    # A group that is dropped finishes its calls, and gives back what it holds.
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        work = comm.split(0).all_reduce(x := np.ones(3), async_op=True)
        assert work.done() and (x == 2).all()
    del work
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    exchange("done", rank)


@on_ranks(4, backend=None, nodes=[0, 1, 1, 2])
def test_a_peer_connects_while_a_rank_leaves(rank, size, tmp_path):
    for _ in range(15):
        with join(rank, size, tmp_path) as comm:
            if half := comm.split(None if rank == 1 else rank % 2):
                half.barrier()
            assert (comm.transport_to(0) == "shm") == (rank == 0)
            del half
