"""Arrays that cannot be used, ranks that disagree, and ranks that go away."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
from array_groups import join, refused
from ranks import die, exchange, fetch, on_ranks, post

import shoal


class OnDevice:
    """As Paddle's tensors on a Kunlun XPU: they name their device, and cannot be exported."""

    def __init__(self, device_type):
        self.device_type = device_type

    def __dlpack_device__(self):
        if self.device_type is None:
            raise RuntimeError("unknown place")
        return self.device_type, 0

    def __dlpack__(self, **_):
        raise NotImplementedError("this place is not supported")


class Frozen(bytes):
    """As JAX's arrays: an unversioned capsule, and a read-only buffer."""

    def __dlpack__(self, **_):
        return np.zeros(3).__dlpack__()


class Copying:
    def __dlpack__(self, **options):
        return np.zeros(3).__dlpack__(**options, copy=True)


class Lying:
    def __dlpack__(self, **_):
        return 7


def read_only():
    array = np.ones(3)
    array.flags.writeable = False
    return array


def unusable_arrays():
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(4), (2, 3), (8, 8))
    return [
        (read_only(), "is read-only"),
        (Frozen(), "is read-only"),
        (Copying(), "is read-only"),
        (overlapping, "share memory"),
        (torch.ones(1).expand(3), "share memory"),
        ([1.0, 2.0], "is a list, not a DLPack array"),
        (None, "is a NoneType, not a DLPack array"),
        (np.float32(1), "not a DLPack array"),
        (Lying(), "no unused DLPack capsule"),
        (np.array(["text"]), "cannot be exported.*only supports"),
        (np.ones(3, ">f4"), "cannot be exported.*byte order"),
        (torch.ones(3).to_sparse(), "cannot be exported"),
        (torch.ones(3, device="meta"), "cannot be exported"),
        (torch.ones(3, dtype=torch.cfloat).conj(), "resolve_conj"),
        (torch.ones(3, dtype=torch.cfloat).conj().imag, "resolve_neg"),
        (torch.empty(3, dtype=torch.float8_e8m0fnu), "view it as integers"),
        (torch.empty(3, dtype=torch.float8_e5m2), "sum is not defined for float8_e5m2"),
        (OnDevice(14), r"on an XPU.*Copy it to the host.*BKCL on Kunlun"),
        (OnDevice(2), "NVIDIA GPU.*NCCL"),
        (OnDevice(10), "AMD GPU.*RCCL"),
        (OnDevice(16), "DLPack type 16.*vendor"),
        (OnDevice(None), "not supported\nIf it is on a device, copy it to the host"),
    ]


@on_ranks(2, backend=None)
def test_calls_that_all_ranks_get_wrong_leave_the_group_usable(rank, size, tmp_path):
    comm = join(rank, size, tmp_path)
    for array, words in unusable_arrays():
        with refused(f"all_reduce: .*{words}"):
            comm.all_reduce(array)
    x, out = np.ones(4), np.full(16, 5.0)[::2]
    with refused('`op` is "mean", not one of sum, avg, product'):
        comm.all_reduce(x, op="mean")
    with refused(r"all_gather: `out\[1\]` is read-only"):
        comm.all_gather(x, [x.copy(), read_only()])
    with refused("mix float32 and float64"):
        comm.all_gather(x.astype("f4"), out)
    with refused("both be lists"):
        comm.all_to_all(x, [x, x])
    with refused("the root is 2"):
        comm.broadcast(out, root=2)
    with refused("`array` is read-only"):
        comm.all_reduce(read_only(), async_op=True)
    with refused("recv: `array` is read-only"):
        comm.irecv(read_only())
    with refused("no rank 5"):
        comm.send(x, 5)
    assert (out == 5).all()
    comm.all_reduce(x)
    assert (x == size).all()
    assert issubclass(shoal.ArgumentError, ValueError)


@on_ranks(2, backend=None)
def test_one_rank_gets_it_wrong(rank, size, tmp_path):
    for index, (array, async_op, words) in enumerate(
        [
            (read_only(), False, "rank 1: an invalid call: all_reduce: `array` is read-only"),
            (read_only(), True, "`array` is read-only"),
            (np.ones(2), False, r"(?s)all_reduce\(float64\[3\], sum\).*float64\[2\]"),
        ]
    ):
        comm = join(rank, size, tmp_path / str(index))
        x = np.full(6, 5.0)[::2]
        with pytest.raises(shoal.Error, match=words):
            comm.all_reduce(array, async_op=async_op) if rank else comm.all_reduce(x)
        assert (x == 5).all()
        with pytest.raises(shoal.Error, match="takes no more calls"):
            comm.barrier()


@on_ranks(2, backend=None, killed=[1])
def test_a_killed_rank_is_named(rank, size, tmp_path):
    comm = join(rank, size, tmp_path)
    if rank == 1:
        fetch("posted")
        die()
    x = np.full(6, 5.0)[::2]
    works = [comm.irecv(x, 1), comm.all_reduce(np.ones(3), async_op=True)]
    post("posted")
    for work in works:
        with pytest.raises(shoal.Error, match="rank 1"):
            work.wait()
        assert work.done()
    assert (x == 5).all()


@on_ranks(2, backend=None)
def test_waits_end(rank, size, tmp_path):
    interrupted, aborted = (join(rank, size, tmp_path / name) for name in "ac")
    stalled = join(rank, size, tmp_path / "b", timeout=1)
    if rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        work = interrupted.barrier(async_op=True)
        with pytest.raises(KeyboardInterrupt):
            work.wait()
        with pytest.raises((KeyboardInterrupt, shoal.Error)):
            work.wait()
        with pytest.raises(shoal.Error, match=r"(?s)timeout is 1 s.*rank 1"):
            stalled.barrier()
        aborted.abort("out of data")
    exchange("done", rank)
    for comm, words in [(interrupted, "rank 0.*interrupted"), (aborted, "out of data")]:
        with pytest.raises(shoal.Error, match=words):
            comm.barrier()


@on_ranks(2, backend=None)
def test_a_forked_child_is_refused(rank, size, tmp_path):
    comm = join(rank, size, tmp_path)
    work = comm.all_reduce(x := np.ones(3), async_op=True)
    if (child := os.fork()) == 0:
        try:
            with refused("forked child"):
                comm.all_reduce(np.ones(3))
            del comm, work
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    work.wait()
    comm.all_reduce(x)
    assert (x == 4).all()
