"""The optimizer beside FSDP2, DDP, GradScaler, torch.compile and Transformers."""

import math

import pytest
import torch
import torch.distributed as dist
from routes import REDUCING, on
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from twins import Twins, assert_same_bits, network, network_loss, noise, weights_of

import shoal


def sharding(*mesh_shape, layers=(0, 2, 4)):
    def prepare(model):
        names = ("copies", "shards")[-len(mesh_shape) :]
        mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
        for index in layers:
            fully_shard(model[index], mesh=mesh)

    return prepare


@pytest.mark.parametrize("layers", [(0, 2, 4), (2,)], ids=["all", "mixed"])
@on("shared-1", "shared-3", "shared-4", "gloo-2", "device-2", "offload-2")
def test_fsdp(rank, size, layers):
    # On four ranks, the last has no row of the last layer.
    prepare = sharding(size, layers=layers)
    twins = Twins(kind="AdamW", prepare=prepare, lr=0.01, eps=1e-3, max_grad_norm=0.1).train()
    twins.backward()
    twins.step()
    assert isinstance(twins.model[2].weight, DTensor)


@pytest.mark.parametrize("layers", [(0, 2, 4), (0,)], ids=["all", "mixed"])
@on("shared-4", "device-4")
def test_hsdp_counts_each_element_once(rank, size, layers):
    Twins(prepare=sharding(2, 2, layers=layers), max_grad_norm=0.1).train()


@on("shared-2")
def test_fsdp_with_stock_clipping_and_edits(rank, size):
    twins = Twins(prepare=sharding(size))
    for _ in range(2):
        twins.zero_grad()
        twins.backward()
        for model in twins.models:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with torch.no_grad():
                model[0].weight.mul_(0.5)
        twins.step()


@on(*REDUCING)
def test_non_finite_shard_skips_the_step_everywhere(rank, size):
    twins = Twins(prepare=sharding(size, layers=[2])).train(1)
    network_loss(twins.model, rank, 0).backward()
    if rank == 1:
        twins.model[2].weight.grad.to_local()[0, 0] = math.inf
    twins.optimizer.step()
    assert twins.optimizer.skipped_steps == 1
    twins.check()
    twins.train(1)


@on("shared-2")
def test_fsdp_with_a_loss_scale(rank, size):
    twins = Twins(prepare=sharding(size, layers=[0, 2]), loss_scale=64)
    twins.train(run=twins.optimizer.backward)


@pytest.mark.parametrize("wrap_first", [False, True])
@on("shared-2", "gloo-2")
def test_ddp_wrapper_is_refused(rank, size, wrap_first):
    model = network()
    wrapped = DistributedDataParallel(model) if wrap_first else None
    optimizer = shoal.optim.SGD(model.parameters())
    wrapped = wrapped or DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*without the wrapper"):
        network_loss(wrapped, rank, 0).backward()
        optimizer.step()


@on("alone", "shared-2", "device-2")
def test_grad_scaler(rank, size):
    twins = Twins(lambda: network().float())
    scaler = torch.amp.GradScaler("cpu")
    for overflows in (False, True, False):
        twins.zero_grad()
        factor = float("inf") if overflows and rank == size - 1 else 1
        twins.backward(run=lambda loss, factor=factor: scaler.scale(loss * factor).backward())
        scaler.step(twins.optimizer)
        scaler.update()
        if not overflows:
            twins.torch_optimizer.step()
        twins.check()
    assert scaler.get_scale() == 2**15


@on("alone", "shared-2")
def test_compiled_model_and_step(rank, size):
    twins = Twins()
    compiled = torch.compile(twins.model, backend="aot_eager", fullgraph=True, dynamic=False)
    graphs = torch._dynamo.utils.counters["stats"]

    def loss(model, rank, turn):
        run = compiled if model is twins.model else model
        return run(noise((min(turn, 3), 7), rank, turn)).square().mean()

    twins.train(1, loss=loss)
    twins.backward(loss)  # A new shape, compiled with placeholders in .grad.
    twins.step()
    twins.train(2, loss=loss)
    assert graphs["unique_graphs"] == 3

    torch.compile(twins.optimizer.step, backend="aot_eager")()
    twins.torch_optimizer.step()
    twins.check()


@on("shared-2")
def test_transformers_model_trains_and_saves(rank, size, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def make():
        config = GPT2Config(vocab_size=31, n_positions=8, n_embd=12, n_layer=2, n_head=2)
        return GPT2LMHeadModel(config).eval()

    def loss(model, rank, turn):
        tokens = noise(31, rank, turn).argsort()[None, :8]
        return model(tokens, labels=tokens).loss

    twins = Twins(make, loss, max_grad_norm=1).train()
    twins.model.save_pretrained(tmp_path)
    dist.barrier()
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_same_bits(weights_of(loaded), weights_of(twins.model))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
