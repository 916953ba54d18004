"""DeepSpeed's tags, over shoal.checkpoint: FOLDER/TAG is a checkpoint, and FOLDER/latest a tag."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoal import checkpoint
from shoal._signals import deferred_signals
from shoal.checkpoint import _folder
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._files import write_tensors
from shoal.checkpoint._load import load_checked
from shoal.checkpoint._model import ModelState
from shoal.checkpoint._ranks import CheckpointRanks
from shoal.checkpoint._save import save_on
from shoal.engine._optimizers import Optimizer
from shoal.engine._ranks import Ranks
from shoal.engine._split_model import whole
from shoal.engine._unsharded import UnshardedOptimizer
from shoal.optim import ShardedOptimizer

_LATEST = "latest"

# The engine's keys in a checkpoint's state, beside the script's.
COUNTERS = "shoal.engine"
_OPTIMIZER = "shoal.optimizer"


def _path_of(folder: Path, tag: str) -> Path:
    if tag in ("", ".", "..", _LATEST) or "/" in tag or tag != tag.strip() or not tag.isprintable():
        raise Fault(f'{tag!r} cannot be a tag; give the name of one folder, other than "latest"')
    return folder / tag


class Checkpoints:
    """Its methods are collective."""

    def __init__(self, ranks: Ranks, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._ranks, self._model = ranks, model
        self._sharded = optimizer if isinstance(optimizer, ShardedOptimizer) else None
        self._unsharded = optimizer if isinstance(optimizer, UnshardedOptimizer) else None

    def save(
        self, folder: Path, tag: str, scheduler: Any, state: dict[str, Any], as_latest: bool
    ) -> None:
        optimizers = [self._sharded] if self._sharded else []
        lender = self._sharded or self._unsharded
        with deferred_signals():
            ranks = CheckpointRanks(self._ranks.group, f"save a checkpoint in {folder}", lender)
            tags = ranks.share(tag)
            path = ranks.each(lambda: _path_of(folder, _one_of(tags)))
            if self._unsharded:
                state = {**state, _OPTIMIZER: self._unsharded.state_dict()}
            of_tag = CheckpointRanks(self._ranks.group, f"save the checkpoint {path}", lender)
            save_on(of_tag, path, self._model, optimizers, scheduler, state)
            if as_latest:
                ranks.first(
                    lambda: _folder.replace(folder / _LATEST, lambda it: it.write_text(tag))
                )

    def find(self, folder: Path, tag: str | None) -> Path | None:
        """The checkpoint of a tag, or else the latest, if there is one."""

        def search() -> Path | None:
            if tag is None and not (folder / _LATEST).exists():
                return None
            chosen = (folder / _LATEST).read_text("utf-8-sig").strip() if tag is None else tag
            path = _path_of(folder, chosen)
            if not checkpoint.exists(path) and any(path.glob("*_model_states.pt")):
                raise Fault(
                    f"{path} was saved by DeepSpeed. Take its weights out with the zero_to_fp32.py "
                    "beside it, and load those into the model."
                )
            return path

        return CheckpointRanks(self._ranks.group, f"load a checkpoint from {folder}").first(search)

    def load(self, path: Path, scheduler: Any, with_optimizer: bool) -> dict[str, Any]:
        """Returns the state that was saved."""
        ranks = CheckpointRanks(self._ranks.group, f"load the checkpoint {path}")
        model, unsharded = self._model, self._unsharded if with_optimizer else None
        if self._sharded and with_optimizer:
            loaded = checkpoint.load_checkpoint(path, model, self._sharded, scheduler)
        elif unsharded:
            check = functools.partial(_check_unsharded, unsharded)
            loaded = load_checked(path, model, [], scheduler, self._ranks.group, check)
            ranks.each(lambda: unsharded.load_state_dict(loaded[_OPTIMIZER]))
        else:
            loaded = ranks.each(lambda: checkpoint.load_checkpoint(path, model, None, scheduler))
        state: dict[str, Any] = loaded if isinstance(loaded, dict) else {}
        state.pop(_OPTIMIZER, None)
        return state

    def whole_state_dict(self, frozen_too: bool = True) -> dict[str, Any]:
        state, gathered = ModelState(self._model), {}
        for tensor in state.names:
            if frozen_too or tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                values = whole(tensor)
                if self._ranks.rank == 0:
                    gathered[tensor] = values
        return {
            name: gathered[value] if name in state.tensors else value
            for name, value in state.values.items()
            if self._ranks.rank == 0 and (name not in state.tensors or value in gathered)
        }

    def export(self, path: Path, frozen_too: bool) -> None:
        values = self.whole_state_dict(frozen_too)

        def write(draft: Path) -> None:
            if path.suffix == ".safetensors":
                write_tensors(draft, {k: v for k, v in values.items() if torch.is_tensor(v)})
            else:
                torch.save(values, draft)

        CheckpointRanks(self._ranks.group, f"save the model {path}").first(
            lambda: _folder.replace(path, write)
        )


def _one_of(tags: list[str]) -> str:
    for rank, tag in enumerate(tags):
        if tag != tags[0]:
            raise Fault(f"the tag is {tags[0]!r} on rank 0, but {tag!r} on rank {rank}")
    return tags[0]


def _check_unsharded(optimizer: UnshardedOptimizer, state: Any) -> None:
    saved = state.get(_OPTIMIZER) if isinstance(state, dict) else None
    if saved is None:
        raise Fault(
            f"it has no state for {type(optimizer.inner).__name__}; pass "
            "load_optimizer_states=False to load only the model"
        )
    optimizer.check_state_dict(saved)
