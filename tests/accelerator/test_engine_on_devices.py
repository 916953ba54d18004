"""shoal.initialize on an accelerator, against plain torch and against the engine on CPUs."""

import math

import pytest
import torch
import torch.distributed as dist
from devices import no_host_sync
from engine.deepspeed_script import (
    Model,
    adamw,
    batch,
    config_for,
    is_split,
    notices,
    train_alone,
    weights,
)
from ranks import on_ranks

import shoal
from shoal.engine._config import read_config
from shoal.engine._initialize import start_engine
from shoal.engine._schedules import scheduler_from

SCHEDULE = {
    "type": "WarmupDecayLR",
    "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2, "total_num_steps": 9},
}


def start(stage, offload=False, seed=None, **keys):
    config = config_for(stage, **keys)
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu" if offload else "none"}
    model = Model(dist.get_rank() if seed is None else seed)
    return shoal.initialize(model=model, config=config)[0]


def batches(engine, steps):
    turns = range(engine.micro_steps, engine.micro_steps + 2 * steps)
    return [batch(turn, engine.global_rank).to(engine.device) for turn in turns]


def train(engine, inputs, factor=1):
    for tokens in inputs:
        engine.backward(engine(tokens) * factor)
        engine.step()


def on_cpu(model):
    return {name: tensor.cpu() for name, tensor in weights(model).items()}


@pytest.mark.parametrize("offload", [False, True], ids=["device", "offload"])
@on_ranks(2)
def test_every_stage_follows_one_process_and_resumes_at_the_next(
    rank, size, device, offload, tmp_path
):
    reference = Model()
    train_alone(reference, adamw(reference), 3)
    for stage in range(4):
        engine = start(stage, offload)
        assert engine.device.type == device.type and is_split(engine) == (stage == 3)
        assert isinstance(engine.optimizer, shoal.optim.AdamW)
        assert engine.optimizer._is_offloaded == offload
        train(engine, batches(engine, 2))
        engine.save_checkpoint(tmp_path)
        resumed = start((stage + 1) % 4, not offload, seed=7)
        resumed.load_checkpoint(tmp_path)
        for each in (engine, resumed):
            train(each, batches(each, 1))
            torch.testing.assert_close(on_cpu(each.module), weights(reference), rtol=0, atol=1e-4)


@on_ranks(1, 2)
def test_a_step_does_not_wait_for_the_device(rank, size, device):
    for stage in (1, 2, 3):
        engine = start(stage, scheduler=SCHEDULE, fp16={"enabled": True, "initial_scale_power": 4})
        for factor in (1, math.inf, 1):
            inputs = batches(engine, 1)
            with no_host_sync(device):
                train(engine, inputs, factor)
            assert engine.was_step_applied() == (factor == 1)


@on_ranks(2)
def test_the_schedule_stands_still_at_skips_that_are_learnt_late(rank, size, device, tmp_path):
    config = read_config(config_for(2, scheduler=SCHEDULE), size)
    engines = [start_engine(config, Model(), None, None, None, on_cpus=it) for it in (False, True)]
    for engine in engines:
        engine.lr_scheduler = scheduler_from(config, engine.optimizer)
        for factor in (1, 1, math.inf, 1, math.inf, math.inf, 1, 1, math.inf):
            train(engine, batches(engine, 1), factor)
    assert [engine.device.type for engine in engines] == [device.type, "cpu"]
    engines[0].save_checkpoint(tmp_path)
    ours, expected = (on_cpu(engine.module) for engine in engines)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    rates = engines[1].get_lr()
    engines[1].load_checkpoint(tmp_path)
    assert engines[1].get_lr() == engines[0].get_lr() == rates


@on_ranks(2)
def test_an_optimizer_with_no_kernel_trains_and_is_not_offloaded(rank, size, device):
    reference = Model()
    train_alone(reference, torch.optim.Adagrad(reference.parameters(), 0.01, eps=1e-3), 2)
    with notices() as lines:
        engine = start(2, True, optimizer={"type": "Adagrad", "params": {"lr": 0.01, "eps": 1e-3}})
    assert any("offload_optimizer has no effect" in line for line in lines) == (rank == 0)
    train(engine, batches(engine, 2))
    torch.testing.assert_close(on_cpu(engine.module), weights(reference), rtol=0, atol=1e-4)
