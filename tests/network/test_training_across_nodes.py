"""shoal.optim and checkpoints on several nodes."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from backend.checks import MIB, group_fails, kernel_figure
from checkpoint import saved_runs
from optim.twins import LARGE, Twins, assert_same_bits, bag, bag_loss, weights_of
from ranks import die, exchange, host_of, nodes_of_ranks, run_ranks, wait_until
from spread import node_total, nodes_in, on_nodes

import shoal

SHAPES = (5, LARGE + 1, (70, 3), 1)


def some_used(model, rank, turn):
    """One parameter is used by no rank, and the others by changing ranks."""
    return bag_loss(model, rank, turn, [[0, 1, 2], [1], [2, 0]][(rank + turn) % 3])


def train_beside_torch(rank, size):
    Twins().train()
    options = {"lr": 0.1, "eps": 0.1, "max_grad_norm": 1.0}
    twins = Twins(bag(*SHAPES), some_used, kind="AdamW", **options).train()
    twins.backward()
    twins.step()
    return weights_of(twins.model)


@pytest.mark.parametrize(
    ("layout", "sharing"), [("01", "1"), ("1000", "1"), ("01201", "1"), ("010", "0")]
)
def test_training_matches_one_process(layout, sharing):
    options = {"nodes": nodes_in(layout), "env": {"SHOAL_SHARE_WEIGHTS": sharing}}
    first, *others = run_ranks(train_beside_torch, len(layout), **options)
    for weights in others:
        assert_same_bits(weights, first)


@on_nodes("01011", env={"SHOAL_KEEP_FREED_MIB": "0"})
def test_one_copy_of_the_weights_a_node_and_one_of_the_state_in_all(rank, size):
    def held(moment):
        ctypes.CDLL(None).malloc_trim(0)
        exchange(f"reached {moment}", rank)
        figures = (kernel_figure("/proc/self/smaps_rollup", f"Pss_{k}") for k in ("Anon", "Shmem"))
        return node_total(moment, rank, sum(figures))

    def train(count):
        model = bag(*[count] * 6, dtype=torch.float32)()
        optimizer = shoal.optim.AdamW(model.parameters())
        sum(parameter.square().sum() for parameter in model).backward()
        optimizer.step()
        assert all(parameter.isfinite().all() for parameter in model)  # Pages in all weights.
        return model, optimizer

    shoal.init()
    train(LARGE)  # Pages in the code and the staging.
    before = held("before")
    model, optimizer = train(9 * MIB // 2)
    assert optimizer.shares_weights
    weights = sum(parameter.nbytes for parameter in model)
    neighbours = nodes_of_ranks().count(nodes_of_ranks()[rank])
    # The gradient and two moments are sharded. The rest is each rank's buffers for the network.
    rest = held("after") - before - weights * (1 + 3 * neighbours / size)
    assert -8 * MIB < rest < neighbours * 32 * MIB


def count_traffic(rank, size):
    def crossing(moment, action):
        """What this host sends meanwhile, in units of the model's size."""
        before = host_of(rank).bytes_sent()
        exchange(f"before {moment}", rank)
        action()
        exchange(f"after {moment}", rank)
        return (host_of(rank).bytes_sent() - before) / sum(p.nbytes for p in twins.model)

    def accumulate():
        with twins.optimizer.no_sync():
            twins.backward()
            twins.backward()

    def finish():
        twins.backward()
        twins.step()

    twins = Twins(bag(2 * LARGE, 1000, LARGE), bag_loss).train(1)
    # Half of the node's sum of gradients goes out, and then its half of the new weights.
    assert 1 <= crossing("step", lambda: twins.train(1)) < 1.05
    twins.zero_grad()
    assert crossing("no_sync", accumulate) < 0.01
    assert 1 <= crossing("last call", finish) < 1.05


def test_each_byte_crosses_once_a_node_and_no_sync_defers_it(new_hosts):
    run_ranks(count_traffic, 4, hosts=new_hosts(2))


def reduce_during_backward(rank, size):
    model = bag(LARGE, LARGE)()
    optimizer = shoal.optim.SGD(model.parameters())
    before = host_of(rank).bytes_sent()

    def wait_for_the_first_gradient_to_leave(_):
        wait_until(lambda: host_of(rank).bytes_sent() - before > model[1].nbytes / 2)

    model[0].register_hook(wait_for_the_first_gradient_to_leave)
    bag_loss(model, rank, 0).backward()
    optimizer.step()


def test_gradients_cross_while_backward_goes_on(new_hosts):
    run_ranks(reduce_during_backward, 2, hosts=new_hosts(2), limit=20)


@on_nodes("0101")
def test_edits_are_adopted_only_if_all_nodes_make_them(rank, size):
    twins = Twins(bag(*SHAPES), bag_loss).train(1)
    for model in twins.models:
        model[1].data.clamp_(-0.1, 0.1)
    twins.train(1)

    for editors in ([0, 2], [1, 3], [3]):
        twins.zero_grad()
        twins.backward()
        if rank in editors:
            twins.model[1].data[7] += 1
        with pytest.raises(RuntimeError, match=r'shoal: parameter "1" was changed in place'):
            twins.optimizer.step()
        dist.broadcast(twins.model[1].data, editors[0])
        twins.reference[1].data[7] += 1
        twins.step()


@on_nodes("010")
def test_overflow_on_one_node_skips_the_step_on_all(rank, size):
    twins = Twins(bag(*SHAPES), bag_loss).train(1)
    twins.zero_grad()
    (twins.model[0].sum() * (torch.inf if rank == 1 else 1)).backward()
    twins.optimizer.step()
    assert twins.optimizer.skipped_steps == 1
    twins.check()
    twins.train(1)


@on_nodes("0101", killed={3})
def test_rank_killed_during_backward_is_named(rank, size):
    model = bag(LARGE, 9 * LARGE)()
    optimizer = shoal.optim.SGD(model.parameters())
    exchange("ready", rank)
    if rank == 3:
        model[0].register_hook(lambda _: die())
    with group_fails(culprit=3):
        bag_loss(model, rank, 0).backward()
        optimizer.step()


def move_on(rank, size, source, target):
    """Returns all state as it was loaded, and as it was saved two steps later."""
    model = saved_runs.Awkward(seed=size)
    optimizer = saved_runs.make_optimizer(model)
    if source:
        shoal.load_checkpoint(source, model, optimizer)
    loaded = saved_runs.weights(model), saved_runs.optimizer_state(model, optimizer)
    saved_runs.train(model, optimizer)
    shoal.save_checkpoint(target, model, optimizer)
    return loaded, (saved_runs.weights(model), saved_runs.optimizer_state(model, optimizer))


def test_checkpoints_move_between_layouts(tmp_path):
    source = saved = None
    for layout in ["000", "0101", "1021", "00"]:
        options = {"nodes": nodes_in(layout), "source": source, "target": tmp_path / layout}
        results = run_ranks(move_on, len(layout), **options)
        for loaded, _ in results if saved else ():
            assert_same_bits(loaded, saved)
        source, saved = tmp_path / layout, results[0][1]
