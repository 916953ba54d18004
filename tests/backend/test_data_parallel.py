"""DDP, FSDP2 and distributed checkpoints, unchanged, on the backend."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_equal, promptly
from ranks import die, exchange, on_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import (
    STEPS,
    assert_follows_one_process,
    make_model,
    make_optimizer,
    train_step,
    weights_of,
)

DDP_OPTIONS = {
    "default": {},
    "bucket views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001},
    "unused parameters": {"find_unused_parameters": True},
    "static graph": {"static_graph": True},
}

HALF_PRECISION = {"rtol": 0, "atol": 3e-3}


@pytest.mark.parametrize("options", DDP_OPTIONS)
@on_ranks(2, 3)
def test_ddp(rank, size, options):
    # Only rank 0 starts from the reference's weights, which DDP must broadcast.
    model = DistributedDataParallel(make_model(seed=rank), **DDP_OPTIONS[options])
    assert_follows_one_process(model, rank, size)


@pytest.mark.parametrize("hook", ["fp16_compress_hook", "bf16_compress_hook"])
@on_ranks(3)
def test_ddp_with_compression(rank, size, hook):
    model = DistributedDataParallel(make_model(), bucket_cap_mb=0.001)
    # The wrapper hides the name, by which DDP restricts the bfloat16 hook to NCCL.
    model.register_comm_hook(
        None, lambda state, bucket: getattr(default_hooks, hook)(state, bucket)
    )
    assert_follows_one_process(model, rank, size, **HALF_PRECISION)


# Gloo aborts if a hook's callback drops the last reference to a group: its thread joins itself.
kept_groups = []


def train_with_power_sgd(rank, size):
    kept_groups.append(dist.group.WORLD)
    model = DistributedDataParallel(make_model())
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        train_step(model, optimizer, step, rank, size)
    return weights_of(model)


def test_ddp_with_power_sgd_matches_gloo():
    on_gloo = run_ranks(train_with_power_sgd, 2, backend="gloo")
    torch.testing.assert_close(run_ranks(train_with_power_sgd, 2), on_gloo)


@on_ranks(2)
def test_ddp_with_sparse_gradients(rank, size):
    model = DistributedDataParallel(nn.Embedding(6, 2, sparse=True))
    model(torch.tensor([rank, 4])).sum().backward()
    expected = torch.tensor([0.5, 0.5, 0, 0, 1, 0]).unsqueeze(1).expand(6, 2)
    assert_equal(model.module.weight.grad.to_dense(), expected)


@on_ranks(3)
def test_ddp_with_uneven_inputs(rank, size):
    model = DistributedDataParallel(make_model())
    optimizer = make_optimizer(model)
    with Join([model]):
        for step in range(1 + rank):
            train_step(model, optimizer, step, rank, size)
    assert_equal(weights_of(model), exchange("weights", rank, weights_of(model))[-1])


@on_ranks(2, killed={1})
def test_ddp_reports_a_killed_rank(rank, size):
    model = DistributedDataParallel(make_model())
    exchange("ready", rank)
    if rank == 1:
        die()
    with promptly(), pytest.raises(RuntimeError, match=r"shoal: .*rank 1\b"):
        train_step(model, make_optimizer(model), 0, rank, size)


def sharded_model(*mesh_shape, seed=0, **options):
    """Returns the model and the modules in it that were sharded."""
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    model = make_model(seed)
    return model, [fully_shard(m, mesh=mesh, **options) for m in (model[0], model[2], model)]


@on_ranks(1, 2, 3)
def test_fsdp(rank, size):
    model, _ = sharded_model(size)
    assert_follows_one_process(model, rank, size)


@on_ranks(2, 3)
def test_fsdp_with_buffers_from_the_backend(rank, size):
    model, modules = sharded_model(size)
    for module in modules:
        module.set_allocate_memory_from_process_group_for_comm(True)
    cpu = torch.device("cpu")
    assert dist.group.WORLD._get_backend(cpu).supports_tensor_alloc(cpu)
    assert_follows_one_process(model, rank, size)


@on_ranks(2)
def test_fsdp_with_a_divide_factor(rank, size):
    """A factor other than the group's size is what makes FSDP2 ask for PREMUL_SUM."""
    model, modules = sharded_model(size)
    for module in modules:
        module.set_gradient_divide_factor(4.0 * size)
    assert_follows_one_process(model, rank, size, loss_scale=4)


@on_ranks(2)
def test_fsdp_reducing_in_bfloat16(rank, size):
    model, _ = sharded_model(size, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    assert_follows_one_process(model, rank, size, **HALF_PRECISION)


@on_ranks(4)
def test_hybrid_sharding(rank, size):
    model, _ = sharded_model(2, 2)
    assert_follows_one_process(model, rank, size)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train_and_save(rank, size, path, asynchronous):
    model, _ = sharded_model(size)
    optimizer = make_optimizer(model)
    train_step(model, optimizer, 0, rank, size)
    if asynchronous:
        dcp.async_save(state_of(model, optimizer), checkpoint_id=path).result()
    else:
        dcp.save(state_of(model, optimizer), checkpoint_id=path)
    train_step(model, optimizer, 1, rank, size)
    return weights_of(model)


def load_and_train(rank, size, path):
    model, _ = sharded_model(size, seed=1)
    optimizer = make_optimizer(model)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train_step(model, optimizer, 1, rank, size)
    return weights_of(model)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_checkpoint_resumes_on_fewer_ranks(tmp_path, asynchronous):
    uninterrupted = run_ranks(train_and_save, 3, path=tmp_path, asynchronous=asynchronous)
    resumed = run_ranks(load_and_train, 2, path=tmp_path)
    torch.testing.assert_close(resumed, uninterrupted[:2])
