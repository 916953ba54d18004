"""An optimizer's settings and state, keyed by the model's names."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from shoal.checkpoint._errors import Fault
from shoal.checkpoint._index import OptimizerEntry, ParameterEntry
from shoal.checkpoint._layout import parts_of_shard
from shoal.checkpoint._model import ModelState
from shoal.checkpoint._reader import Reader, Request
from shoal.checkpoint._regions import Part
from shoal.checkpoint._values import decode, encode
from shoal.checkpoint._writer import Content, Writer
from shoal.optim import SGD, Adam, AdamW, ShardedOptimizer
from shoal.optim._loss_scale import complete_counters
from shoal.optim._parameters import Progress, Shard, describe

Optimizers = ShardedOptimizer | Sequence[ShardedOptimizer] | None

_KINDS = {"AdamW": AdamW, "Adam": Adam, "SGD": SGD}
_NOT_SETTINGS = ("params", "param_names")


def as_list(optimizer: Optimizers) -> list[ShardedOptimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for item in optimizers:
        if not isinstance(item, ShardedOptimizer):
            raise TypeError(
                f"shoal: checkpoints take shoal.optim optimizers, not {type(item).__module__}."
                f"{type(item).__name__}. Use one of those, or pass optimizer=None and keep "
                "optimizer.state_dict() in `state`."
            )
    return optimizers


def group_of(optimizers: list[ShardedOptimizer]) -> dist.ProcessGroup | None:
    groups = [None if item._is_alone else item.process_group for item in optimizers]
    if len({group and tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
        raise ValueError(
            "shoal: the optimizers' process groups have different ranks; give each optimizer a "
            "checkpoint of its own"
        )
    return groups[0] if groups else None


def _kind_of(optimizer: ShardedOptimizer) -> str:
    kinds = (name for name, kind in _KINDS.items() if isinstance(optimizer, kind))
    return next(kinds, type(optimizer).__name__)


def parameter_names(optimizer: ShardedOptimizer, model: ModelState) -> list[str]:
    # `_shards` checks this too, but there a rank that failed would leave the others waiting.
    optimizer._refresh(with_gradients=False)
    for parameter in optimizer._parameters:
        if parameter not in model.names:
            raise Fault(
                f"the optimizer has {describe(parameter)}, which is not in the model's state_dict. "
                'Pass all the modules that it trains, as in {"model": model, "loss": loss}.'
            )
    return [model.names[parameter] for parameter in optimizer._parameters]


def describe_settings(optimizer: ShardedOptimizer, writer: Writer) -> OptimizerEntry:
    """The entry without its parameters."""
    groups = [
        encode(
            {name: value for name, value in group.items() if name not in _NOT_SETTINGS},
            f"optimizer.param_groups[{number}]",
            writer,
        )
        for number, group in enumerate(optimizer.param_groups)
    ]
    counters = encode(optimizer._counters, "the optimizer's counters", writer)
    return OptimizerEntry(kind=_kind_of(optimizer), groups=groups, counters=counters, parameters={})


def save_state(
    optimizer: ShardedOptimizer,
    shards: list[Shard],
    model: ModelState,
    prefix: str,
    add: Callable[[str, torch.dtype, torch.Tensor, list[Part], Content | None], None],
) -> dict[str, ParameterEntry]:
    """Calls `add(id, dtype, parameter, parts, content)` for each tensor of state."""
    entries = {}
    for shard, group, progress in zip(shards, optimizer._groups, optimizer._progress, strict=True):
        name, state = model.names[shard.parameter], {}
        for slot, flat in shard.tensors.items():
            if slot != "weight" and progress.keeps(slot):
                state[slot] = f"{prefix}/{slot}/{name}"
                content = shard.packed[slot].read if slot in shard.packed else None
                add(state[slot], flat.dtype, shard.parameter, parts_of_shard(shard, slot), content)
        entries[name] = ParameterEntry(group=group, steps=progress.steps, state=state)
    return entries


class OptimizerLoad:
    """Making one checks that the entry fits the optimizer, and changes nothing."""

    def __init__(
        self, optimizer: ShardedOptimizer, entry: OptimizerEntry, model: ModelState, reader: Reader
    ) -> None:
        self._optimizer, self._reader = optimizer, reader
        remedy = "make the optimizer as it was saved, or pass none to load only the model"
        if entry["kind"] != _kind_of(optimizer):
            raise Fault(f"it was saved with {entry['kind']}, not {_kind_of(optimizer)}; {remedy}")

        saved = {model.tensors[name]: item for name, item in entry["parameters"].items()}
        self._entries = []
        names = parameter_names(optimizer, model)
        for name, group in zip(names, optimizer._groups, strict=True):
            item = saved.pop(model.tensors[name], None)
            if item is None:
                raise Fault(f'the saved optimizer did not have "{name}"; {remedy}')
            if item["group"] != group:
                raise Fault(
                    f'"{name}" was saved in parameter group {item["group"]}, but is in group '
                    f"{group}; {remedy}"
                )
            for tensor_id in item["state"].values():
                if reader.index["tensors"][tensor_id]["shape"] != list(model.tensors[name].shape):
                    raise Fault(f'"{tensor_id}" does not have the shape of "{name}"')
            self._entries.append(item)
        if saved:
            raise Fault(
                f'the saved optimizer also had "{model.names[next(iter(saved))]}"; {remedy}'
            )
        if len(entry["groups"]) != len(optimizer.param_groups):
            raise Fault(
                f"the saved optimizer had {len(entry['groups'])} parameter groups, not "
                f"{len(optimizer.param_groups)}; {remedy}"
            )
        self._groups: list[dict[str, Any]] = decode(entry["groups"], reader)
        self._counters = complete_counters(decode(entry["counters"], reader))
        # In the files of 0.1.0, SGD's count is negative until it has momentum.
        self._progress = [
            Progress(abs(item["steps"]), bool(item["state"].keys() - {"master"}))
            for item in self._entries
        ]

    def restore_settings(self) -> None:
        """Comes first, since the settings decide which state there is."""
        for group, settings in zip(self._optimizer.param_groups, self._groups, strict=True):
            group.update(settings)
        self._optimizer._counters = self._counters

    def shards(self) -> AbstractContextManager[list[Shard]]:
        """Collective. What `restore_state` fills."""
        return self._optimizer._shards(overwriting=True, progress=self._progress)

    def restore_state(self, shards: list[Shard], ids: dict[torch.Tensor, str]) -> list[Request]:
        """Returns what remains to be filled: the weights, whose `ids` are given, and the state."""
        requests = []
        for shard, entry, progress in zip(
            shards, self._entries, self._optimizer._progress, strict=True
        ):
            sources = {"weight": ids[shard.parameter], **entry["state"]}
            for slot, flat in shard.tensors.items():
                if slot in shard.packed:
                    if slot in sources or progress.has_moments:
                        self._restore_packed(shard, slot, sources.get(slot))
                elif slot in sources:
                    requests.append((sources[slot], parts_of_shard(shard, slot)))
                elif progress.keeps(slot):
                    flat.zero_()
        self._optimizer._progress = self._progress
        return requests

    def _restore_packed(self, shard: Shard, slot: str, source: str | None) -> None:
        with shard.packed[slot].replacing() as flat:
            if source:
                parts = parts_of_shard(replace(shard, tensors={slot: flat}), slot)
                self._reader.fill([(source, parts)])
