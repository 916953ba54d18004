"""ZeRO stage 3 where ranks cannot share one copy of the weights: FSDP2 shards them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from shoal import float8
from shoal._compat import fsdp
from shoal._compat.tensors import can_assign_data
from shoal.engine._config import FLOAT8_GRADIENTS, FLOAT8_WEIGHTS, Config
from shoal.engine._ranks import Ranks

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class SplitModel:
    """Shards a model's parameters, which must be the same on all ranks. Collective."""

    def __init__(self, model: nn.Module, config: Config, ranks: Ranks) -> None:
        self._group = ranks.group
        self._all_gather, self._reduce_scatter = fsdp.default_collectives()
        if config[FLOAT8_WEIGHTS] and ranks.device.type == "cpu":
            self._all_gather = float8.all_gather
        if config[FLOAT8_GRADIENTS] and ranks.device.type == "cpu":
            # With no error feedback, which would take memory for the whole model on each node.
            self._reduce_scatter = float8.reduce_scatter
        self._units: dict[str, Any] = {**dict(_blocks(model)), "the model": model}
        #: Whether this rank has had a gradient since the last step, for those that can have one.
        self._is_used: dict[torch.Tensor, bool] = {}
        #: What has taken the place of each of the model's parameters.
        self.replacements: dict[torch.Tensor, torch.Tensor] = {}

        mesh = DeviceMesh.from_group(ranks.device_group, ranks.device.type)
        scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
        for parameter in scalars:
            move(parameter, ranks.device)
        for buffer in model.buffers():
            move(buffer, ranks.device)
        for number, unit in enumerate(self._units.values()):
            slots = {
                parameter: (module, name)
                for module in unit.modules()
                for name, parameter in module.named_parameters(recurse=False)
                if not isinstance(parameter, DTensor) and parameter not in scalars
            }
            for parameter in slots:
                parameter.data = parameter.data.contiguous()
                move(parameter, ranks.device)
            fully_shard(unit, mesh=mesh, ignored_params=scalars)
            for parameter, slot in slots.items():
                self.replacements[parameter] = getattr(*slot)
                parameter.data = parameter.new_empty(0)  # The script may still refer to it.
            self._configure(unit, number, {self.replacements[p]: slots[p] for p in slots})

    def _configure(
        self, unit: Any, number: int, slots: dict[torch.Tensor, tuple[nn.Module, str]]
    ) -> None:
        check = functools.partial(self._agree_on, number)
        unit.set_custom_all_gather(_Collective(check, self._all_gather))
        unit.set_custom_reduce_scatter(_Collective(check, self._reduce_scatter))
        # Ranks may use different parameters, and must still reduce the same ones.
        fsdp.reduce_all_gradients(unit)

        def watch_gradients(*_: object) -> None:
            """During forward the slots hold FSDP2's whole parameters, which it keeps for good."""
            for sharded, slot in slots.items():
                if sharded not in self._is_used and (whole := getattr(*slot)).requires_grad:
                    self._is_used[sharded] = False
                    whole.register_hook(lambda _, key=sharded: self._is_used.update({key: True}))

        unit.register_forward_pre_hook(watch_gradients)

    def _agree_on(self, number: int) -> None:
        """Blocks of equal size make equal calls, so the backend could not tell them apart."""
        bounds = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(bounds, dist.ReduceOp.MAX, self._group)
        last, first = map(abs, bounds.tolist())
        if first != last:
            names = list(self._units)
            raise RuntimeError(
                f'shoal: one rank is running "{names[first]}" and another "{names[last]}". With '
                "sharded weights all ranks must run the same blocks in the same order; use stage 2."
            )

    def release(self) -> None:
        """Drops the whole weights that a forward call with no backward has left."""
        for unit in self._units.values():
            unit.reshard()

    def prepare_step(self) -> None:
        """Takes away the zeros of parameters that no rank used, so that they stay as they are."""
        self.release()
        parameters = list(self.replacements.values())
        used = [self._is_used.get(parameter, True) for parameter in parameters]
        anywhere = torch.tensor(used, dtype=torch.bool, device="cpu")
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, self._group)
        for parameter, is_used in zip(parameters, anywhere.tolist(), strict=True):
            if not is_used:
                parameter.grad = None
        self._is_used = dict.fromkeys(self._is_used, False)


class _Collective:
    """What FSDP2 calls to gather a block's weights or to reduce its gradients."""

    def __init__(self, check: Callable[[], None], call: Callable[..., Any]) -> None:
        self._check, self._call = check, call

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return torch.empty(size, **options)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> Any:
        self._check()
        return self._call(output_tensor, input_tensor, **options)


def _uses(module: nn.Module) -> Counter[torch.Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """What is gathered at a time: the outermost items of containers that own their parameters."""
    everywhere = _uses(model)

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            is_item = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
            can_be_called = type(child).forward is not nn.Module.forward
            uses = _uses(child) if is_item and can_be_called else None
            if uses and all(everywhere[parameter] == count for parameter, count in uses.items()):
                yield prefix + name, child
            else:
                yield from search(child, f"{prefix}{name}.")

    return search(model, "")


def move(tensor: torch.Tensor, device: torch.device) -> None:
    """In place. For a plug-in's device, Module.to() makes new parameters, and so unties them."""
    moved = tensor.detach().to(device)
    tensor.grad = None
    if can_assign_data(tensor, moved):
        tensor.data = moved
        return
    other = moved.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU. Collective if the tensor is sharded."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()
