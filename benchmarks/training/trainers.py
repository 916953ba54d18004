"""The ways to train a model with AdamW. Everything here runs on every rank."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal.optim
from benchmarks.deepspeed_peer import start_deepspeed
from benchmarks.training.models import Model
from shoal.bench.measure import new_group

ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}


@dataclass(frozen=True)
class Trainer:
    forward: Callable[[int], torch.Tensor]
    backward: Callable[[torch.Tensor], object]
    update: Callable[[], object]  # Also clears the gradients.

    def step(self, number: int) -> float:
        loss = self.forward(number)
        self.backward(loss)
        self.update()
        return loss.item()


def keep_freed_memory(keep: bool) -> None:
    """Turns the allocator setting of shoal.init() on or off."""
    with mock.patch.dict(os.environ, {} if keep else {"SHOAL_KEEP_FREED_MIB": "0"}):
        shoal.init()


def _with_optimizer(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Trainer:
    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(model, torch.Tensor.backward, update)


def _fused_adamw(model: Model) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)


def _alone(model: Model) -> Trainer:
    return Trainer(model, torch.Tensor.backward, model.zero_grad)


def _shoal(model: Model, **options: Any) -> Trainer:
    optimizer = shoal.optim.AdamW(
        model.parameters(), process_group=new_group("shoal"), **ADAMW, **options
    )
    return _with_optimizer(model, optimizer)


def _ddp(model: Model) -> Trainer:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _with_optimizer(wrapped, _fused_adamw(model))


def _ddp_with_hook(model: Model) -> Trainer:
    group = new_group("shoal")
    wrapped = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(shoal.float8.HookState(group), shoal.float8.ddp_hook)
    return _with_optimizer(wrapped, _fused_adamw(model))


def _fsdp2(model: Model) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.blocks(), model]:
        fully_shard(module, mesh=mesh)
    return _with_optimizer(model, _fused_adamw(model))


def with_engine(library: Any, stage: int, model: Model) -> Trainer:
    """`library` is the module deepspeed or shoal."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = library.initialize(model=model, optimizer=_fused_adamw(model), config=config)
    return Trainer(engine, engine.backward, engine.step)


def _zero2(model: Model) -> Trainer:
    return with_engine(start_deepspeed(), 2, model)


# The peers use the default group.
TRAINERS: dict[str, Callable[[Model], Trainer]] = {
    "alone": _alone,
    "shoal": _shoal,
    "shoal-state-float8": partial(_shoal, state="float8"),
    "shoal-wire-bfloat16": partial(_shoal, wire="bfloat16"),
    "shoal-wire-float8": partial(_shoal, wire="float8"),
    "ddp": _ddp,
    "ddp-hook": _ddp_with_hook,
    "fsdp2": _fsdp2,
    "zero2": _zero2,
}
