"""Tensors that are unusual in their type, their values or the memory that they share."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from cases import FLOATS, SIGNED, UNSIGNED, reference
from checks import (
    MIB,
    all_gather_single,
    assert_equal,
    assert_group_works,
    kernel_figure,
    ramp,
    ramp_sum,
    reduce_scatter_single,
)
from ranks import exchange, on_ranks

import shoal

QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
ALL_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)

allocators = pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])


def copy_of(values, shared):
    return (
        shoal.empty(*values.shape, dtype=values.dtype).copy_(values) if shared else values.clone()
    )


def random_bytes(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count,), dtype=torch.uint8, generator=generator)


@on_ranks(2)
def test_every_dtype_is_moved(rank, size):
    # A quantized tensor is more than its elements, so it cannot be made as a view of bytes.
    for dtype in (dtype for dtype in ALL_DTYPES if dtype not in QUANTIZED):
        sent = [random_bytes(r, 96) % (2 if dtype == torch.bool else 255) for r in range(size)]
        mine = sent[rank].view(dtype)

        x = sent[rank].clone()
        dist.broadcast(x.view(dtype), 1)
        assert torch.equal(x, sent[1]), dtype

        x = torch.zeros(96 * size, dtype=torch.uint8)
        all_gather_single(x.view(dtype), mine)
        assert torch.equal(x, torch.cat(sent)), dtype

        x = torch.zeros(96, dtype=torch.uint8)
        dist.all_to_all_single(x.view(dtype), mine)
        assert torch.equal(x, torch.cat([s.chunk(size)[rank] for s in sent])), dtype

        work = dist.isend(mine, 1 - rank)
        dist.recv(x.view(dtype), 1 - rank)
        work.wait()
        assert torch.equal(x, sent[1 - rank]), dtype

        x = sent[rank].clone()
        dist.broadcast(x.view(dtype)[::2], 1)
        expected = sent[rank].view(-1, dtype.itemsize).clone()
        expected[::2] = sent[1].view(-1, dtype.itemsize)[::2]
        assert torch.equal(x, expected.flatten()), dtype


@on_ranks(2, 4)
def test_all_ranks_and_reruns_get_identical_bits(rank, size):
    for count in (4096, 65_537, MIB // 2):
        generators = (torch.Generator().manual_seed(r) for r in range(size))
        inputs = [torch.randn(count, generator=g).bfloat16() for g in generators]
        for shared in (False, True, rank == 0):
            x = copy_of(inputs[rank], shared)
            gathered = torch.empty(size * count, dtype=torch.bfloat16)
            all_gather_single(gathered, x)
            dist.all_reduce(x)
            assert_equal(gathered, torch.cat(inputs))
            assert_equal(x.view(torch.int16), reference("SUM", inputs).view(torch.int16))


@on_ranks(3)
def test_nan_and_infinity_propagate(rank, size):
    for dtype, op in itertools.product(FLOATS, ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]):
        inputs = torch.ones(size, 100, dtype=dtype)
        for r in range(size):
            inputs[r, r::7] = math.nan
            inputs[r, 3 + r :: 7] = math.inf
        x = inputs[rank].clone()
        dist.all_reduce(x, getattr(dist.ReduceOp, op))
        assert_equal(x, reference(op, list(inputs)))


@on_ranks(3)
def test_integer_average_does_not_overflow(rank, size):
    for dtype in SIGNED + UNSIGNED:
        extremes = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
        x = extremes.clone()
        dist.all_reduce(x, dist.ReduceOp.AVG)
        assert x.tolist() == extremes.tolist()


@on_ranks(3)
def test_premul_sum_takes_a_tensor_factor(rank, size):
    x = ramp(rank, 50)
    dist.all_reduce(x, dist._make_nccl_premul_sum(torch.tensor([rank + 0.5])))
    assert_equal(x, sum(ramp(r, 50) * (r + 0.5) for r in range(size)))


lazy_views = pytest.mark.parametrize("view", ["conj", "_neg_view"])


def complex_ramp(rank):
    return torch.complex(ramp(rank, 6), ramp(rank + 5, 6))


@lazy_views
@on_ranks(2)
def test_conjugate_and_negated_inputs(rank, size, view):
    inputs = [getattr(complex_ramp(0), view)(), complex_ramp(1)]
    output = torch.zeros(3, dtype=torch.complex64)
    reduce_scatter_single(output, inputs[rank])
    assert_equal(output, sum(inputs).chunk(size)[rank])


@lazy_views
@on_ranks(2)
def test_conjugate_and_negated_outputs(rank, size, view):
    output = getattr(torch.zeros(3, dtype=torch.complex64), view)()
    reduce_scatter_single(output, complex_ramp(rank))
    assert_equal(output.clone(), (complex_ramp(0) + complex_ramp(1)).chunk(size)[rank])


@on_ranks(3)
def test_scalars_and_expanded_inputs(rank, size):
    x = torch.tensor(rank + 1.0)
    gathered = torch.empty(size * 4)
    all_gather_single(gathered, x.expand(4))
    dist.all_reduce(x)
    assert_equal(gathered, torch.arange(1.0, size + 1).repeat_interleave(4))
    assert_equal(x, torch.tensor(6.0))


@allocators
@on_ranks(1, 2, 3)
def test_inputs_and_outputs_that_overlap(rank, size, shared):
    for count in (5, 300_001):
        whole = [ramp(r, size * count) for r in range(size)]
        # The usual in-place form, another rank's part, and a part that straddles two.
        for start in (rank * count, (rank + 1) % size * count, (size - 1) * count // 3):
            x = copy_of(whole[rank], shared)
            reduce_scatter_single(x[start : start + count], x)
            expected = whole[rank].clone()
            expected[start : start + count] = sum(whole).chunk(size)[rank]
            assert_equal(x, expected)

            x = copy_of(whole[rank], shared)
            x[start : start + count] = ramp(rank, count)
            all_gather_single(x, x[start : start + count])
            assert_equal(x, torch.cat([ramp(r, count) for r in range(size)]))

        x = copy_of(whole[rank], shared)
        dist.all_to_all_single(x, x)
        assert_equal(x, torch.cat([w.chunk(size)[rank] for w in whole]))

        parts = list(copy_of(whole[rank], shared).chunk(size))
        dist.reduce_scatter(parts[0], parts)
        assert_equal(parts[0], sum(whole).chunk(size)[rank])


@on_ranks(2)
def test_shared_tensors_come_and_go(rank, size):
    """Freed memory is reused at other sizes, so a peer's stale mapping would show."""
    kept = []
    for step in range(40):
        count = 1000 * (1 + step * 37 % 300)
        x = shoal.empty(count + 999 * rank, dtype=torch.float32)[:count]
        dist.all_reduce(x.copy_(ramp(rank + step, count)))
        kept = [*kept[-2 - rank :], (x, ramp_sum([step, step + 1], count))]
        for tensor, expected in kept:
            assert torch.equal(tensor, expected), step


@on_ranks(2)
def test_shared_tensor_serves_several_groups_and_outlives_them(rank, size):
    x = copy_of(ramp(rank, 100_000), shared=True)
    dist.all_reduce(x)
    dist.all_reduce(x, group=dist.new_group())
    dist.destroy_process_group()
    assert_equal(x, 2 * ramp_sum(range(size), 100_000))


@on_ranks(1, backend=None)
def test_shared_tensor_is_an_ordinary_tensor(rank, size):
    for shape in [(3, 4), (0,), (2, 0, 5)]:
        x = shoal.empty(*shape, dtype=torch.int16)
        assert (x.shape, x.dtype, x.is_contiguous()) == (shape, torch.int16, True)
        assert x.data_ptr() % 64 == 0
    assert shoal.empty((3, 4)).shape == (3, 4)
    assert shoal.empty(2).dtype == torch.get_default_dtype()


@on_ranks(2)
def test_message_past_two_gibibytes(rank, size):
    count = 2**31 + 5
    available = kernel_figure("/proc/meminfo", "MemAvailable")
    if min(exchange("memory", rank, available)) < 3 * count:
        pytest.skip("needs 6 GiB of free memory")
    x = torch.empty(count, dtype=torch.uint8)
    marks = torch.tensor([0, 2**30, 2**31 - 1, 2**31, count - 1])
    x[marks] = torch.arange(5, dtype=torch.uint8) + 10 * rank
    dist.broadcast(x, 1)
    assert x[marks].tolist() == [10, 11, 12, 13, 14]


@pytest.mark.parametrize("dense_shape", [(), (3,)], ids=["scalars", "rows"])
@on_ranks(1, 3)
def test_sparse_all_reduce(rank, size, dense_shape):
    def sparse(r):
        # Rank 1 has no entries, and the others have repeated ones.
        rows = [] if r == 1 else [r, 7, 7, 2]
        indices = torch.tensor([rows], dtype=torch.int64)
        return torch.sparse_coo_tensor(
            indices, ramp(r, len(rows), *dense_shape), (10, *dense_shape), check_invariants=True
        )

    expected = sum(sparse(r).to_dense() for r in range(size))
    x = sparse(rank)
    dist.all_reduce(x)
    assert x.is_sparse
    assert_equal(x.to_dense(), expected)

    [result] = dist.all_reduce(sparse(rank), async_op=True).get_future().wait()
    assert_equal(result.to_dense(), expected)
    assert_group_works()
