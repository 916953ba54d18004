"""The geometry of pieces, against counting elements."""

import itertools
import math
import random

import pytest
import torch

from shoal.checkpoint._regions import Part, Region, cut_range, dense_strides, tile


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 4), (2, 3, 2)])
def test_every_range_is_cut_into_few_regions_that_hold_it_in_order(shape):
    total = math.prod(shape)
    for order in itertools.permutations(range(len(shape))):
        whole = Part(
            [0] * len(shape), torch.arange(total).as_strided(shape, dense_strides(shape, order))
        )
        for first, last in itertools.combinations_with_replacement(range(total + 1), 2):
            cuts = list(cut_range(shape, order, first, last - first))
            runs = [whole.narrow(region).permute(order).flatten().tolist() for _, region in cuts]
            assert [number for run in runs for number in run] == list(range(first, last))
            assert [run[0] for run in runs] == [start for start, _ in cuts]
            assert len(cuts) <= max(1, 2 * len(shape) - 1)


def test_regions_tile_a_tensor_only_if_each_element_is_held_once():
    generator, shape, outcomes = random.Random(0), [2, 3], set()
    for _ in range(5000):
        regions = [
            Region(
                [generator.randint(0, 1), generator.randint(0, 2)],
                generator.choices([1, 2, 3], k=2),
            )
            for _ in range(generator.randint(1, 3))
        ]
        held = [
            (row + i, column + j)
            for (row, column), (rows, columns) in regions
            for i in range(rows)
            for j in range(columns)
        ]
        expected = sorted(held) == list(itertools.product(*map(range, shape)))
        assert tile(shape, regions) == expected, regions
        outcomes.add((expected, len(regions) > 1))
    assert len(outcomes) == 4
