"""Every collective against a plain reference. A failure prints the seed and all that it drew."""

import itertools

import cases
import pytest
import torch
from cases import COLLECTIVES, DTYPES, LAYOUTS, SHARING, Case, ops_for
from checks import MIB, assert_group_works
from ranks import on_ranks


@on_ranks(*range(1, 10))
def test_random_calls(rank, size):
    for collective, index in itertools.product(COLLECTIVES, range(max(10, 80 // size))):
        Case(f"{collective.__name__}/{size}/{index}", rank, size).check(collective)


@pytest.mark.parametrize("sharing", SHARING)
@on_ranks(2, 3, 5)
def test_random_calls_of_some_mebibytes(rank, size, sharing):
    bounds = {"min_bytes": MIB // size, "max_bytes": 6 * MIB // size}
    for collective in COLLECTIVES:
        seed = f"{collective.__name__}/{size}/{sharing}"
        Case(seed, rank, size, sharing=sharing, **bounds).check(collective)


@on_ranks(3)
def test_every_op_on_every_dtype(rank, size):
    for dtype, collective in itertools.product(DTYPES, [cases.all_reduce, cases.reduce_scatter]):
        for op in ops_for(dtype):
            Case(f"{dtype}/{op}", rank, size, dtype=dtype, op=op, shape=(301,)).check(collective)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(3)
def test_views_are_right_and_their_surroundings_untouched(rank, size, layout):
    for collective, shape in itertools.product(COLLECTIVES, [(7,), (4, 5), (2, 3, 4, 5)]):
        fixed = {"dtype": torch.float32, "layout": layout, "shape": shape}
        Case(f"{layout}/{shape}", rank, size, **fixed).check(collective)


@on_ranks(4)
def test_empty_tensors(rank, size):
    for collective, sharing in itertools.product(COLLECTIVES, SHARING):
        Case(sharing, rank, size, shape=(1, 0, 2), sharing=sharing).check(collective)
        assert_group_works()


@on_ranks(3)
def test_uneven_lists(rank, size):
    lists = [cases.all_to_all, cases.reduce_scatter, cases.all_gather, cases.gather, cases.scatter]
    for collective, op, seed in itertools.product(lists, ["SUM", "AVG"], range(4)):
        fixed = {"dtype": torch.float32, "op": op, "shape": (9, 2), "uneven": True}
        Case(seed, rank, size, **fixed).check(collective)
