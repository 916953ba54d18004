"""Every collective on NumPy arrays of random types, shapes and layouts, against NumPy's answer."""

import mmap

import numpy as np
import pytest
import torch
from array_groups import join
from ranks import on_ranks, run_ranks

import shoal

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
SHAPES = [(), (1,), (7,), (1, 0, 2), (3, 5), (2, 3, 4), (40_001,), (130, 257)]
LAYOUTS = ["dense", "shared", "transposed", "column", "reversed", "inner", "unaligned"]
UFUNCS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
}


class Round:
    """One choice of type and shape, common to all ranks. Each picks its own layouts."""

    def __init__(self, comm, seed):
        self.comm = comm
        self.common = np.random.default_rng(seed)
        self.own = np.random.default_rng([seed, comm.rank + 1])
        self.dtype = np.dtype(DTYPES[seed % len(DTYPES)])
        self.shape = SHAPES[self.common.integers(len(SHAPES))]
        self.root = int(self.common.integers(comm.size))
        ops = {"f": list(UFUNCS)[:4], "c": list(UFUNCS)[:2]}.get(self.dtype.kind, list(UFUNCS))
        self.op = str(self.common.choice(ops))
        self.guards = []

    def values(self, *outer):
        """Small enough for every reduction to be exact."""
        return self.common.integers(0, 6, (*outer, *self.shape)).astype(self.dtype)

    def reduced(self, values):
        return UFUNCS[self.op].reduce(values, dtype=self.dtype)

    def laid_out(self, values):
        values = np.asarray(values)
        shape, layout = values.shape, self.own.choice(LAYOUTS)
        if layout == "column":
            whole = np.ones((*shape, 3), self.dtype)
            array = whole[..., 1]
            self.guards.append(whole[..., ::2])
        elif layout == "inner" and shape:
            whole = np.ones((*shape[:-1], shape[-1] + 1), self.dtype)
            array = whole[..., 1:]
            self.guards.append(whole[..., 0])
        elif layout == "unaligned":
            array = np.empty(values.nbytes + 1, np.uint8)[1:].view(self.dtype).reshape(shape)
        elif layout == "shared":
            array = self.comm.empty(shape, self.dtype)
        elif layout == "transposed":
            array = np.empty(shape[::-1], self.dtype).T
        else:
            array = np.empty(shape, self.dtype)
            array = array[::-1] if layout == "reversed" and shape else array
        array[...] = values
        return array

    def check(self, name, source, expected, **options):
        """With no source the call is in place, on `expected[0]`."""
        if source is None:
            arrays = [self.laid_out(expected[0])]
            expected = expected[1]
        else:
            arrays = [self.laid_out(source), self.laid_out(np.zeros_like(expected))]
            arrays[0].flags.writeable = False
        is_async = bool(self.own.integers(2))
        work = getattr(self.comm, name)(*arrays, **options, async_op=is_async)
        assert work.wait() if is_async else work is None
        np.testing.assert_array_equal(arrays[-1], expected, err_msg=name, strict=True)
        if source is not None:
            np.testing.assert_array_equal(arrays[0], source, err_msg=name)
        assert all((guard == 1).all() for guard in self.guards), name


def random_rounds(rank, size, folder):
    comm = join(rank, size, folder)
    for seed in range(3 * len(DTYPES)):
        one = Round(comm, seed)
        root, op = one.root, one.op
        each, pairs = one.values(size), one.values(size, size)
        total = one.reduced(each)
        on_root = (lambda result, other: result) if rank == root else (lambda result, other: other)
        one.check("all_reduce", None, (each[rank], total), op=op)
        one.check("all_reduce", each[rank], total, op=op)
        one.check("reduce", None, (each[rank], on_root(total, each[rank])), root=root, op=op)
        one.check("reduce", each[rank], on_root(total, np.zeros_like(total)), root=root, op=op)
        one.check("broadcast", None, (each[rank], each[root]), root=root)
        one.check("reduce_scatter", pairs[rank], one.reduced(pairs[:, rank]), op=op)
        one.check("all_gather", each[rank], each)
        one.check("gather", each[rank], on_root(each, np.zeros_like(each)), root=root)
        one.check("scatter", pairs[rank], pairs[root, rank], root=root)
        one.check("all_to_all", pairs[rank], pairs[:, rank])

        received = one.laid_out(np.zeros_like(total))
        sent = comm.isend(one.laid_out(each[rank]), (rank + 1) % size, tag=seed)
        if seed % 2:
            assert comm.recv(received, tag=seed) == (rank - 1) % size
        else:
            comm.irecv(received, (rank - 1) % size, tag=seed).wait()
        sent.wait()
        np.testing.assert_array_equal(received, each[rank - 1])
    return comm.nodes


@pytest.mark.parametrize("nodes", [[0], [0, 0], [0, 0, 0, 0], [0, 1, 0]], ids=str)
def test_random_rounds(nodes, tmp_path):
    seen = run_ranks(random_rounds, len(nodes), backend=None, nodes=nodes, folder=tmp_path)
    assert seen == [len(set(nodes))] * len(nodes)


def uneven_lists(comm):
    rank, ranks = comm.rank, range(comm.size)

    def piece(sender, receiver):
        return np.arange(2.0 * ((sender + 2 * receiver) % 3)) + 10 * sender + receiver

    def check(got, wanted):
        assert [part.tolist() for part in got] == [part.tolist() for part in wanted]

    def room(parts):
        return [np.zeros(2 * len(part))[::2] for part in parts]

    wanted = [piece(peer, rank) for peer in ranks]
    comm.all_to_all([piece(rank, peer) for peer in ranks], got := room(wanted))
    check(got, wanted)

    wanted = [piece(peer, 0) for peer in ranks]
    comm.all_gather(wanted[rank], got := tuple(room(wanted)), async_op=True).wait()
    check(got, wanted)
    comm.gather(wanted[rank], got := room(wanted) if rank == 1 else None, root=1)
    check(got or wanted, wanted)
    comm.scatter(wanted if rank == 2 else None, got := room(wanted)[rank], root=2)
    check([got], [wanted[rank]])
    comm.reduce_scatter([part * rank for part in wanted], got, op="avg")
    check([got], [wanted[rank] * (comm.size - 1) / 2])


def in_place_forms(comm):
    whole = np.arange(comm.size * 4.0).reshape(comm.size, 4)
    wanted = whole * comm.size
    comm.reduce_scatter(whole, whole[comm.rank])
    comm.all_gather(whole[comm.rank], whole)
    assert (whole == wanted).all()


def inputs_are_never_written(comm, folder):
    path = folder / f"values-{comm.rank}"
    np.full(100_000, comm.rank + 1.0).tofile(path)
    with open(path) as file:
        fixed = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    for count in (3, len(fixed)):
        out = np.zeros(count)
        comm.broadcast(fixed[:count] if comm.rank == 1 else out, root=1)
        assert (out == (0 if comm.rank == 1 else 2)).all()
        comm.reduce(out if comm.rank == 0 else fixed[:count])
        assert comm.rank != 0 or (out == 7).all()
    comm.all_reduce(np.broadcast_to(1.5, 4), out := np.zeros(4))
    assert (out == 4.5).all()


def other_producers(comm):
    """Each rank's array comes from another kind of producer."""

    class Unversioned:
        def __init__(self, array):
            self.__dlpack__ = lambda stream=None: array.__dlpack__()

    values = np.arange(6.0, dtype=np.float32)
    comm.all_reduce([values, torch.from_numpy(values), Unversioned(values)][comm.rank])
    assert values.tolist() == [0, 3, 6, 9, 12, 15]

    weights = torch.full((3, 2), 1.5, dtype=torch.bfloat16, requires_grad=True)
    comm.all_reduce(weights.T)
    assert weights.tolist() == [[4.5, 4.5]] * 3
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        comm.broadcast(tiny := torch.full((2,), comm.rank + 1.0).to(dtype), root=2)
        assert tiny.float().tolist() == [3, 3]


def shared_arrays(comm):
    array = shoal.Communicator.empty((1 << 10, 1 << 8))
    assert (array.shape, array.dtype, array.ctypes.data % 64) == ((1024, 256), np.float32, 0)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd" in line]
    assert any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in spans)
    view = array[100:]
    del array
    view[:] = comm.rank
    comm.all_reduce(view)
    assert (view == 3).all()
    for shape, dtype in [(-1, "f4"), (3, object)]:
        with pytest.raises(ValueError):
            comm.empty(shape, dtype)
    with pytest.raises(shoal.Error):
        comm.empty(1 << 58)


@on_ranks(3, backend=None)
def test_other_forms(rank, size, tmp_path):
    with join(rank, size, tmp_path) as comm:
        uneven_lists(comm)
        in_place_forms(comm)
        inputs_are_never_written(comm, tmp_path)
        other_producers(comm)
        shared_arrays(comm)
