"""What is special to the route for devices. The other files run it too, through routes.py."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from routes import on
from twins import LARGE, Twins, assert_same_bits, bag, bag_loss, noise, weights_of

import shoal
from shoal._native import native
from shoal.optim import _packing, _parameters, _passes


def on_both_routes(make):
    with mock.patch.object(_parameters, "is_host", lambda _: False):
        on_device = make()
    return on_device, make()


def adam_in_8_bits(count=3000, **options):
    weights = torch.nn.Parameter(noise(count, dtype=torch.float32))
    return weights, shoal.optim.AdamW([weights], state="float8", **options)


def test_moments_are_packed_as_the_cpu_packs_them():
    values = noise(3000, dtype=torch.float32) * torch.logspace(-44, 30, 3000)
    values[:256], values[300:310], values[600], values[900] = 0, 0, 448, torch.inf
    values[1024:1280] *= torch.logspace(-20, 0, 256)
    results = []
    for _, optimizer in on_both_routes(adam_in_8_bits):
        with optimizer._shards(overwriting=False, progress=[_parameters.Progress(1, True)]) as [
            shard
        ]:
            for name, moment in shard.packed.items():
                with moment.replacing() as flat:
                    flat.copy_(values if name == "exp_avg" else values.abs())
            results.append([moment.read() for moment in shard.packed.values()])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert results[0][0].isnan().sum() == _packing.BLOCK


def test_steps_round_the_moments_as_the_cpu_does_however_they_are_cut():
    states = []
    # These make the arithmetic exact, so that only the rounding could differ.
    for weights, optimizer in on_both_routes(lambda: adam_in_8_bits(betas=(0.5, 0.5))):
        for turn in range(3):
            weights.grad = (noise(3000, turn, dtype=torch.float32) * 16).round()
            with mock.patch.object(_passes, "_BATCH", (turn + 1) * _packing.BLOCK):
                optimizer.step()
        states.append(optimizer.state_dict()["state"])
    assert_same_bits(*states)


@on("device-2")
def test_unequal_edits_raise_at_the_next_step(rank, size):
    twins = Twins(bag(5, 9, LARGE), bag_loss).train(1)
    for index, text in [(2, '"2" was'), (1, '"0" or a small one after it was')]:
        twins.model[index].data[4] += rank
        twins.optimizer.step()
        with pytest.raises(RuntimeError, match=f"{text} changed in place.* rank 0 and rank 1"):
            twins.optimizer.step()


@on("device-2")
def test_scaling_by_unequal_tensors_raises_at_the_next_step(rank, size):
    twins = Twins()
    twins.backward()
    twins.model[0].bias.grad.mul_(torch.tensor(1.0 + rank))
    twins.optimizer.step()
    with pytest.raises(RuntimeError, match="multiplied their gradients by different tensors"):
        twins.optimizer.step()


@on("device-2")
def test_long_run_of_skips_raises_one_step_late_whoever_looks(rank, size):
    model = bag(5)()
    optimizer = shoal.optim.SGD(model.parameters(), max_skipped_steps=2)
    before = weights_of(model)
    (model[0].sum() * torch.nan).backward()
    for skipped in (1, 2):
        optimizer.step()
        assert rank == 1 or optimizer.skipped_steps == skipped
    with pytest.raises(RuntimeError, match="2 steps in a row"):
        optimizer.step()
    assert_same_bits(weights_of(model), before)


@on("device-3")
def test_sub_groups(rank, size):
    group = dist.new_group([2, 0], sort_ranks=False)
    if rank != 1:
        Twins(process_group=group).train(2)
    Twins().train(1)


@on("device-2")
def test_frozen_weights_get_no_state_from_checkpoints(rank, size, tmp_path):
    model = bag(5, LARGE, dtype=torch.bfloat16)()
    model[1].requires_grad_(False)
    optimizer = shoal.optim.AdamW(model.parameters(), state="float8")
    bag_loss(model, rank, 0).backward()
    optimizer.step()
    shoal.save_checkpoint(tmp_path, model, optimizer)
    shoal.load_checkpoint(tmp_path, model, optimizer)
    # State that does not exist is shown as one zero, repeated.
    slots = native.Slot.master, native.Slot.exp_avg, native.Slot.exp_avg_sq
    strides = [
        [optimizer._native.state_piece(i, it, False).stride(0) for it in slots] for i in (0, 1)
    ]
    assert strides == [[1, 1, 1], [0, 0, 0]]


@on("device-2")
def test_any_edit_on_one_rank_is_found(rank, size, tmp_path):
    def swap(weights, one, other):
        weights.view(-1)[[one, other]] = weights.view(-1)[[other, one]]

    edits = [
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.copy_(w.T.clone()),
        lambda w: w.neg_(),
        lambda w: w[1, 1].neg_(),
        lambda w: w[1, 1:5:2].neg_(),
        *(lambda w, apart=apart: swap(w, 7, 7 + apart) for apart in (1, 2, 2042, 4096)),
    ]
    for edit in edits:
        for finder in ("step", "save"):
            model = torch.nn.Linear(128, 128, bias=False)
            optimizer = shoal.optim.SGD(model.parameters(), lr=0)
            if rank == 1:
                edit(model.weight.data)
            with pytest.raises(RuntimeError, match=r'"weight" .*differently on rank 0 and rank 1'):
                if finder == "save":
                    shoal.save_checkpoint(tmp_path, model, optimizer)
                for _ in range(2):
                    model.weight.sum().backward()
                    optimizer.step()
