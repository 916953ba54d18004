"""ZeRO stage 3 where ranks cannot share one copy of the weights: FSDP2 shards them."""

import contextlib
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
from shoal.engine._outputs import before_backward
from shoal.engine._ranks import Ranks
from shoal.engine._split_tensors import as_split, hand_over

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

# The parameter in each place, which is a module and the name of one of its attributes.
_Slots = dict[tuple[nn.Module, str], torch.Tensor]


class SplitModel:
    """Shards a model's parameters, which must be the same on all ranks. Collective.

    Those in `kept_whole` are left out, and so are scalars. Outside forward and backward, the model
    always shows the shards, which are what lasts: an edit of gathered weights would be dropped.
    """

    def __init__(
        self, model: nn.Module, config: Config, ranks: Ranks, kept_whole: set[torch.Tensor]
    ) -> None:
        self._group = ranks.group
        self._all_gather, self._reduce_scatter = fsdp.default_collectives()
        if config[FLOAT8_WEIGHTS] and ranks.device.type == "cpu":
            self._all_gather = float8.all_gather
        if config[FLOAT8_GRADIENTS] and ranks.device.type == "cpu":
            # With no error feedback, which would take memory for the whole model on each node.
            self._reduce_scatter = float8.reduce_scatter
        self._units: dict[str, Any] = {**dict(_blocks(model)), "the model": model}
        #: What has taken the place of each of the model's parameters.
        self.replacements: dict[torch.Tensor, torch.Tensor] = {}

        mesh = DeviceMesh.from_group(ranks.device_group, ranks.device.type)
        ignored = {it for it in model.parameters() if it.dim() == 0 or it in kept_whole}
        for tensor in (*ignored, *model.buffers()):
            move(tensor, ranks.device)
        self._shards: _Slots = {}
        for number, unit in enumerate(self._units.values()):
            slots = {
                slot: parameter
                for slot, parameter in _slots_of(unit).items()
                if not isinstance(parameter, DTensor) and parameter not in ignored
            }
            places = {parameter: slot for slot, parameter in slots.items()}
            for parameter in places:
                parameter.data = parameter.data.contiguous()
                move(parameter, ranks.device)
            fully_shard(unit, mesh=mesh, ignored_params=ignored)
            for parameter, slot in places.items():
                self.replacements[parameter] = as_split(getattr(*slot))
                hand_over(parameter, self.replacements[parameter])
            shards = {slot: self.replacements[parameter] for slot, parameter in slots.items()}
            self._shards |= shards
            self._configure(unit, number)

        # FSDP2 keeps the last unit, which is the model itself, gathered from forward to backward.
        self._outer_shards = shards
        self._outer_whole: _Slots = {}
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        model.register_forward_hook(self._after_forward)

    def _configure(self, unit: Any, number: int) -> None:
        check = functools.partial(self._agree_on, number)
        unit.set_custom_all_gather(_Collective(check, self._all_gather))
        unit.set_custom_reduce_scatter(_Collective(check, self._reduce_scatter))
        # Ranks may use different parameters, and must still reduce the same ones.
        fsdp.reduce_all_gradients(unit)

    def _before_forward(self, model: Any, _: object) -> None:
        if self._outer_whole:  # No backward has followed the last call, but an edit may have.
            self._outer_whole = {}
            model.reshard()

    def _after_forward(self, model: Any, _: object, output: object) -> None:
        if not torch.is_grad_enabled():
            model.reshard()
            return
        self._outer_whole = _place(self._outer_shards)
        before_backward(output, self._before_backward)

    def _before_backward(self) -> None:
        """Activation checkpointing may run a part of forward again."""
        _place(self._outer_whole)
        self._outer_whole = {}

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
        self._outer_whole = {}
        for unit in self._units.values():
            unit.reshard()

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """Leaves what is gathered as it is, so a signal's handler may use it during forward."""
        before = _place(self._shards)
        try:
            with fsdp.seeming_sharded(self._units.values()):
                yield
        finally:
            _place(before)


def _slots_of(model: nn.Module) -> _Slots:
    return {
        (module, name): parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    }


def _place(parameters: _Slots) -> _Slots:
    """Returns what the slots held before."""
    before = {slot: getattr(*slot) for slot in parameters}
    for (module, name), parameter in parameters.items():
        setattr(module, name, parameter)
    return before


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
