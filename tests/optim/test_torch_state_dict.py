"""optimizer.state_dict() is torch's on one process, and an error on several."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from routes import REDUCING, on
from torch import nn
from twins import Twins, assert_same_bits, bag, bag_loss, noise, weights_of

import shoal

SETTINGS = [
    ("AdamW", {"lr": 0.02}),
    ("Adam", {"lr": 0.02, "betas": (0.9, 0.5), "amsgrad": True}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"lr": 0.02}),
]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def make():
    model = bag(5, 70, 3)()
    model.append(nn.Parameter(torch.randn(4, 6).double().t()))
    return model


def skipping_one(model, rank, turn):
    return bag_loss(model, rank, turn, [0, 1, 3])


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_torch_and_shoal_load_each_other_s_state(kind, settings):
    twins = Twins(make, skipping_one, kind, **settings).train()
    ours, theirs = (through_a_file(optimizer.state_dict()) for optimizer in twins.optimizers)
    assert ours["param_groups"] == theirs["param_groups"]
    for index, state in theirs["state"].items():
        twins.assert_close({name: ours["state"][index][name] for name in state}, state)

    twins.optimizer = getattr(shoal.optim, kind)(twins.model.parameters())
    twins.torch_optimizer = getattr(torch.optim, kind)(twins.reference.parameters())
    twins.optimizer.load_state_dict(theirs)
    twins.torch_optimizer.load_state_dict(ours)
    twins.train(loss=bag_loss)


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_loading_goes_back_to_an_earlier_state(kind, settings):
    twins = Twins(make, bag_loss, kind, **settings)
    for steps in (0, 2):
        twins.train(steps, loss=skipping_one)
        saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in twins.optimizers]
        twins.train(2)
        for optimizer, state in zip(twins.optimizers, saved, strict=True):
            optimizer.load_state_dict(state)
            optimizer.load_state_dict(optimizer.state_dict())
        twins.train(2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_resuming_keeps_masters_and_the_loss_scale(dtype):
    def train(model, optimizer, turns):
        for turn in turns:
            optimizer.zero_grad()
            optimizer.backward((model[0].float() * noise(300, turn).float()).sum())
            optimizer.step()

    model, resumed_model = (bag(300, dtype=dtype)() for _ in range(2))
    optimizer = shoal.optim.AdamW(model.parameters())
    train(model, optimizer, range(5))
    resumed = shoal.optim.AdamW(resumed_model.parameters())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed_model.load_state_dict(model.state_dict())
    train(model, optimizer, range(5, 12))
    train(resumed_model, resumed, range(5, 12))
    assert_same_bits(weights_of(resumed_model), weights_of(model))
    assert resumed.loss_scale == optimizer.loss_scale
    assert resumed.skipped_steps == optimizer.skipped_steps


@pytest.mark.parametrize(
    ("shapes", "kind"), [((5, 8), "Adam"), ((5,), "Adam"), ((5, 7), None)], ids=str
)
def test_state_of_another_model_or_rule_is_refused_and_changes_nothing(shapes, kind):
    other = Twins(bag(*shapes), bag_loss, kind, lr=0.5).train(1)
    twins = Twins(bag(5, 7), bag_loss, "Adam").train(1)
    with pytest.raises(ValueError):
        twins.optimizer.load_state_dict(other.torch_optimizer.state_dict())
    twins.train(2)


def test_only_the_count_of_overflows_may_be_missing():
    twins = Twins().train(1)
    saved = copy.deepcopy(twins.optimizer.state_dict())
    del saved["shoal"]["overflows"]
    twins.optimizer.load_state_dict(saved)
    twins.train(1)
    del saved["shoal"]["loss_scale"]
    with pytest.raises(ValueError, match="counters lack loss_scale"):
        twins.optimizer.load_state_dict(saved)
    twins.train(1)


def test_pickling_names_the_alternative():
    twins = Twins().train(1)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="save_checkpoint"):
            duplicate(twins.optimizer)


@on(*REDUCING)
def test_one_rank_of_several_gets_all_of_it(rank, size):
    twins = Twins(kind="Adam").train(2)
    if rank == 0:
        ours, theirs = (optimizer.state_dict()["state"] for optimizer in twins.optimizers)
        twins.assert_close(ours, theirs)
    dist.barrier()
    earlier = copy.deepcopy(twins.torch_optimizer.state_dict())
    twins.train(1)
    for optimizer in twins.optimizers:
        optimizer.load_state_dict(copy.deepcopy(earlier))
    twins.train(1)
    with pytest.raises(RuntimeError, match="an edit of its state on rank 0, but at step"):
        twins.optimizer.load_state_dict(earlier) if rank == 0 else twins.optimizer.step()
