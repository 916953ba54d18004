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
from shoal._compat.tensors import backward_call
from shoal._native import native
from shoal.optim import _registry, _strays
from shoal.optim._averager import Averager
from shoal.optim._eager import never_compiled
from shoal.optim._living import living_modules
from shoal.optim._parameters import is_plain

_in_use: weakref.WeakSet["RestOfModel"] = weakref.WeakSet()


class RestOfModel:
    """Its methods are collective, and need the native optimizer's groups to be idle."""

    def __init__(self, optimizer: Any, group: dist.ProcessGroup) -> None:
        # A rank whose backward call reaches none of the optimizer's parameters takes part too.
        self.averager = Averager(group, watch_backward=lambda: optimizer.watch_backward())
        self._numbers: Mapping[torch.Tensor, int] = {}
        self._native, self._group = optimizer, group
        self._known: set[torch.Tensor] = set()
        self._slots: dict[tuple[nn.Module, str], None] = {}
        self._last_call = -1
        self._all_go_on = True  # No rank is known to have made its last backward call.

    def knows(self, parameter: torch.Tensor) -> bool:
        return parameter in self._known

    def find(self, numbers: Mapping[torch.Tensor, int]) -> None:
        """Gives rank 0's values to the model of these parameters, which are the optimizer's."""
        self._take_over(numbers)
        others: dict[torch.Tensor, None] = {}
        for root in self._common_roots(numbers):
            _strays.watch(root, self._group)
            ignored = modules.ignored_by_ddp(root)
            for name, parameter in root.named_parameters():
                is_new = parameter not in self._known and name not in ignored
                if is_new and is_plain(parameter) and parameter not in numbers:
                    others[parameter] = None
                self._known.add(parameter)
            for prefix, module in root.named_modules():
                for name in modules.buffer_names(module):
                    if f"{prefix}.{name}".lstrip(".") not in ignored:
                        self._slots[module, name] = None
        self._known.update(numbers)
        unheld = [parameter for parameter in others if not _registry.is_held(parameter)]
        self._unify([*unheld, *(getattr(*slot, None) for slot in self._slots)], joins=False)
        self.averager.add(others)

    @never_compiled
    def after_backward(self) -> None:
        """DistributedDataParallel shares the buffers before each forward call."""
        call = backward_call()
        # The model's older optimizers have had their turn.
        older = [
            it for it in _in_use if it._last_call == call and any(map(it.knows, self._numbers))
        ]
        self._last_call = call
        self._all_go_on = all(it._all_go_on for it in older) & self.averager.after_backward()
        slots = [slot for slot in self._slots if not any(slot in it._slots for it in older)]
        if slots and self._all_go_on:
            self._all_go_on = self._native.meet_to_share_buffers()
            if self._all_go_on:
                self._unify([getattr(*slot, None) for slot in slots])

    def after_step(self) -> None:
        self._unify([getattr(*slot, None) for slot in self._slots])

    def _take_over(self, numbers: Mapping[torch.Tensor, int]) -> None:
        """An optimizer that has lost all its parameters to this one leaves the model to it."""
        for older in list(_in_use):
            if older is not self and older._numbers.keys() <= numbers.keys():
                older.averager.clear()
                older._slots = {}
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
    def _unify(self, tensors: Sequence[Any], joins: bool = True) -> None:
        """Sends rank 0's. One whose shape differs between ranks is evidently each rank's own.

        With `joins`, those of a device go in one call.
        """
        if not tensors:
            return
        forms = [(it.shape, it.dtype, it.device.type) if is_plain(it) else None for it in tensors]
        # A digest on a device would have to be waited for.
        digests = [
            form and it.is_cpu and native.digest_of(it)
            for it, form in zip(tensors, forms, strict=True)
        ]
        columns = zip(*self._share(list(zip(forms, digests, strict=True))), strict=True)
        batches = defaultdict(list)
        for number, (tensor, form, column) in enumerate(zip(tensors, forms, columns, strict=True)):
            is_alike = form is not None and all(theirs == form for theirs, _ in column)
            if is_alike and tensor.numel() and (not tensor.is_cpu or len(set(column)) > 1):
                batches[(tensor.device, tensor.dtype) if joins else number].append(tensor)
        for batch in batches.values():
            self._broadcast(batch)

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
            yield f"{name} {numbers.get(parameter)} {is_plain(parameter)}"

    return xxhash.xxh3_64_intdigest("\n".join(lines()).encode())
