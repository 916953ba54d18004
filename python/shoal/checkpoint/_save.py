"""save_checkpoint()"""

import contextlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._signals import deferred_signals
from shoal.checkpoint import _folder, _optimizers, _random, _schedulers
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._index import FileEntry, Index, TensorEntry, Value, check_pieces
from shoal.checkpoint._layout import Block, blocks_of, parts_of, parts_of_shard
from shoal.checkpoint._model import Models, ModelState, as_module, describe_tensor
from shoal.checkpoint._ranks import CheckpointRanks
from shoal.checkpoint._regions import Part
from shoal.checkpoint._values import encode
from shoal.checkpoint._writer import Content, Writer
from shoal.optim import ShardedOptimizer
from shoal.optim._parameters import Shard


def save_checkpoint(
    path: _folder.PathLike,
    model: Models,
    optimizer: _optimizers.Optimizers,
    scheduler: _schedulers.Schedulers = None,
    state: Any = None,
    *,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Saves training to the folder `path`, replacing the checkpoint there atomically and durably.

    Every rank of the optimizer's process group must call this. With no optimizer, every rank of
    `process_group` must, which is by default the default group.

    model: a module, or a dict of them.
    optimizer, scheduler: one, a list, or None.
    state: tensors and plain data, for `load_checkpoint` to return. Rank 0's is saved.
    """
    folder, module, optimizers = Path(path), as_module(model), _optimizers.as_list(optimizer)
    if optimizers and process_group is not None:
        raise ValueError("shoal: a save uses its optimizer's process group; give no other")
    group = _optimizers.group_of(optimizers) if optimizers else process_group or dist.group.WORLD
    ranks = CheckpointRanks(group, f"save the checkpoint {folder}", *optimizers[:1])
    with deferred_signals():
        save_on(ranks, folder, module, optimizers, scheduler, state)


def save_on(
    ranks: CheckpointRanks,
    folder: Path,
    module: nn.Module,
    optimizers: list[ShardedOptimizer],
    scheduler: _schedulers.Schedulers,
    state: Any,
) -> None:
    """Signals must be deferred, since a handler that saves could start inside this save."""
    save = ranks.each(lambda: _Save(ranks.rank, ModelState(module), optimizers, scheduler, state))
    outline = ranks.first(save.outline)
    ranks.each(lambda: save.check_outline(outline))
    if ranks.size > 1:
        fingerprints = ranks.first(save.model_fingerprints)
        ranks.each(lambda: save.keep_own_values(fingerprints))
    save.share_out(ranks.share(save.blocks()))

    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(item._shards(overwriting=False)) for item in optimizers]

        def begin() -> str:
            _folder.make(folder)
            stack.enter_context(_folder.locked(folder, writing=True))
            stack.callback(_folder.remove_unused, folder)
            return _folder.begin(folder)

        subfolder = folder / ranks.first(begin)
        written = ranks.share(ranks.each(lambda: save.write(subfolder, shards)))
        ranks.first(lambda: _folder.commit(folder, save.complete_index(subfolder, written)))


class _Written(NamedTuple):
    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]
    random: dict[str, Value]
    own: dict[str, Value]


class _Save:
    """One rank's steps of a save. Making it checks everything that it was given."""

    def __init__(
        self,
        rank: int,
        model: ModelState,
        optimizers: list[ShardedOptimizer],
        scheduler: _schedulers.Schedulers,
        state: Any,
    ) -> None:
        self._rank, self._model, self._optimizers = rank, model, optimizers
        self._trained = [_optimizers.parameter_names(item, model) for item in optimizers]
        self._writer = Writer(rank)
        self._left_to_others: set[torch.Tensor] = set()
        self._own: dict[str, Value] = {}

        values = self._writer if rank == 0 else Writer(rank)  # The others' are only checked.
        self._index = Index(
            model={
                name: {"tensor": self._id_of(value)}
                if name in model.tensors
                else encode(value, f'"{name}"', values)
                for name, value in model.values.items()
            },
            optimizers=[_optimizers.describe_settings(item, values) for item in optimizers],
            schedulers=_schedulers.save(scheduler, values),
            random=[],
            state=encode(state, "state", values),
            folder="",
            files={},
            tensors={},
        )

    def _id_of(self, tensor: torch.Tensor) -> str:
        return f"model/{self._model.names[tensor]}"

    def outline(self) -> list[str]:
        """What must be the same on all ranks."""
        lines = [
            f'"{name}" as {"a DTensor of " * isinstance(tensor, DTensor)}'
            + describe_tensor(tensor.dtype, list(tensor.shape))
            for tensor, name in self._model.names.items()
        ]
        for number, names in enumerate(self._trained):
            lines += (f'"{name}" in optimizer {number}' for name in names)
        return lines

    def check_outline(self, first: list[str]) -> None:
        for ours, theirs in itertools.zip_longest(self.outline(), first, fillvalue="nothing"):
            if ours != theirs:
                raise Fault(
                    f"it has {ours} where rank 0 has {theirs}. Every rank must pass the same model "
                    "and optimizers."
                )

    def model_fingerprints(self) -> dict[str, int]:
        return self._model.fingerprints()

    def keep_own_values(self, of_first_rank: dict[str, int]) -> None:
        values = self._model.own_values(of_first_rank) if self._rank else {}
        self._own = {name: encode(it, f'"{name}"', self._writer) for name, it in values.items()}

    def _dtensors(self) -> list[DTensor]:
        return [tensor for tensor in self._model.names if isinstance(tensor, DTensor)]

    def blocks(self) -> list[tuple[Block, ...]]:
        return [blocks_of(tensor) for tensor in self._dtensors()]

    def share_out(self, blocks_by_rank: list[list[tuple[Block, ...]]]) -> None:
        """Ranks that hold the same blocks of DTensors take turns at writing them."""
        for number, tensor in enumerate(self._dtensors()):
            mine = blocks_by_rank[self._rank][number]
            holders = [rank for rank, held in enumerate(blocks_by_rank) if held[number] == mine]
            if holders[number % len(holders)] != self._rank:
                self._left_to_others.add(tensor)

    def _add(
        self,
        tensor_id: str,
        dtype: torch.dtype,
        of: torch.Tensor,
        parts: list[Part],
        content: Content | None = None,
    ) -> None:
        if self._rank == 0 or parts:
            self._writer.add(
                tensor_id, dtype, of.shape, () if of in self._left_to_others else parts, content
            )

    def write(self, subfolder: Path, shards: list[list[Shard]]) -> _Written:
        if not subfolder.is_dir():
            raise Fault(
                f"{subfolder.parent.absolute()} is not the folder that rank 0 is saving to. Give "
                "every rank the same path, on a file system that they share."
            )
        sharded = {shard.parameter: shard for shard in itertools.chain(*shards)}
        for tensor in self._model.names:
            if tensor in sharded:
                parts = parts_of_shard(sharded[tensor], "weight")
            else:
                parts = parts_of(tensor) if self._rank == 0 or isinstance(tensor, DTensor) else []
            self._add(self._id_of(tensor), tensor.dtype, tensor, parts)
        for number, optimizer in enumerate(self._optimizers):
            self._index["optimizers"][number]["parameters"] = _optimizers.save_state(
                optimizer, shards[number], self._model, f"optimizer/{number}", self._add
            )
        random = _random.save(self._writer, self._model.device)
        return _Written(self._writer.write(subfolder), self._writer.tensors, random, self._own)

    def complete_index(self, subfolder: Path, by_rank: list[_Written]) -> Index:
        index = self._index
        index["folder"] = subfolder.name
        if any(written.own for written in by_rank):
            index["own"] = [written.own for written in by_rank]
        for written in by_rank:
            index["files"] |= written.files
            index["random"].append(written.random)
            for tensor_id, entry in written.tensors.items():
                if index["tensors"].setdefault(tensor_id, entry) is not entry:
                    index["tensors"][tensor_id]["pieces"] += entry["pieces"]
        try:
            for tensor_id, entry in index["tensors"].items():
                check_pieces(tensor_id, entry)
        except Fault as fault:
            raise Fault(
                f"{fault}. The optimizer's process group must have every rank of a DTensor's mesh."
            ) from None
        return index
