"""optimizer.state can be read, reset and edited, as torch's can."""

import time
from collections import defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from routes import REDUCING, on
from torch import nn
from twins import LARGE, MOMENTUM, Twins, bag, bag_loss

import shoal.optim

RULES = {"SGD": MOMENTUM | {"dampening": 0.3, "nesterov": False}, "AdamW": {"amsgrad": True}}


def twins_for(kind):
    return Twins(bag(5, LARGE), bag_loss, kind, **RULES[kind])


def states_of(twins):
    return ([dict(optimizer.state[p]) for p in model] for model, optimizer in twins.pairs)


@pytest.mark.parametrize("kind", RULES)
@on("alone", *REDUCING, "offload-2")
def test_one_rank_reads_it(rank, size, kind):
    twins = twins_for(kind)
    assert len(twins.optimizer.state) == 0 and twins.model[0] not in twins.optimizer.state
    for _ in range(2):
        twins.train(1)
        if rank == size - 1:
            twins.assert_close(*states_of(twins))
        if size > 1:
            dist.barrier()
    assert list(map(id, twins.optimizer.state)) == list(map(id, twins.model))


@pytest.mark.parametrize("kind", RULES)
@on("alone", *REDUCING)
def test_edits_count(rank, size, kind):
    def halve(optimizer, parameter):
        for name, value in optimizer.state[parameter].items():
            value.mul_(0.5 if name != "step" else 2)

    def replace(optimizer, parameter):
        entry = optimizer.state[parameter]
        optimizer.state[parameter] = {name: torch.ones_like(it) for name, it in entry.items()}

    twins = twins_for(kind).train(1)
    for edit in (
        halve,
        replace,
        lambda optimizer, parameter: optimizer.state.pop(parameter),
        lambda optimizer, parameter: optimizer.state[parameter].clear(),
        lambda optimizer, parameter: optimizer.state.clear(),
        lambda optimizer, parameter: setattr(optimizer, "state", defaultdict(dict)),
    ):
        for model, optimizer in twins.pairs:
            edit(optimizer, model[1])
        twins.train(2)
    twins.assert_close(*states_of(twins))


@on("alone", "shared-2", "device-2")
def test_held_tensors_follow_and_the_programs_own_keys_last(rank, size):
    twins = twins_for("AdamW").train(1)
    held = [optimizer.state[model[0]]["exp_avg"] for model, optimizer in twins.pairs]
    twins.optimizer.state[twins.model[1]]["own"] = 7
    for _ in range(2):
        twins.train(1)
        twins.assert_close(*held)
        for tensor in held:
            tensor.mul_(2)
    assert twins.optimizer.state[twins.model[1]]["own"] == 7


@on("shared-2")
def test_edits_that_differ_are_an_error(rank, size):
    twins = twins_for("SGD").train(1)
    twins.optimizer.state[twins.model[0]]["momentum_buffer"].add_(1 + rank)
    with pytest.raises(RuntimeError, match="edited differently on rank 0 and rank 1"):
        twins.optimizer.step()


@on("shared-2")
def test_a_checkpoint_has_an_edit(rank, size, tmp_path):
    twins = twins_for("SGD").train(1)
    for model, optimizer in twins.pairs:
        optimizer.state[model[1]]["momentum_buffer"].neg_()
        del optimizer.state[model[0]]
    shoal.save_checkpoint(tmp_path, twins.model, twins.optimizer)
    twins.optimizer = shoal.optim.SGD(twins.model.parameters(), **RULES["SGD"])
    shoal.load_checkpoint(tmp_path, twins.model, twins.optimizer)
    twins.train(2)


@on("alone", "shared-2")
def test_a_new_group_does_not_look_at_the_earlier_parameters(rank, size):
    optimizer = shoal.optim.SGD([nn.Parameter(torch.zeros(3)) for _ in range(500)])
    with mock.patch.object(torch.Tensor, "__hash__", autospec=True, side_effect=id) as hashed:
        optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(3))]})
    assert hashed.call_count < 50
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": optimizer.param_groups[0]["params"][:1]})


@on("shared-2", "gloo-2")
def test_a_read_after_a_load_waits_for_a_slow_rank(rank, size):
    weight = torch.nn.Parameter(torch.zeros(1000))
    optimizer = shoal.optim.SGD([weight], momentum=0.5)
    state = optimizer.state_dict() | {"state": {0: {"momentum_buffer": torch.ones(1000)}}}
    write = optimizer.state.whole.write
    optimizer.state.whole.write = lambda *entry: (time.sleep(0.3 * rank), write(*entry))
    optimizer.load_state_dict(state)
    assert optimizer.state[weight]["momentum_buffer"].eq(1).all()
    dist.barrier()  # The test's ranks end without waiting for readers.
