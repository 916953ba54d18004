"""Keeps the rest of the model the same on all ranks, as DistributedDataParallel would.

The model is the outermost modules that have the optimizer's parameters, and that all ranks have.
"""

import pickle
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from shoal._compat import modules
from shoal._compat.groups import has_backend
from shoal._native import native
from shoal.optim import _registry
from shoal.optim._averager import Averager
from shoal.optim._living import living_modules

_in_use: weakref.WeakSet["RestOfModel"] = weakref.WeakSet()


class RestOfModel:
    """Its methods are collective, and need the native optimizer's groups to be idle."""

    def __init__(self, optimizer: Any, group: dist.ProcessGroup) -> None:
        # A rank whose backward call reaches none of the optimizer's parameters takes part too.
        self.averager = Averager(group, watch_backward=lambda: optimizer.watch_backward())
        self._numbers: Mapping[torch.Tensor, int] = {}
        self._native, self._group = optimizer, group
        self._known: set[torch.Tensor] = set()
        self._buffers: dict[tuple[nn.Module, str], None] = {}
        # Those that the next forward call may read and change, unlike BatchNorm's.
        self._live_buffers: list[tuple[nn.Module, str]] = []
        self._shares_after_backward = False

    def knows(self, parameter: torch.Tensor) -> bool:
        return parameter in self._known

    def find(self, numbers: Mapping[torch.Tensor, int]) -> None:
        """Gives rank 0's values to the model of these parameters, which are the optimizer's."""
        self._take_over(numbers)
        others: dict[torch.Tensor, None] = {}
        for root in self._common_roots(numbers):
            ignored = modules.ignored_by_ddp(root)
            for name, parameter in root.named_parameters():
                is_new = parameter not in self._known and name not in ignored
                if is_new and _is_plain(parameter) and not _registry.is_held(parameter):
                    others[parameter] = None
                self._known.add(parameter)
            for prefix, module in root.named_modules():
                for name in modules.buffer_names(module):
                    if f"{prefix}.{name}".lstrip(".") not in ignored:
                        self._buffers[module, name] = None
        self._known.update(numbers)
        self._live_buffers = [
            it for it in self._buffers if not modules.has_running_statistics(it[0])
        ]
        self._shares_after_backward = any(
            name in modules.persistent_buffers(module) for module, name in self._live_buffers
        )
        self._unify([*others, *(getattr(*slot, None) for slot in self._buffers)], joins=False)
        self.averager.add(others)

    def after_backward(self) -> None:
        """DistributedDataParallel shares the buffers before each forward call."""
        all_go_on = self.averager.after_backward()
        if all_go_on and self._shares_after_backward and self._native.meet_to_share_buffers():
            self._unify([getattr(*slot, None) for slot in self._live_buffers])

    def after_step(self) -> None:
        if self._buffers:
            differing = self._unify([getattr(*slot, None) for slot in self._buffers])
            slots = {
                slot for slot, differs in zip(self._buffers, differing, strict=True) if differs
            }
            self._shares_after_backward |= any(
                getattr(*slot).is_cpu for slot in slots.intersection(self._live_buffers)
            )

    def _take_over(self, numbers: Mapping[torch.Tensor, int]) -> None:
        """An optimizer that has lost all its parameters to this one leaves the model to it."""
        for older in list(_in_use):
            if older is not self and older._numbers.keys() <= numbers.keys():
                older.averager.clear()
                older._shares_after_backward = False
                _in_use.remove(older)
        self._numbers = numbers
        _in_use.add(self)

    def _share(self, value: Any) -> list[Any]:
        return list(map(pickle.loads, self._native.all_gather(pickle.dumps(value))))

    def _common_roots(self, numbers: Mapping[torch.Tensor, int]) -> list[nn.Module]:
        found = _holders(living_modules(), numbers) or _holders(
            living_modules(frozen_too=True), numbers
        )
        mine = {_outline(module, numbers): module for module in found}
        common = sorted(set.intersection(*self._share(set(mine))))
        inner = {id(child) for key in common for child in list(mine[key].modules())[1:]}
        return [mine[key] for key in common if id(mine[key]) not in inner]

    @torch.no_grad()
    def _unify(self, tensors: Sequence[Any], joins: bool = True) -> list[bool]:
        """Returns which were sent. One whose shape differs between ranks is evidently each rank's.

        With `joins`, those of a device go in one call.
        """
        if not tensors:
            return []
        forms = [(it.shape, it.dtype, it.device.type) if _is_plain(it) else None for it in tensors]
        # A digest on a device would have to be waited for.
        digests = [
            form and it.is_cpu and native.digest_of(it)
            for it, form in zip(tensors, forms, strict=True)
        ]
        columns = zip(*self._share(list(zip(forms, digests, strict=True))), strict=True)
        differing = []
        for tensor, form, column in zip(tensors, forms, columns, strict=True):
            is_alike = form is not None and all(theirs == form for theirs, _ in column)
            differing.append(is_alike and (not tensor.is_cpu or len(set(column)) > 1))
        batches = defaultdict(list)
        for number, (tensor, differs) in enumerate(zip(tensors, differing, strict=True)):
            if differs and tensor.numel():
                batches[(tensor.device, tensor.dtype) if joins else number].append(tensor)
        for batch in batches.values():
            self._broadcast(batch)
        return differing

    def _broadcast(self, tensors: list[torch.Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        if flat.is_cpu or not has_backend(self._group, flat.device):
            flat = flat.cpu()
            self._native.broadcast(flat.view(torch.uint8))
        else:
            dist.broadcast(flat.view(torch.uint8), group=self._group, group_src=0)
        if self._group.rank() == 0:
            return
        # Through .data, so that a graph that has saved one of them can still run.
        for tensor, part in zip(tensors, flat.split([it.numel() for it in tensors]), strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(part.view(tensor.shape))


def _is_plain(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
    )


def _holders(among: list[nn.Module], numbers: Mapping[torch.Tensor, int]) -> list[nn.Module]:
    """The modules that have any of the parameters, at any depth."""
    parents = defaultdict(list)
    for module in among:
        for child in nn.Module.children(module):
            parents[id(child)].append(module)
    found = {}
    pending = [it for it in among if any(p in numbers for p in nn.Module.parameters(it, False))]
    while pending:
        if id(module := pending.pop()) not in found:
            found[id(module)] = module
            pending += parents[id(module)]
    return list(found.values())


def _outline(module: nn.Module, numbers: Mapping[torch.Tensor, int]) -> int:
    """The same for a module and its twins on the other ranks."""

    def lines() -> Iterator[str]:
        for prefix, inner in module.named_modules():
            yield f"{prefix} {modules.buffer_names(inner)}"
        for name, parameter in module.named_parameters():
            yield f"{name} {numbers.get(parameter)} {_is_plain(parameter)}"

    return xxhash.xxh3_64_intdigest("\n".join(lines()).encode())
