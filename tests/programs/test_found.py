"""The smallest programs for the faults that random programs have found."""

import pytest
from programs.machine import ALL
from programs.pool import Pool
from programs.program import Layout, Program, Setup

TWO_NODES = Layout(2, "0,1")
ON_DEVICE = Layout(2, device="sim")

on_each_route = pytest.mark.parametrize(
    "layout", [Layout(2), TWO_NODES, ON_DEVICE], ids=lambda layout: layout.name
)


def assert_agrees(layout, setup, *steps):
    """The program goes on to a step, after which its weights are compared."""
    __tracebackhide__ = True
    with Pool(layout) as pool:
        pool.check(Program(layout, setup, [*steps, ("step",), ("look",)]))


def test_one_rank_takes_the_1_norm_of_an_assigned_gradient():
    assert_agrees(Layout(2), Setup(), ("assign", 0, ALL), ("read_gradients", "norm 1", ALL, 0))


@on_each_route
def test_a_rank_uses_only_a_parameter_outside_the_optimizer(layout):
    assert_agrees(
        layout,
        Setup(roles="tttts", buffers="a"),
        ("backward", 0, (0, 0b01111)),
        ("read_gradients", "clone", ALL, 1),
    )


@on_each_route
def test_a_rank_with_a_view_of_a_gradient_uses_no_parameter_outside_the_optimizer(layout):
    assert_agrees(
        layout,
        Setup(roles="tttts"),
        ("backward", 0),
        ("watch", 0b00001, 1),
        ("backward", 1, (0, 0b10000)),
    )


@pytest.mark.parametrize("stage", [0, 2])
def test_an_engine_clips_when_a_rank_has_used_only_a_parameter_outside_the_optimizer(stage):
    assert_agrees(
        Layout(2, stage=stage),
        Setup(roles="ttttl"),
        ("backward", 0, (0b01111, 0)),
        ("clip_norm", 1.0, 2),
        ("read_state", 1),
    )


@pytest.mark.parametrize("layout", [Layout(1), Layout(2, "0,1", stage=3)], ids=lambda it: it.name)
@pytest.mark.parametrize("change", [("load",), ("load_state",), ("edit_state", "clear", ALL)])
def test_a_state_entry_that_has_been_replaced_keeps_its_values(layout, change):
    train = [("backward", 0), ("step",)]
    saves = [("save",), ("save_state",)]
    holds = ("read_state", None, True)
    assert_agrees(layout, Setup("adam"), *train, *saves, *train, holds, change, ("backward", 1))


def test_an_optimizer_that_has_been_replaced_does_not_average():
    assert_agrees(
        Layout(2),
        Setup(roles="tlttl", buffers="a"),
        ("hand_over", "adam", True, False),
        ("backward", 0, (), False),
        ("backward", 1, (0b11110, 0b00001)),
        ("read_gradients", "clone", ALL),
        ("backward", 2),
    )


def test_the_base_of_a_view_is_not_taken_for_a_numpy_array():
    assert_agrees(
        ON_DEVICE,
        Setup(takes_aliases=True),
        ("hand_over", "sgd", True, False),
        ("backward", 0),
    )


def test_one_rank_has_sums_left_from_no_sync_under_a_loss_scale():
    assert_agrees(
        TWO_NODES,
        Setup(roles="tttst", buffers="a", loss_scale=64),
        ("backward", 0, (), False),
        ("backward", 1, (0b10100, 0)),
    )


def test_sharded_weights_refuse_ranks_whose_backward_calls_reach_different_blocks():
    """Rank 0's loss does not depend on the first block, which FSDP2 has to gather on all ranks."""
    setup = Setup(roles="tfttt", input_requires_grad=False)
    with pytest.raises(AssertionError, match="all ranks must run the same blocks"):
        assert_agrees(Layout(2, "0,1", stage=3), setup, ("backward", 0, (0b00101, 0b01100)))


@on_each_route
def test_a_new_optimizer_and_a_rank_that_uses_only_a_parameter_outside_it(layout):
    assert_agrees(
        layout,
        Setup(rule="nesterov", roles="ttsft", loss_scale=64),
        *[("backward", 0), ("step",), ("step_side",), ("save",), ("load_weights", 6)],
        ("hand_over", "adamw", False, False),
        ("backward", 2, (0b10011, 0b01011), True, "swapped"),
    )


@on_each_route
@pytest.mark.parametrize(
    "then", [[("zero_grad", "optimizer")], [("assign", 1, ALL, True), ("clip_norm", 1.0, 2)]]
)
def test_one_ranks_norm_of_an_assigned_gradient_leaves_no_trace(layout, then):
    steps = ("backward", 0), ("assign", 0, 0b01101), ("read_gradients", "norm 1", ALL, 0)
    assert_agrees(layout, Setup(), *steps, *then)
