"""shoal.initialize(), and the two other functions that DeepSpeed's scripts start with."""

import argparse
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from shoal._document import ConfigError, Source
from shoal._init import init
from shoal._together import all_gather
from shoal.checkpoint._folder import PathLike
from shoal.engine._config import Config, read_config
from shoal.engine._engine import Engine
from shoal.engine._optimizers import ClientOptimizer, Optimizer, Parameters
from shoal.engine._ranks import Ranks
from shoal.engine._schedules import scheduler_from
from shoal.engine._setup import Setup


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds --deepspeed_config, which `initialize(args=...)` reads, and --deepspeed."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", "--deepscale", action="store_true", help="for the script")
    group.add_argument(
        "--deepspeed_config", "--deepscale_config", metavar="FILE", help="a DeepSpeed config"
    )
    return parser


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """`shoal.init()` with DeepSpeed's arguments. The backend is Shoal's, whichever is named."""
    if (init_method or world_size > 0) and not dist.is_initialized():
        dist.init_process_group(
            "shoal", init_method, timeout=timeout, rank=rank, world_size=world_size
        )
    init(timeout=timeout)


def initialize(
    args: object = None,
    model: nn.Module | None = None,
    optimizer: ClientOptimizer = None,
    model_parameters: Parameters | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Source | None = None,
    mesh_param: None = None,
    config_params: Source | None = None,
    *,
    auto: Mapping[str, Any] | None = None,
    strict: bool = False,
    weights: PathLike | None = None,
) -> tuple[Engine, Optimizer | None, DataLoader[Any] | None, Any]:
    """Returns the engine, its optimizer, a loader of `training_data` and the scheduler.

    Every rank must call this. The arguments are DeepSpeed's, with three more:

    auto: values for the config's keys that say "auto", such as {"optimizer.params.lr": 1e-4}.
    strict: makes an unknown key an error, and not a warning.
    weights: a safetensors file or a Hugging Face folder to fill the model from, which may then be
        on the meta device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"shoal: initialize() needs model=, an nn.Module, and has {model!r}")
    if mpu is not None or mesh_param is not None:
        raise ValueError("shoal: mpu and mesh_param are refused: the engine is data-parallel only")
    given = (config, config_params, getattr(args, "deepspeed_config", None))
    sources = [source for source in given if source is not None]
    if len(sources) != 1:
        raise ConfigError(
            f"shoal: initialize() needs one config, as config= or as args.deepspeed_config, and "
            f"has {len(sources)}"
        )

    init()
    own = {"optimizer": optimizer, "scheduler": lr_scheduler}
    replaced = [section for section, value in own.items() if value is not None]
    read = read_config(
        sources[0], dist.get_world_size(), auto=auto, replaced=replaced, strict=strict
    )
    engine = start_engine(read, model, optimizer, model_parameters, weights)

    if engine.optimizer is not None and lr_scheduler is None:
        lr_scheduler = scheduler_from(read, engine.optimizer)
    engine.lr_scheduler = lr_scheduler(engine.optimizer) if callable(lr_scheduler) else lr_scheduler
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def start_engine(
    config: Config,
    model: nn.Module,
    optimizer: ClientOptimizer,
    parameters: Parameters | None,
    weights: PathLike | None,
    on_cpus: bool = False,
) -> Engine:
    """An engine with no scheduler. Collective."""
    ranks = Ranks(on_cpus)
    first, *others = all_gather(config.values, ranks.group)
    for rank, other in enumerate(others, 1):
        if keys := sorted(k for k in first.keys() | other.keys() if first.get(k) != other.get(k)):
            raise config.error(f'"{keys[0]}" differs between rank 0 and rank {rank}')
    for text in config.notices:
        ranks.notice(text)
    return Engine(config, ranks, Setup(config, ranks, model, optimizer, parameters, weights))
