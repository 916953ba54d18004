"""state="float8", and its checkpoints."""

import copy

import pytest
import torch
from backend.checks import MIB, kernel_figure
from optim.twins import LARGE, assert_same_bits, bag, bag_loss, noise, weights_of
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shoal

SHAPES = (5, (70, 9), 0, (3, 11, 50), 1)


def make(dtype=torch.float32, shapes=SHAPES, **options):
    torch.manual_seed(0)
    model = bag(*shapes, dtype=dtype)()
    return model, shoal.optim.AdamW(model.parameters(), **{"lr": 0.01, "state": "float8"} | options)


def train(model, optimizer, turns, rank=0):
    for turn in turns:
        optimizer.zero_grad()
        bag_loss(model, rank, turn).backward()
        optimizer.step()
    return weights_of(model)


def moments_of(optimizer):
    state = optimizer.state_dict()["state"]
    return {(i, k): v for i, each in state.items() for k, v in each.items() if k.startswith("exp")}


@on_ranks(1)
def test_training_stays_near_float32s_and_the_moments_are_unbiased(rank, size):
    for dtype, options in [(torch.float32, {}), (torch.bfloat16, {"amsgrad": True})]:
        pairs = [make(dtype, [40_000], state=state, **options) for state in ("float8", None)]
        start = weights_of(pairs[0][0])["0"].float()
        ours, exact = (train(*pair, range(60))["0"].float() for pair in pairs)
        assert 0 < (ours - exact).norm() < 0.06 * (exact - start).norm()
        ours, exact = (moments_of(optimizer)[0, "exp_avg_sq"] for _, optimizer in pairs)
        assert (ours / exact).mean() == pytest.approx(1, abs=0.01)
        assert len(ours[:256].unique()) < 100


@on_ranks(1)
def test_a_tiny_gradient_beside_a_huge_one_takes_no_huge_step(rank, size):
    model, optimizer = make(shapes=[256], eps=0, weight_decay=0)
    for _ in range(50):
        before = weights_of(model)["0"]
        model[0].grad = torch.logspace(-15, 5, 256)
        optimizer.step()
        assert (model[0] - before).abs().max() < 0.03
    assert moments_of(optimizer)[0, "exp_avg_sq"].min() > 0


@on_ranks(1)
def test_state_dict_restores_the_same_bits_and_fits_torch(rank, size):
    model, optimizer = make()
    train(model, optimizer, range(3))
    saved = copy.deepcopy(optimizer.state_dict())
    other, resumed = make()
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    torch.optim.AdamW(other.parameters()).load_state_dict(saved)
    assert_same_bits(train(other, resumed, range(3, 6)), train(model, optimizer, range(3, 6)))


def save_and_resume(rank, size, folder):
    shapes = (*SHAPES, LARGE + 1)
    model, optimizer = make(shapes=shapes)
    train(model, optimizer, range(3), rank)
    shoal.save_checkpoint(folder, model, optimizer)
    other, resumed = make(shapes=shapes)
    train(other, resumed, range(1), rank)
    shoal.load_checkpoint(folder, other, resumed)
    turns = range(3, 6)
    assert_same_bits(train(other, resumed, turns, rank), train(model, optimizer, turns, rank))


def load_both_ways(rank, size, folder):
    pairs = [make(shapes=(*SHAPES, LARGE + 1), state=state) for state in ("float8", None)]
    for pair in pairs:
        shoal.load_checkpoint(folder, *pair)
    ours, exact = (moments_of(optimizer) for _, optimizer in pairs)
    assert exact[5, "exp_avg_sq"].min() > 0
    # Blocks start at other elements here, so the smallest values may be rounded again.
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-5)

    train(*pairs[1], range(1))
    shoal.save_checkpoint(folder, *pairs[1])
    shoal.load_checkpoint(folder, *pairs[0])
    ours, exact = (moments_of(optimizer) for _, optimizer in pairs)
    torch.testing.assert_close(ours, exact, rtol=0.125, atol=1e-4)


def test_checkpoints_resume_exactly_and_load_on_other_ranks_and_in_other_formats(tmp_path):
    run_ranks(save_and_resume, 3, folder=tmp_path)
    run_ranks(load_both_ways, 1, folder=tmp_path)


@on_ranks(2)
def test_fsdp2_shards_resume_exactly(rank, size, tmp_path):
    def sharded():
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(30, 21), mesh=init_device_mesh("cpu", (size,)))
        return model, shoal.optim.AdamW(model.parameters(), state="float8")

    def step(model, optimizer):
        optimizer.zero_grad()
        model(noise((4, 30), rank, dtype=torch.float32)).square().sum().backward()
        optimizer.step()
        return weights_of(model)

    first, second = sharded(), sharded()
    step(*first)
    shoal.save_checkpoint(tmp_path, *first)
    shoal.load_checkpoint(tmp_path, *second)
    assert_same_bits(step(*second), step(*first))


@on_ranks(1)
def test_the_moments_take_two_bytes_a_parameter(rank, size):
    train(*make(), range(1))
    count = 16 * MIB
    weights = nn.Parameter(torch.ones(count))
    weights.grad = torch.ones(count)
    before = kernel_figure("/proc/self/status", "RssAnon")
    optimizer = shoal.optim.AdamW([weights], state="float8")
    optimizer.step()
    assert 1.8 < (kernel_figure("/proc/self/status", "RssAnon") - before) / count < 2.4


@on_ranks(2)
def test_bad_arguments_are_named(rank, size):
    with pytest.raises(RuntimeError, match="setting of the optimizer differs"):
        train(*make(state="float8" if rank else None), range(1))
    with pytest.raises(ValueError, match="state is 'int8', not \"float8\""):
        make(state="int8")
    with pytest.raises(ValueError, match="wire is 'fp8', not \"float8\""):
        make(wire="fp8")
    with pytest.raises(ValueError, match="is float64, which state"):
        make(torch.float64)


def test_a_gradient_whose_square_overflows_leaves_all_weights_finite():
    weight = nn.Parameter(torch.ones(300))
    optimizer = shoal.optim.AdamW([weight], state="float8")
    for spike in (1e22, 1, 1):
        weight.grad = torch.ones(300)
        weight.grad[7] = spike
        optimizer.step()
    assert optimizer.skipped_steps == 0
    assert (weight - 1).abs().max() < 0.1
