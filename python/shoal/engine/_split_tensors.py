"""Lets a script edit a parameter that FSDP2 has sharded, as it would edit a whole one.

A plain DTensor drops an assignment to `.data`, refuses whole tensors as operands, and gives a copy
for an index into its sharded dimension, so that an edit of the result is lost.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from shoal._compat.tensors import local_part, no_subclass_functions, tree_map_only, version_of

_EDITS = """copy_ add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_ masked_fill_ clamp_ __iadd__ __isub__
    __imul__ __itruediv__"""
_SELECTIONS = "__getitem__ narrow select split chunk unbind diagonal"


class SplitTensor(DTensor):
    """A parameter sharded in its first dimension, or a detached alias of one.

    Selecting from it is collective, as it is for any DTensor.
    """

    __slots__ = ()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise RuntimeError(
                f"shoal: a sharded parameter of {self.dtype}{list(self.shape)} cannot become "
                f"{value.dtype}{list(value.shape)}. Change it before initialize()."
            )
        self.detach().copy_(value.detach())

    def detach(self) -> torch.Tensor:
        return as_split(super().detach())

    def __setitem__(self, index: Any, value: Any) -> None:
        whole = tree_map_only(DTensor, DTensor.full_tensor, (index, value))
        _Gathered.of(self)[whole[0]] = whole[1]

    def as_plain(self) -> torch.Tensor:
        """Copies and files hold torch's own class, which loads without Shoal."""
        plain = super().detach()
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.as_plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_plain().__reduce_ex__(protocol)

    def shard_like(self, operand: torch.Tensor) -> torch.Tensor:
        if isinstance(operand, DTensor) or not operand.dim():
            return operand
        whole = operand.detach().to(self.device).expand(self.shape)
        return distribute_tensor(whole, self.device_mesh, self.placements, src_data_rank=None)


def as_split(tensor: torch.Tensor) -> torch.Tensor:
    tensor.__class__ = SplitTensor
    return tensor


def _editing(name: str) -> Callable[..., Any]:
    def method(self: SplitTensor, *arguments: Any, **named: Any) -> Any:
        arguments, named = tree_map_only(torch.Tensor, self.shard_like, (arguments, named))
        return getattr(DTensor, name)(self, *arguments, **named)

    return method


def _selecting(name: str) -> Callable[..., Any]:
    def method(self: SplitTensor, *arguments: Any, **named: Any) -> Any:
        if self.requires_grad and torch.is_grad_enabled():  # Then torch allows no edit.
            return getattr(DTensor, name)(self, *arguments, **named)
        arguments, named = tree_map_only(DTensor, DTensor.full_tensor, (arguments, named))
        return getattr(_Gathered.of(self), name)(*arguments, **named)

    return method


for _names, _wrap in (_EDITS, _editing), (_SELECTIONS, _selecting):
    for _name in _names.split():
        setattr(SplitTensor, _name, _wrap(_name))


class _Source:
    """A sharded tensor, and the whole copy that has been gathered from it."""

    def __init__(self, split: SplitTensor) -> None:
        self._split = split
        self._version = version_of(split)
        with torch.no_grad():
            self.whole = split.full_tensor()
        self.shard = local_part(split).detach()
        # Every rank but the last few has this many rows.
        rows = -(-len(self.whole) // split.device_mesh.size())
        start = rows * split.device_mesh.get_local_rank()
        self.own_rows = self.whole[start : start + len(self.shard)]

    def refresh(self) -> None:
        if version_of(self._split) != self._version:
            raise RuntimeError(
                "shoal: this is a part of a sharded parameter that has changed since. Index the "
                "parameter again, or clone() the part to keep its values."
            )
        self.own_rows.copy_(self.shard)


class _Gathered(torch.Tensor):
    """A view of a gathered parameter. After each operation on it, a rank stores its own rows."""

    source: _Source

    @classmethod
    def of(cls, split: SplitTensor) -> torch.Tensor:
        source = _Source(split)
        return cls._viewing(source.whole, [source])

    @classmethod
    def _viewing(cls, tensor: torch.Tensor, sources: list[_Source]) -> torch.Tensor:
        for source in sources if type(tensor) is torch.Tensor and not tensor.is_sparse else ():
            if tensor.untyped_storage() is source.whole.untyped_storage():
                view = tensor.as_subclass(cls)
                view.source = source
                return view
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        sources: list[_Source] = []
        tree_map_only(cls, lambda view: sources.append(view.source), (args, kwargs))
        for source in sources:
            source.refresh()
        with no_subclass_functions():
            result = func(*args, **(kwargs or {}))
        # Only the first operand can be written to, and it goes last in case they overlap.
        for source in reversed(sources):
            source.shard.copy_(source.own_rows)
        return tree_map_only(torch.Tensor, lambda it: cls._viewing(it, sources), result)


class Replaced(nn.Parameter):
    """What a parameter from before initialize() becomes: every use of it goes to its successor."""

    successor: torch.Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_method = bool(args) and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, lambda old: old.successor, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and func.__self__.__name__ == "data":
            func = getattr(SplitTensor.data, name)
        elif is_method and name in vars(SplitTensor):
            func = getattr(SplitTensor, name)
        return func(*args, **kwargs)


def hand_over(old: torch.Tensor, successor: torch.Tensor) -> None:
    old.data = old.new_empty(0)
    old.__class__ = Replaced
    vars(old)["successor"] = successor
