"""DTensors are saved by their place in the whole tensor, so any layout loads into any other."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from saved_runs import assert_same, optimizer_state, refused, shard_files, stored_elements, weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shoal


def split_model(model, mesh):
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def start(layout, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 1))
    model[3].weight.requires_grad_(False)
    line = init_device_mesh("cpu", (dist.get_world_size(),))
    if layout == "fsdp":
        fully_shard(model, mesh=line)
    elif layout == "tp":
        split_model(model, line)
    elif layout != "plain":
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        if layout == "fsdp+tp":
            split_model(model, grid["inner"])
        fully_shard(model, mesh=grid if layout == "hsdp" else grid["outer"])
    return model, shoal.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)


def train(model, optimizer):
    for step in range(2):
        optimizer.zero_grad()
        model(torch.arange(10.0).view(2, 5).sin() + step).square().sum().backward()
        optimizer.step()


def save_and_resume(rank, size, folder, layouts):
    saved = {}
    for layout in layouts:
        model, optimizer = start(layout, 0)
        train(model, optimizer)
        shoal.save_checkpoint(folder / layout, model, optimizer)
        saved[layout] = weights(model), optimizer_state(model, optimizer)
        train(model, optimizer)

        resumed, optimizer = start(layout, 1)
        with torch.no_grad():
            resumed(torch.ones(2, 5))  # Leaves FSDP2's weights gathered.
        shoal.load_checkpoint(folder / layout, resumed, optimizer)
        train(resumed, optimizer)
        assert_same(weights(resumed), weights(model))
    return saved


@pytest.fixture(scope="module")
def saved_on_four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    layouts = ["plain", "fsdp", "hsdp", "tp", "fsdp+tp"]
    return folder, run_ranks(save_and_resume, 4, folder=folder, layouts=layouts)[0]


def load_each(rank, size, folder, saved, layouts):
    for layout in layouts:
        for source, expected in saved.items():
            model, optimizer = start(layout, 1)
            shoal.load_checkpoint(folder / source, model, optimizer)
            assert_same((weights(model), optimizer_state(model, optimizer)), expected)
        model, _ = start(layout, 1)
        shoal.load_checkpoint(folder / source, model)
        assert_same(weights(model), expected[0])


@pytest.mark.parametrize(
    ("size", "layouts"), [(1, ["plain"]), (3, ["plain", "fsdp", "tp"]), (4, ["hsdp", "fsdp+tp"])]
)
def test_any_layout_loads_into_any_other(saved_on_four, size, layouts):
    folder, saved = saved_on_four
    run_ranks(load_each, size, folder=folder, saved=saved, layouts=layouts)


def test_replicas_are_stored_once(saved_on_four):
    assert stored_elements(saved_on_four[0] / "hsdp", "model/0.weight") == 5 * 12


def holding(tensor):
    return nn.ParameterDict({"table": nn.Parameter(tensor)})


@on_ranks(4)
def test_placements_save_without_an_optimizer(rank, size, tmp_path):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    whole = torch.arange(77.0).view(11, 7)
    for mesh, placements in [
        (grid, [Shard(0), Shard(0)]),
        (grid, [Shard(1), Shard(0)]),
        (grid, [Replicate(), Replicate()]),
        (grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        (grid, [_StridedShard(1, split_factor=3), Replicate()]),
        (grid["inner"], [Shard(1)]),
    ]:
        sharded, plain = (
            holding(distribute_tensor(whole, mesh, placements, src_data_rank=None)),
            holding(whole * 0),
        )
        expected = sharded.table.to_local().clone()
        shoal.save_checkpoint(tmp_path, sharded, None)
        shoal.load_checkpoint(tmp_path, plain)
        assert_same(plain.table, whole)
        sharded.table.detach().zero_()
        shoal.load_checkpoint(tmp_path, sharded)
        assert_same(sharded.table.to_local(), expected)


@on_ranks(2)
def test_layouts_that_cannot_be_mapped_are_refused_by_name(rank, size, tmp_path):
    mesh = init_device_mesh("cpu", (size,))
    partial = holding(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    with refused(r'"table" has the placement Partial', partial):
        shoal.save_checkpoint(tmp_path, partial, None)

    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    with pytest.raises(shoal.checkpoint.CheckpointError, match='"table" has a local shape'):
        shoal.save_checkpoint(tmp_path, holding(uneven), None)

    alone = [dist.new_group([member]) for member in range(size)][rank]
    model = holding(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    optimizer = shoal.optim.SGD(model.parameters(), process_group=alone)
    with refused("model/table.*every rank of a DTensor's mesh", model):
        shoal.save_checkpoint(tmp_path, model, optimizer)
    assert not shard_files(tmp_path)


@on_ranks(2)
def test_replicas_that_nothing_averages_are_refused(rank, size):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor"))
    weight = nn.Parameter(distribute_tensor(torch.ones(4), mesh["tensor"]))
    with pytest.raises(ValueError, match="on 1 of the optimizer's 2 ranks"):
        shoal.optim.SGD([weight])
