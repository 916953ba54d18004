"""Calls on which the ranks disagree, and calls that make no sense."""

import re

import pytest
import torch
import torch.distributed as dist
from checks import (
    MIB,
    all_gather_single,
    assert_equal,
    assert_group_works,
    group_fails,
    ramp,
    reduce_scatter_single,
)
from ranks import on_ranks
from torch.distributed import ReduceOp

# What most ranks call on x, what the last rank calls, and how the error shows each of the two.
DISAGREEMENTS = {
    "count": (
        lambda x: dist.all_reduce(x[:1024]),
        lambda x: dist.all_reduce(x[:1000]),
        "all_reduce(float32[1024], sum)",
        "all_reduce(float32[1000], sum)",
    ),
    "small and large": (
        lambda x: dist.all_reduce(x[:1]),
        dist.all_reduce,
        "float32[1]",
        f"float32[{MIB}]",
    ),
    "empty and not": (
        lambda x: dist.all_reduce(x[:3]),
        lambda x: dist.all_reduce(x[:0]),
        "float32[3]",
        "float32[0]",
    ),
    "dtype": (dist.all_reduce, lambda x: dist.all_reduce(x.view(torch.int32)), "float32", "int32"),
    "op": (dist.all_reduce, lambda x: dist.all_reduce(x, ReduceOp.MAX), "sum", "max"),
    "root": (lambda x: dist.broadcast(x, 0), lambda x: dist.broadcast(x, 1), "0", "1"),
    "collective": (lambda x: dist.broadcast(x[:4], 0), dist.all_reduce, "broadcast", "all_reduce"),
    "barrier": (dist.all_reduce, lambda x: dist.barrier(), "all_reduce", "barrier"),
    "asynchronous": (
        lambda x: dist.all_reduce(x[:5], async_op=True).wait(),
        lambda x: dist.all_reduce(x[:6], async_op=True).wait(),
        "float32[5]",
        "float32[6]",
    ),
}


@pytest.mark.parametrize("difference", DISAGREEMENTS)
@on_ranks(2, 4)
def test_disagreement_shows_both_calls_and_writes_nothing(rank, size, difference):
    usual, odd, usual_text, odd_text = DISAGREEMENTS[difference]
    x = ramp(rank, MIB)
    with group_fails() as caught:
        (odd if rank == size - 1 else usual)(x)

    message = str(caught.value)
    assert re.match(r'shoal: ranks disagree on call \d+ of group ".+"\n', message)
    assert re.search(rf"^  rank 0\b.*: .*{re.escape(usual_text)}", message, re.MULTILINE)
    assert re.search(rf"^  rank {size - 1}: .*{re.escape(odd_text)}", message, re.MULTILINE)
    assert torch.equal(x, ramp(rank, MIB))
    with group_fails():
        dist.barrier()


# Calls whose lengths depend on n, which one rank gets wrong.
WRONG_LENGTHS = {
    "all_to_all": lambda n: dist.all_to_all_single(
        torch.empty(6), torch.ones(6), [2, 2, 2], [n, 2, 4 - n]
    ),
    "all_gather": lambda n: dist.all_gather([torch.empty(k) for k in (n, 4 - n, 2)], torch.ones(2)),
    "reduce_scatter": lambda n: dist.reduce_scatter(
        torch.empty(2), [torch.ones(k) for k in (n, 4 - n, 2)]
    ),
    "gather": lambda n: dist.gather(
        torch.ones(n), list(torch.empty(3, 2)) if dist.get_rank() == 0 else None, 0
    ),
    "scatter": lambda n: dist.scatter(
        torch.empty(n), list(torch.ones(3, 2)) if dist.get_rank() == 0 else None, 0
    ),
    "coalesced": lambda n: dist.all_reduce_coalesced([torch.ones(n), torch.ones(4 - n)]),
    "coalesced count": lambda n: dist.all_reduce_coalesced([torch.ones(1) for _ in range(n)]),
    "sparse": lambda n: dist.all_reduce(torch.eye(2, n).to_sparse()),
}


@pytest.mark.parametrize("collective", WRONG_LENGTHS)
@on_ranks(3)
def test_disagreement_on_one_length_fails_every_rank(rank, size, collective):
    with group_fails(culprit=2):
        WRONG_LENGTHS[collective](3 if rank == 2 else 2)


@on_ranks(2)
def test_disagreement_reaches_a_future(rank, size):
    future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="shoal: ranks disagree"):
        future.wait()


@on_ranks(2)
def test_failure_stays_in_its_group(rank, size):
    group = dist.new_group()
    with group_fails():
        dist.all_reduce(torch.ones(1 + rank), group=group)
    assert_group_works()
    assert_group_works(dist.new_group())


INVALID = {
    "bitwise on floats": lambda x: dist.all_reduce(x, ReduceOp.BAND),
    "average of booleans": lambda x: dist.all_reduce(x.bool(), ReduceOp.AVG),
    "maximum of complex": lambda x: reduce_scatter_single(x[:2].cfloat(), x.cfloat(), ReduceOp.MAX),
    "sum of float8": lambda x: dist.all_reduce(x.to(torch.float8_e4m3fn)),
    "asynchronous": lambda x: dist.all_reduce(x, ReduceOp.BXOR, async_op=True).wait(),
    "root too large": lambda x: dist.broadcast(x, group_src=2),
    "root negative": lambda x: dist.reduce(x, group_dst=-1),
    "gathered length": lambda x: all_gather_single(torch.empty(7), x),
    "gathered dtype": lambda x: all_gather_single(torch.empty(8, dtype=torch.int32), x),
    "scattered length": lambda x: reduce_scatter_single(torch.empty(3), x),
    "short list": lambda x: dist.all_gather([x.clone()], x),
    "long list": lambda x: dist.reduce_scatter(x, [x, x, x]),
    "own part's length": lambda x: dist.all_gather([torch.empty(3), torch.empty(3)], x),
    "indivisible": lambda x: dist.all_to_all_single(torch.empty(3), x[:3]),
    "splits' sum": lambda x: dist.all_to_all_single(x.clone(), x, [2, 2], [2, 3]),
    "negative split": lambda x: dist.all_to_all_single(x.clone(), x, [5, -1], [5, -1]),
    "expanded output": lambda x: dist.all_reduce(x[:1].expand(4)),
    "sparse maximum": lambda x: dist.all_reduce(x.to_sparse(), ReduceOp.MAX),
    "destination": lambda x: dist.send(x, group_dst=2),
    "source": lambda x: dist.recv(x, group_src=2),
}


@pytest.mark.parametrize("mistake", INVALID)
@on_ranks(2)
def test_call_invalid_on_all_ranks_leaves_the_group_usable(rank, size, mistake):
    x = ramp(rank, 4)
    with pytest.raises(ValueError, match=r"^shoal: "):
        INVALID[mistake](x)
    assert_equal(x, ramp(rank, 4))
    assert_group_works()


@on_ranks(3)
def test_call_invalid_on_one_rank_does_not_hang_the_others(rank, size):
    if rank == 1:
        with pytest.raises((ValueError, dist.DistBackendError), match=r"^shoal: "):
            all_gather_single(torch.empty(11), torch.ones(4))
    else:
        with group_fails(culprit=1):
            all_gather_single(torch.empty(12), torch.ones(4))
    with group_fails():
        dist.barrier()
