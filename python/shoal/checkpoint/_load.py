"""load_checkpoint()"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from shoal._signals import deferred_signals
from shoal.checkpoint import _folder, _optimizers, _random, _schedulers
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._model import Models, ModelState, as_module
from shoal.checkpoint._ranks import CheckpointRanks
from shoal.checkpoint._reader import Reader
from shoal.checkpoint._values import decode
from shoal.optim import ShardedOptimizer
from shoal.optim._parameters import Shard


def load_checkpoint(
    path: _folder.PathLike,
    model: Models,
    optimizer: _optimizers.Optimizers = None,
    scheduler: _schedulers.Schedulers = None,
    *,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Restores what `save_checkpoint` saved, on any number of ranks, and returns its `state`.

    Every rank of the optimizer's process group must call this. With no optimizer, every rank of
    `process_group` must. With neither this process loads alone: it gets rank 0's buffers, and its
    random number generators are left as they are. A checkpoint that is damaged or does not fit
    raises CheckpointError before any weight changes.
    """
    optimizers = _optimizers.as_list(optimizer)
    if optimizers and process_group is not None:
        raise ValueError("shoal: a load uses its optimizer's process group; give no other")
    return load_checked(Path(path), as_module(model), optimizers, scheduler, process_group)


def load_checked(
    folder: Path,
    module: nn.Module,
    optimizers: list[ShardedOptimizer],
    scheduler: _schedulers.Schedulers,
    group: dist.ProcessGroup | None,
    check_state: Callable[[Any], None] = lambda state: None,
) -> Any:
    """`check_state` may refuse the saved state, before anything changes."""
    resumes = bool(optimizers) or group is not None
    ranks = CheckpointRanks(
        group or _optimizers.group_of(optimizers), f"load the checkpoint {folder}", *optimizers[:1]
    )
    model_state = ranks.each(lambda: ModelState(module))

    # A signal handler that saves must not find a part of the checkpoint loaded.
    with deferred_signals(), contextlib.ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(_folder.locked(folder, writing=False)))
        reader = ranks.each(lambda: Reader(folder))
        first = ranks.first(lambda: reader.index["folder"])
        ranks.each(lambda: _check_same(folder, reader.index["folder"], first))
        ranks.each(lambda: reader.verify(ranks.rank, ranks.size))
        load = ranks.each(lambda: _Load(reader, model_state, optimizers, scheduler, ranks))
        ranks.each(lambda: check_state(load.state))
        device = model_state.device
        fingerprints = ranks.share(_random.fingerprints(device))

        ranks.each(load.restore_settings)
        with contextlib.ExitStack() as overwriting:
            shards = [overwriting.enter_context(item.shards()) for item in load.optimizers]
            ranks.each(lambda: load.restore_tensors(shards))
        ranks.each(load.restore_values)
        if resumes:
            ranks.each(lambda: _random.load(reader, device, ranks.rank, fingerprints))
    return load.state


def _check_same(folder: Path, subfolder: str, of_first_rank: str) -> None:
    if subfolder != of_first_rank:
        raise Fault(
            f"{folder.absolute()} has another checkpoint than rank 0 is loading. Give every rank "
            "the same path, on a file system that they share."
        )


class _Load:
    """One rank's steps of a load. Making it only checks that the checkpoint fits."""

    def __init__(
        self,
        reader: Reader,
        model: ModelState,
        optimizers: list[ShardedOptimizer],
        scheduler: _schedulers.Schedulers,
        ranks: CheckpointRanks,
    ) -> None:
        self._reader, self._model = reader, model
        self._ids = model.match(reader)
        entries = reader.index["optimizers"] if optimizers else []
        if len(entries) != len(optimizers):
            raise Fault(
                f"it was saved with {len(entries)} optimizers, not {len(optimizers)}; pass the "
                "same ones in the same order, or none to load only the model"
            )
        self.optimizers = [
            _optimizers.OptimizerLoad(optimizer, entry, model, reader)
            for optimizer, entry in zip(optimizers, entries, strict=True)
        ]
        self._schedulers = _schedulers.match(scheduler, reader)
        trained = {parameter for optimizer in optimizers for parameter in optimizer._parameters}
        others = {tensor: saved for tensor, saved in self._ids.items() if tensor not in trained}
        own = reader.index.get("own", [])
        of_rank = own[ranks.rank] if len(own) == ranks.size else {}
        self._requests, self._values = model.plan_load(reader, others, of_rank)
        self.state = decode(reader.index["state"], reader)

    def restore_settings(self) -> None:
        # A scheduler may refuse its state, so it goes before anything else changes.
        for scheduler, state in self._schedulers:
            scheduler.load_state_dict(state)
        for optimizer in self.optimizers:
            optimizer.restore_settings()

    def restore_tensors(self, shards: list[list[Shard]]) -> None:
        for optimizer, its_shards in zip(self.optimizers, shards, strict=True):
            self._requests += optimizer.restore_state(its_shards, self._ids)
        self._reader.fill(self._requests)

    def restore_values(self) -> None:
        self._model.load_values(self._values)
