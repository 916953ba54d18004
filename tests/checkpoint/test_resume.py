"""A checkpoint restores training exactly, on any number of ranks."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from saved_runs import (
    Awkward,
    assert_same,
    make_optimizer,
    optimizer_state,
    read_index,
    shard_files,
    train,
    trained,
    weights,
)
from torch import nn

import shoal

SET_UPS = {
    "adamw": (torch.float32, "AdamW", {"max_grad_norm": 0.01}),
    "amsgrad-float64": (torch.float64, "Adam", {"amsgrad": True}),
    "adamw-float16": (torch.float16, "AdamW", {}),
    "momentum-bfloat16": (torch.bfloat16, "SGD", {"momentum": 0.9}),
    "sgd-bfloat16": (torch.bfloat16, "SGD", {}),
}


def start(seed, set_up, memory_format=torch.contiguous_format):
    dtype, kind, options = SET_UPS[set_up]
    model = Awkward(seed, dtype, memory_format)
    optimizer = make_optimizer(model, kind, **options)
    torch.manual_seed(seed + 100 + (dist.get_rank() if dist.is_initialized() else 0))
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def resume_every_set_up(rank, size, folder):
    for set_up in SET_UPS:
        model, optimizer, scheduler = start(0, set_up)
        train(model, optimizer, 3, scheduler)
        shoal.save_checkpoint(folder, model, optimizer, scheduler)
        train(model, optimizer, 3, scheduler)

        resumed, resumed_optimizer, scheduler = start(1, set_up)
        shoal.load_checkpoint(folder, resumed, resumed_optimizer, scheduler)
        train(resumed, resumed_optimizer, 3, scheduler)
        assert_same(optimizer_state(resumed, resumed_optimizer), optimizer_state(model, optimizer))
        assert_same(list(resumed.parameters()), list(model.parameters()))
        assert resumed.counting.calls == 6
        assert_same(weights(resumed), weights(model))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"backend": None}),
        (2, {}),
        (5, {}),
        (3, {"backend": "gloo"}),
        (2, {"env": {"SHOAL_SHARE_WEIGHTS": "0"}}),
    ],
    ids=["no-group", "2ranks", "5ranks", "gloo", "private-weights"],
)
def test_a_resumed_run_has_the_same_bits_as_an_unbroken_one(tmp_path, size, options):
    run_ranks(resume_every_set_up, size, folder=tmp_path, **options)


def everything(model, optimizer, scheduler):
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    plain = groups, optimizer._counters, scheduler.state_dict(), model.counting.calls
    return weights(model), optimizer_state(model, optimizer), plain


def save_after_an_overflow(rank, size, folder):
    model, optimizer, scheduler = start(0, "adamw-float16", torch.channels_last)
    train(model, optimizer, 3, scheduler)
    optimizer.backward(model.scale.float() * torch.inf)
    optimizer.step()
    assert optimizer.loss_scale < 2**16
    assert min(optimizer._steps) == 0 < max(optimizer._steps)
    shoal.save_checkpoint(folder, model, optimizer, scheduler, {"rank": rank})
    return everything(model, optimizer, scheduler)


@pytest.fixture(scope="module")
def saved_on_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return folder, run_ranks(save_after_an_overflow, 3, folder=folder)[0]


def load_in_each_layout(rank, size, folder):
    results = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model, optimizer, scheduler = start(1, "adamw-float16", memory_format)
        assert shoal.load_checkpoint(folder, model, optimizer, scheduler) == {"rank": 0}
        assert model.conv.weight.is_contiguous(memory_format=memory_format)
        assert model.head.weight is model.embedding.weight
        results.append(everything(model, optimizer, scheduler))
    return results


@pytest.mark.parametrize("size", [1, 2, 4])
def test_what_three_ranks_saved_loads_on_any_number(saved_on_three, size):
    folder, expected = saved_on_three
    for of_rank in run_ranks(load_in_each_layout, size, folder=folder):
        for actual in of_rank:
            assert_same(actual[:2], expected[:2])
            assert actual[2] == expected[2]


def test_all_ranks_write(saved_on_three):
    assert {path.name[:5] for path in shard_files(saved_on_three[0])} == {"00000", "00001", "00002"}


def test_weights_load_with_no_optimizer_and_no_group(saved_on_three):
    folder, expected = saved_on_three
    model = Awkward(1, torch.float16)
    scratch, generator = model.scratch.clone(), torch.get_rng_state()
    shoal.load_checkpoint(folder, model)
    assert_same(weights(model), expected[0])
    assert_same((model.scratch, torch.get_rng_state()), (scratch, generator))


def test_a_parameter_without_steps_has_no_saved_state(saved_on_three):
    parameters = read_index(saved_on_three[0])["optimizers"][0]["parameters"]
    assert parameters["unused.weight"] == {"group": 0, "steps": 0, "state": {}}
    assert set(parameters["conv.weight"]["state"]) == {"master", "exp_avg", "exp_avg_sq"}


@on_ranks(2)
def test_each_rank_gets_its_own_buffers_and_extra_state_back(rank, size, tmp_path):
    model, optimizer = trained()
    model.counting.calls += rank
    model.norm.running_mean += rank
    model.norm.running_var += rank
    shoal.save_checkpoint(tmp_path, model, optimizer)
    first, second = read_index(tmp_path)["own"]
    assert not first
    assert set(second) == {"norm.running_mean", "norm.running_var", "counting._extra_state"}

    resumed, alone = Awkward(1), Awkward(1)
    shoal.load_checkpoint(tmp_path, resumed, process_group=dist.group.WORLD)
    assert_same(weights(resumed), weights(model))
    shoal.load_checkpoint(tmp_path, alone)
    assert (resumed.counting.calls, alone.counting.calls) == (2 + rank, 2)
    assert alone.norm.running_mean.equal(model.norm.running_mean) == (rank == 0)


@on_ranks(2)
def test_rolling_back_drops_later_state_and_edits(rank, size, tmp_path):
    model, optimizer = trained(steps=0)
    shoal.save_checkpoint(tmp_path, model, optimizer)
    expected = weights(model), optimizer_state(model, optimizer)
    train(model, optimizer)
    model.conv.weight.data.add_(rank + 1)
    shoal.load_checkpoint(tmp_path, model, optimizer)
    assert_same((weights(model), optimizer_state(model, optimizer)), expected)


@on_ranks(2)
def test_edits_since_the_last_step_are_saved(rank, size, tmp_path):
    model, optimizer, _ = start(0, "momentum-bfloat16")
    train(model, optimizer)
    model.conv.weight.data.fill_(0.5)
    shoal.save_checkpoint(tmp_path, model, optimizer)
    model, optimizer, _ = start(1, "momentum-bfloat16")
    shoal.load_checkpoint(tmp_path, model, optimizer)
    assert model.conv.weight.eq(0.5).all()
    assert optimizer_state(model, optimizer)["conv.weight/master"].eq(0.5).all()


@on_ranks(2)
def test_weights_loaded_without_the_optimizer_are_what_it_goes_on_from(rank, size, tmp_path):
    saved, optimizer = trained()
    shoal.save_checkpoint(tmp_path, saved, optimizer)
    model = Awkward(1)
    optimizer = make_optimizer(model, lr=0.0)
    shoal.load_checkpoint(tmp_path, model)
    train(model, optimizer)
    assert_same(list(model.parameters()), list(saved.parameters()))


@on_ranks(2)
def test_saved_settings_replace_those_of_the_new_optimizer(rank, size, tmp_path):
    model = Awkward()
    optimizer = make_optimizer(model, amsgrad=True, lr=torch.tensor(0.25), betas=(0.5, 0.75))
    optimizer.param_groups[1]["label"] = "no decay"
    train(model, optimizer)
    shoal.save_checkpoint(tmp_path, model, optimizer)
    resumed = Awkward(1)
    # The order within a group does not matter.
    groups = [
        [p for p in resumed.parameters() if p.requires_grad and keep(p.dim())][::-1]
        for keep in (lambda dims: dims > 1, lambda dims: dims <= 1)
    ]
    resumed_optimizer = shoal.optim.AdamW([{"params": group} for group in groups])
    shoal.load_checkpoint(tmp_path, resumed, resumed_optimizer)
    group = resumed_optimizer.param_groups[1]
    assert (group["lr"].item(), group["betas"], group["label"]) == (0.25, (0.5, 0.75), "no decay")
    assert_same(optimizer_state(resumed, resumed_optimizer), optimizer_state(model, optimizer))


@on_ranks(2)
def test_two_models_with_an_optimizer_and_a_scheduler_each(rank, size, tmp_path):
    def run(seed, resume):
        torch.manual_seed(seed)
        models = {"generator": nn.Linear(3, 5), "critic": nn.Linear(5, 1)}
        optimizers = [
            shoal.optim.Adam(models["generator"].parameters()),
            shoal.optim.SGD(models["critic"].parameters(), momentum=0.9),
        ]
        schedulers = [torch.optim.lr_scheduler.StepLR(o, 2) for o in optimizers]
        torch.manual_seed(seed + rank)
        first = shoal.load_checkpoint(tmp_path, models, optimizers, schedulers) if resume else 0
        for step in range(first, 6):
            if step == 3:
                shoal.save_checkpoint(tmp_path, models, optimizers, schedulers, step)
            for sign, optimizer, scheduler in zip((1, -1), optimizers, schedulers, strict=True):
                optimizer.zero_grad()
                (sign * models["critic"](models["generator"](torch.randn(4, 3))).sum()).backward()
                optimizer.step()
                scheduler.step()
        return weights(nn.ModuleDict(models))

    unbroken = run(0, resume=False)
    assert_same(run(7, resume=True), unbroken)


@on_ranks(3)
def test_only_the_optimizers_group_takes_part(rank, size, tmp_path):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    model, resumed = Awkward(), Awkward(1)
    optimizer = make_optimizer(model, process_group=group)
    train(model, optimizer)
    shoal.save_checkpoint(tmp_path, model, optimizer, state=rank)
    resumed_optimizer = make_optimizer(resumed, process_group=group)
    assert shoal.load_checkpoint(tmp_path, resumed, resumed_optimizer) == 1
    assert_same(optimizer_state(resumed, resumed_optimizer), optimizer_state(model, optimizer))


def seed_generators(rank):
    """torch's differ between ranks, and the others' do not."""
    torch.manual_seed(rank)
    random.seed(7)
    numpy.random.seed(7)


def draw():
    return torch.randn(1).item(), random.gauss(0, 1), numpy.random.randn()


def save_generators(rank, size, folder):
    model, optimizer = trained(steps=0)
    seed_generators(rank)
    draw()
    shoal.save_checkpoint(folder, model, optimizer)
    return draw()


def load_generators(rank, size, folder):
    model, optimizer = trained(steps=0)
    seed_generators(rank)
    unloaded = draw()
    seed_generators(rank)
    shoal.load_checkpoint(folder, model, optimizer)
    return draw(), unloaded


def test_generators_go_on_and_stay_alike_or_apart_on_more_ranks(tmp_path):
    expected = run_ranks(save_generators, 2, folder=tmp_path)
    for size in (1, 2):
        results = run_ranks(load_generators, size, folder=tmp_path)
        assert [loaded for loaded, _ in results] == expected[:size]
    *old, (loaded, unloaded) = run_ranks(load_generators, 3, folder=tmp_path)
    assert [drawn for drawn, _ in old] == expected
    assert loaded == (unloaded[0], *expected[0][1:])
