"""Gives a model the precision, the place and the optimizer that its config asks for."""

from pathlib import Path

import torch
from torch import nn

import shoal.optim
from shoal.checkpoint._folder import PathLike
from shoal.checkpoint._model import some
from shoal.engine import _optimizers
from shoal.engine._config import Config
from shoal.engine._pretrained import Pretrained, meta_tensors
from shoal.engine._ranks import Ranks
from shoal.engine._split_model import SplitModel
from shoal.engine._unsharded import replace_parameters
from shoal.optim._parameters import describe, find_fault

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Setup:
    """Making one is collective, and leaves all ranks with rank 0's parameters."""

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        model: nn.Module,
        client: _optimizers.ClientOptimizer,
        parameters: _optimizers.Parameters | None,
        weights: PathLike | None,
    ) -> None:
        self.model, self._ranks = model, ranks
        self.optimizer: _optimizers.Optimizer | None = None
        self._split: SplitModel | None = None
        self._frozen: shoal.optim.SGD | None = None

        if weights is None and (lacking := list(meta_tensors(model))):
            raise ValueError(
                f"shoal: the model has {some(lacking)} on the meta device. Pass weights=, the path "
                "of its safetensors."
            )
        pretrained = None if weights is None else Pretrained(Path(weights), model, ranks)
        _cast(model, config, keep_values=pretrained is None)
        plain = _optimizers.torch_optimizer(
            config, client, model.parameters() if parameters is None else parameters
        )
        trained = _optimizers.parameters_of(plain) if plain else []
        _check_owned(trained, model)

        is_stage_3 = config["zero_optimization.stage"] == 3 and ranks.size > 1
        shares_weights = ranks.device.type == "cpu" and not ranks.span_nodes
        if is_stage_3 and not shares_weights:
            self._shard_weights(plain, pretrained)
        else:
            if pretrained:
                pretrained.fill(parameters=ranks.rank == 0)
            model.to(ranks.device)
            self._unify_weights(plain, share_frozen=is_stage_3)

        #: All whose gradients a step uses up.
        self.parameters: list[torch.Tensor] = list(model.parameters())
        if plain:
            self.parameters = list(
                dict.fromkeys([*self.parameters, *_optimizers.parameters_of(plain)])
            )
            self._tell_what_is_not_sharded(plain)
            self.optimizer = _optimizers.distribute(plain, config, ranks)

    def _shard_weights(
        self, plain: torch.optim.Optimizer | None, pretrained: Pretrained | None
    ) -> None:
        own = dict.fromkeys(self.model.parameters())
        others = [p for p in _optimizers.parameters_of(plain) if p not in own] if plain else []
        for parameter in others if pretrained else [*own, *others]:
            self._ranks.broadcast(parameter)
        self._split = SplitModel(self.model, self._ranks)
        if pretrained:
            pretrained.fill(parameters=True)
        if plain:
            replace_parameters(plain, self._split.replacements)

    def _unify_weights(self, plain: torch.optim.Optimizer | None, share_frozen: bool) -> None:
        """A sharded optimizer sees to the parameters that it is given, and this to the rest."""
        trained = _optimizers.parameters_of(plain) if plain else []
        given = set(trained) if plain and not _optimizers.why_not_sharded(plain) else set()
        rest = [p for p in dict.fromkeys([*self.model.parameters(), *trained]) if p not in given]
        unshareable = set(trained)
        frozen = [
            p for p in rest if not (p.requires_grad or p in unshareable or find_fault(p))
        ] * share_frozen
        if frozen:
            # It never has a gradient, and is here to keep one copy of them for the node.
            self._frozen = shoal.optim.SGD(
                frozen, lr=0, loss_scale=1, process_group=self._ranks.group
            )
        shared = set(frozen)
        for parameter in rest:
            if parameter not in shared:
                self._ranks.broadcast(parameter)

    def _tell_what_is_not_sharded(self, plain: torch.optim.Optimizer) -> None:
        if self._ranks.size > 1 and (reason := _optimizers.why_not_sharded(plain)):
            self._ranks.notice(
                f"{reason}, so torch updates each rank's shard, and checkpoints gather the whole "
                "optimizer state on every rank"
                if self._split
                else f"{reason}, so nothing is sharded: every rank keeps all of the weights, "
                "gradients and optimizer state"
            )

    def release(self) -> None:
        """Afterwards the model's parameters are those that the optimizer has."""
        if self._split:
            self._split.release()

    def prepare_step(self) -> None:
        if self._split:
            self._split.prepare_step()

    def share_frozen_weights(self) -> None:
        """Writing to them has given each rank a copy, which a step merges again."""
        if self._frozen:
            self._frozen.step()


def _cast(model: nn.Module, config: Config, keep_values: bool) -> None:
    """As in DeepSpeed, buffers keep their types."""
    if not (config["fp16.enabled"] or config["bf16.enabled"]):
        return
    dtype = torch.float16 if config["fp16.enabled"] else torch.bfloat16
    for parameter in model.parameters():
        if parameter.dtype in _CASTABLE:
            old = parameter.data
            parameter.grad = None
            parameter.data = old.to(dtype) if keep_values else torch.empty_like(old, dtype=dtype)


def _check_owned(trained: list[torch.Tensor], model: nn.Module) -> None:
    if trained and set(trained).isdisjoint(model.parameters()):
        raise ValueError(
            f"shoal: the optimizer has none of the model's parameters, but {describe(trained[0])}"
        )
