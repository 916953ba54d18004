"""Converted models under DDP, FSDP2 and shoal.optim."""

import torch
from optim.twins import noise, weights_of
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 5))


def converted(model, recipe):
    assert len(shoal.float8.convert(model, recipe).converted) == 2
    return model


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def step(model, kind, ranks):
    optimizer = kind(model.parameters(), lr=0.5)
    for rank in ranks:
        loss = model(noise((9, 7), rank, dtype=torch.float32)).square().mean()
        (loss / len(ranks)).backward()
    optimizer.step()
    return list(weights_of(model).values())


@on_ranks(2)
def test_each_matches_one_process(rank, size):
    for recipe in ("tensorwise", "rowwise", "rowwise_with_gw_hp"):
        expected = step(converted(network(), recipe), torch.optim.SGD, range(size))
        for model, kind in [
            (DistributedDataParallel(converted(network(), recipe)), torch.optim.SGD),
            (sharded(converted(network(), recipe)), torch.optim.SGD),
            (converted(sharded(network()), recipe), shoal.optim.SGD),
            (converted(network(), recipe), shoal.optim.SGD),
        ]:
            torch.testing.assert_close(step(model, kind, [rank]), expected)


@on_ranks(2)
def test_nan_on_one_rank_skips_the_step_on_all(rank, size):
    model = converted(network(), "rowwise")
    optimizer = shoal.optim.AdamW(model.parameters())
    model(torch.full((2, 7), torch.inf if rank else 1.0)).sum().backward()
    optimizer.step()
    assert optimizer.skipped_steps == 1
