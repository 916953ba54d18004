"""The random programs find faults that are planted in Shoal."""

from unittest import mock

import pytest
from programs.pool import Pool
from programs.program import Layout
from programs.test_programs import explore


def state_edits_are_lost():
    return mock.patch("shoal.optim._state.WholeState.write")


def buffers_are_not_shared():
    return mock.patch("shoal.optim._model.RestOfModel._broadcast")


def other_gradients_are_not_added_up():
    return mock.patch("shoal.optim._averager.Averager._add_up")


def unused_parameters_do_not_decay():
    return mock.patch("shoal.engine._gradients.Gradients.fill_unused")


def clearing_loses_gradients():
    return mock.patch("shoal.engine._gradients.Gradients.hold")


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        (state_edits_are_lost, None),
        (buffers_are_not_shared, None),
        (other_gradients_are_not_added_up, None),
        (unused_parameters_do_not_decay, 1),
        (clearing_loses_gradients, 2),
    ],
)
def test_a_planted_fault_gives_a_difference(fault, stage):
    difference = r"^rank \d(, step \d+: | has )"
    with (
        Pool(Layout(2, stage=stage), fault=fault) as pool,
        pytest.raises(AssertionError, match=difference),
    ):
        explore(pool, 200, shrinks=False)
