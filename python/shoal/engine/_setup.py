"""Gives a model the precision, the place and the optimizer that its config asks for."""

import contextlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shoal.optim
from shoal.checkpoint._folder import PathLike
from shoal.checkpoint._model import some
from shoal.engine import _optimizers, _precision
from shoal.engine._config import Config
from shoal.engine._pretrained import Pretrained, meta_tensors
from shoal.engine._ranks import Ranks
from shoal.engine._scripts_optimizer import Keys, connect
from shoal.engine._split_model import SplitModel, move
from shoal.engine._unsharded import UnshardedOptimizer, replace_parameters
from shoal.optim import _strays
from shoal.optim._averager import Averager
from shoal.optim._parameters import find_fault


class Setup:
    """Making one is collective, and leaves all ranks with rank 0's parameters and buffers."""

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
        #: The plain optimizer that `optimizer` was made from, which now stands for it.
        self.scripts_optimizer: torch.optim.Optimizer | None = None
        self._split: SplitModel | None = None
        self._frozen: shoal.optim.SGD | None = None
        self._shared: dict[torch.Tensor, None] = {}  # The parameters of `_frozen`.

        if weights is None and (lacking := list(meta_tensors(model))):
            raise ValueError(
                f"shoal: the model has {some(lacking)} on the meta device. Pass weights=, the path "
                "of its safetensors."
            )
        pretrained = None if weights is None else Pretrained(Path(weights), model, ranks)
        kept = _precision.cast(model, config, ranks, keep_values=pretrained is None)
        plain = _optimizers.torch_optimizer(
            config, client, model.parameters() if parameters is None else parameters
        )
        trained = _optimizers.parameters_of(plain) if plain else []
        if trained and set(trained).isdisjoint(model.parameters()):
            raise ValueError("shoal: the optimizer has none of the model's parameters")

        is_stage_3 = config["zero_optimization.stage"] == 3 and ranks.size > 1
        if is_stage_3 and (ranks.span_nodes or ranks.device.type != "cpu"):
            own = dict.fromkeys(model.parameters())
            self._broadcast([*([] if pretrained else own), *(p for p in trained if p not in own)])
            self._split = SplitModel(model, config, ranks, kept)
            if pretrained:
                pretrained.fill(parameters=True)
            if plain:
                replace_parameters(plain, self._split.replacements)
                trained = _optimizers.parameters_of(plain)
        else:
            if pretrained:
                pretrained.fill(parameters=ranks.rank == 0)
            if ranks.device.type != "cpu":
                for parameter in model.parameters():
                    move(parameter, ranks.device)
                if plain:  # Its state follows.
                    replace_parameters(plain, {parameter: parameter for parameter in trained})
            model.to(ranks.device)

        self._broadcast(model.buffers())
        given = set(trained)
        #: The model's parameters that the optimizer does not have.
        self.others: dict[torch.Tensor, None] = {
            p: None for p in model.parameters() if p not in given
        }
        if not self._split:
            self._unify(list(self.others), share_frozen=is_stage_3)
        if plain:
            if reason := _optimizers.why_not_sharded(plain):
                self._broadcast([] if self._split else trained)
                self._tell_what_is_not_sharded(reason, config)
            self._tell_what_has_no_effect(reason, config)
            self.optimizer = _optimizers.distribute(plain, config, ranks)
            store = getattr(self.optimizer, "inner", self.optimizer)
            replacements = self._split.replacements if self._split else {}
            keys = partial(_state_keys, self.optimizer, replacements)
            connect(plain, self.optimizer, store, keys)
            self.scripts_optimizer = plain
            if ranks.size > 1:
                _strays.watch(model, ranks.group)

    def clip_with_others(self, config: Config) -> torch.Tensor | None:
        """At stage 0 in float32, DeepSpeed clips by the norm of all the model's gradients."""
        is_plain = config["zero_optimization.stage"] == 0 and config.dtype == torch.float32
        limit = config["gradient_clipping"] if is_plain and config.is_deepspeeds else 0
        others = [parameter for parameter in self.others if parameter.requires_grad]
        if not (limit and others and self.optimizer):
            return None
        if self._ranks.size > 1:
            averager = Averager(self._ranks.device_group)
            averager.add(others)
            averager.settle()
            averager.clear()
        return nn.utils.clip_grad_norm_([*self.optimizer._parameters, *others], limit)

    def _broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self._ranks.size > 1 else ():
            if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                continue
            own = tensor.detach()
            for dim in range(own.dim()):
                if own.stride(dim) == 0 and own.size(dim) > 1:  # expand() has repeated it.
                    own = own.narrow(dim, 0, 1)
            self._ranks.in_place(partial(dist.broadcast, group_src=0), own)

    def _unify(self, parameters: list[torch.Tensor], share_frozen: bool) -> None:
        frozen = dict.fromkeys(
            p for p in parameters if share_frozen and not p.requires_grad and not find_fault(p)
        )
        self._broadcast(parameter for parameter in parameters if parameter not in frozen)
        self._share(list(frozen))

    def _share(self, frozen: list[Any]) -> None:
        """This optimizer has no gradients, and is here to keep one copy of them for the node."""
        self._frozen, self._shared = None, dict.fromkeys(frozen)
        if frozen:
            group = self._ranks.group
            self._frozen = shoal.optim.SGD(
                frozen, lr=0, loss_scale=1, process_group=group, sync_model=False
            )

    def add_param_group(self, group: dict[str, Any]) -> list[torch.Tensor]:
        """Collective. Returns the parameters that have been added."""
        optimizer: Any = self.optimizer
        replacements = self._split.replacements if self._split else {}

        def current(item: Any) -> Any:
            if isinstance(item, tuple):  # With its name.
                return item[0], current(item[1])
            return replacements.get(item, item)

        given = group["params"]
        if not isinstance(given, set):  # Which torch refuses.
            group["params"] = list(map(current, [given] if torch.is_tensor(given) else given))
        is_unsharded = isinstance(optimizer, UnshardedOptimizer)
        # Torch's own check would compare them with master weights.
        if is_unsharded and not set(optimizer._parameters).isdisjoint(group["params"]):
            raise ValueError("shoal: some parameters appear in more than one parameter group")
        known = len(optimizer._parameters)
        type(optimizer).add_param_group(optimizer, group)
        added: list[torch.Tensor] = optimizer._parameters[known:]

        if is_unsharded:
            self._broadcast(p for p in added if p not in self.others and not isinstance(p, DTensor))
        for parameter in added:
            self.others.pop(parameter, None)
        if not self._shared.keys().isdisjoint(added):
            self._share([parameter for parameter in self._shared if parameter in self.others])
        return added

    def _tell_what_is_not_sharded(self, reason: str, config: Config) -> None:
        if self._split:
            effect = "torch updates the shards, and a checkpoint gathers the state on every rank"
        else:
            effect = "nothing is sharded: every rank keeps all weights, gradients and state"
        if config.asks_for_float8 and not (self._split and self._ranks.device.type == "cpu"):
            effect += ", and the zero_quantized keys have no effect"
        if self._ranks.size > 1:
            self._ranks.notice(f"{reason}, so {effect}")

    def _tell_what_has_no_effect(self, not_sharded: str | None, config: Config) -> None:
        is_on_cpus = self._ranks.device.type == "cpu"
        if config.asks_for_offload and (is_on_cpus or not_sharded):
            reason = "the model runs on CPUs" if is_on_cpus else not_sharded
            self._ranks.notice(f"{reason}, so offload_optimizer has no effect")
        uses_hosts_network = is_on_cpus or (config.asks_for_offload and not self._split)
        if config.asks_for_float8 and not not_sharded and not uses_hosts_network:
            self._ranks.notice("the zero_quantized keys have no effect between accelerators")

    @property
    def is_split(self) -> bool:
        return self._split is not None

    def release(self) -> None:
        """Afterwards the model's parameters are those that the optimizer has."""
        if self._split:
            self._split.release()

    def showing_shards(self) -> contextlib.AbstractContextManager[None]:
        """As after `release`, but a forward or backward call under way can go on afterwards."""
        return self._split.showing_shards() if self._split else contextlib.nullcontext()

    def share_frozen_weights(self) -> None:
        """Writing to them has given each rank a copy, which a step merges again."""
        if self._frozen:
            self._frozen.step()


def _state_keys(optimizer: _optimizers.Optimizer, replacements: Keys) -> Keys:
    """The state of a 16-bit weight may be under its master, and any under its shard."""
    masters = {}
    if isinstance(optimizer, UnshardedOptimizer):
        pairs = zip(optimizer._parameters, _optimizers.parameters_of(optimizer.inner), strict=True)
        masters = {weight: master for weight, master in pairs if master is not weight}
    return masters | {old: masters.get(new, new) for old, new in replacements.items()}
