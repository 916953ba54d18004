"""The groups that Shoal makes for itself."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import exchange, on_ranks, run_ranks

import shoal
from shoal import _init
from shoal._compat.groups import default_group, timeout_of
from shoal.optim import _groups

CPU = torch.device("cpu")


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_they_keep_the_timeout(backend):
    run_ranks(make_each_kind_of_group, 4, backend=backend, timeout=47)


def make_each_kind_of_group(rank, size):
    from shoal.engine._ranks import Ranks
    from shoal.inference._ranks import _choose_group

    world = default_group()
    groups = [
        Ranks(on_cpus=True).group,
        _groups.for_hosts(world),
        _groups.for_devices(world, CPU),
        _groups._remade(world, "shoal"),
        _choose_group(2, None),
    ]
    assert [timeout_of(group) for group in groups] == [timedelta(seconds=47)] * len(groups)
    exchange("made", rank)


def attempt(rank, size, port, agreed, gives_up):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_RUN_ID="job", TORCHELASTIC_USE_AGENT_STORE="True")
    with mock.patch.object(_init, "agree_on_backend", lambda _: agreed):
        shoal.init(timeout=3 if gives_up else 20)
    world = default_group()
    keys = world.get_group_store()
    is_fresh = keys.add(f"attempts-{rank}", 1) == 1
    if gives_up and rank == 0:
        with pytest.raises(RuntimeError):
            _groups.for_devices(world, CPU)
    elif not gives_up:
        x = torch.ones(1)
        _groups.for_devices(world, CPU).allreduce([x]).wait()
        assert x.item() == size
    exchange("done", rank)
    return is_fresh


# Gloo stands for a vendor's library, which trusts the addresses that it finds in the store.
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_a_restart_on_the_same_store_meets_no_earlier_keys(backend):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for gives_up in (False, True, False):
        fresh = run_ranks(
            attempt, 2, backend=None, port=store.port, agreed=backend, gives_up=gives_up
        )
        assert backend == "shoal" or all(fresh)


@on_ranks(1, backend=None)
def test_torch_can_tell_the_local_rank_while_the_group_forms(rank, size):
    os.environ.update(SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="3", SLURM_LOCALID="1")
    os.environ.update(SLURM_NODEID="1", SLURM_STEP_TASKS_PER_NODE="2(x2)")
    os.environ.update(SLURM_STEP_NODELIST="localhost")
    seen = []
    with mock.patch.multiple(
        _init,
        _form_group=lambda *_: seen.append(os.environ.get("LOCAL_RANK")),
        take_cores=lambda: None,
    ):
        shoal.init("cpu:shoal,cuda:nccl")
    assert seen == ["1"]
