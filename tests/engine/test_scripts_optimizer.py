"""The optimizer that a script gives to initialize() stays live, as if it trained by itself."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from deepspeed_script import Model, assert_close, config_for, train, train_alone, weights
from ranks import on_ranks, run_ranks
from torch import nn

import shoal


def add_groups(model, optimizer, known):
    """One has been frozen so far, and one comes as a generator."""
    known["blocks.0.down.bias"].requires_grad_()
    optimizer.add_param_group({"params": known["blocks.0.down.bias"], "lr": 0.03})
    optimizer.add_param_group({"params": model.blocks[1].parameters(), "weight_decay": 0.3})


def edit_groups(model, optimizer, known):
    optimizer.param_groups[0]["lr"] = 0.05


def load_earlier_state(model, optimizer, known):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.002
    for state in saved["state"].values():
        state["exp_avg"] *= -1
    optimizer.load_state_dict({key: saved[key] for key in ("state", "param_groups")})


def edit_state(model, optimizer, known):
    optimizer.state[known["embedding.weight"]]["exp_avg"].mul_(-2)
    del optimizer.state[known["blocks.0.up.weight"]]


def reset_state(model, optimizer, known):
    optimizer.state.clear()


def run_change(rank, size, kind, change, stages):
    def make(seed):
        model = Model(seed)
        known = dict(model.named_parameters())
        given = [p for name, p in known.items() if "blocks.1" not in name and p.requires_grad]
        return model, kind(given, lr=0.01, eps=1e-4), known

    def train_reference():
        train_alone(reference, optimizer, 1, max_norm=1e9)
        reference.zero_grad()

    reference, optimizer, known = make(0)
    train_reference()
    change(reference, optimizer, known)
    train_reference()
    for stage in stages:
        model, own, known = make(rank)
        config = config_for(stage, gradient_clipping=0)
        engine = shoal.initialize(model=model, optimizer=own, config=config)[0]
        train(engine, 1)
        change(model, own, known)
        engine.micro_steps = 0  # The reference takes the same batches again.
        train(engine, 1)
        assert_close(model, reference)
        assert isinstance(own, kind) and own.param_groups is engine.optimizer.param_groups


@pytest.mark.parametrize(
    "change", [add_groups, edit_groups, load_earlier_state, edit_state, reset_state]
)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax])
def test_a_change_takes_effect(kind, change):
    for nodes, stages in [([0], [0]), ([0, 0], range(4)), ([0, 1], [3])]:
        run_ranks(run_change, len(nodes), nodes=nodes, kind=kind, change=change, stages=stages)


@on_ranks(2)
def test_frozen_weights_that_join_later_are_saved_and_loaded(rank, size, tmp_path):
    model = Model(rank)
    model.blocks.requires_grad_(False)
    own = torch.optim.AdamW(model.embedding.parameters())
    engine = shoal.initialize(model=model, optimizer=own, config=config_for(3))[0]
    own.add_param_group({"params": model.blocks[0].requires_grad_().parameters()})
    train(engine, 1)
    engine.save_checkpoint(tmp_path)
    train(engine, 1)
    expected = weights(model)
    engine.load_checkpoint(tmp_path)
    train(engine, 1)
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


@on_ranks(1)
def test_the_state_of_a_16_bit_weight_is_found_under_that_weight(rank, size):
    model = Model()
    own = torch.optim.Adamax(model.parameters())
    config = config_for(1, bf16={"enabled": True})
    train(shoal.initialize(model=model, optimizer=own, config=config)[0], 2)
    assert model.head.weight in own.state and own.state[model.head.weight]["step"] == 2


@on_ranks(1)
def test_schedulers_and_hooks_that_come_later_and_calls_that_are_refused(rank, size):
    for kind in (torch.optim.AdamW, torch.optim.Adamax):
        model, steps = Model(), []
        own = kind(model.parameters(), lr=1)
        config = config_for(1, bf16={"enabled": True})
        engine = shoal.initialize(model=model, optimizer=own, config=config)[0]
        own.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
        engine.lr_scheduler = torch.optim.lr_scheduler.StepLR(own, 1, 0.5)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="torch.optim")
            train(engine, 2)
        assert engine.get_lr() == [0.25] and len(steps) == 2

        with pytest.raises(RuntimeError, match=r"Call engine\.step\(\)"):
            own.step()
        with pytest.raises(ValueError, match="more than one parameter group"):
            own.add_param_group({"params": [model.head.weight]})
        with pytest.raises(ValueError, match="belongs to another engine"):
            shoal.initialize(model=model, optimizer=own, config=config)


@on_ranks(2)
def test_a_new_parameter_starts_from_rank_0s(rank, size):
    for kind in (torch.optim.AdamW, torch.optim.Adamax):
        engine = shoal.initialize(model=Model(), optimizer=kind, config=config_for(1))[0]
        new = nn.Parameter(torch.full([3], 1.0 + dist.get_rank()))
        engine.optimizer.add_param_group({"params": [new]})
        assert new.tolist() == [1, 1, 1]
