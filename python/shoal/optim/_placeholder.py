"""What stands in a parameter's .grad while the gradient itself is sharded over the ranks.

bindings/torch/optim/gradient_link.h has the rules. This sorts torch's operators into those that
the shards can do, and those that need the whole gradient's values.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from shoal._compat import tensors
from shoal._native import native

aten = torch.ops.aten
_gradient = native.placeholder
_CLAMPS = (aten.clamp_, aten.clamp_min_, aten.clamp_max_, aten.clip_)


def _on_values(name: str) -> Callable[..., Any]:
    """For a method that reads a tensor's memory without an operator."""

    def method(self: "ShardedGradient", *args: Any, **kwargs: Any) -> Any:
        return getattr(_gradient.values(self), name)(*args, **kwargs)

    return method


class ShardedGradient(torch.Tensor):
    __torch_function__ = tensors.no_torch_function

    def __new__(cls, like: torch.Tensor) -> "ShardedGradient":
        with torch.inference_mode(False):
            return tensors.make_wrapper_subclass(
                cls, like.shape, strides=like.stride(), dtype=like.dtype, device=like.device
            )

    __dlpack__ = _on_values("__dlpack__")
    __format__ = _on_values("__format__")
    __reduce_ex__ = _on_values("__reduce_ex__")
    __repr__ = _on_values("__repr__")  # type: ignore[assignment]
    data_ptr = _on_values("data_ptr")
    numpy = _on_values("numpy")
    tolist = _on_values("tolist")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        whole: torch.Tensor = copy.deepcopy(_gradient.values(self), memo)
        return whole

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `grad.data *= 2` and Module.to() assign a gradient to itself.
        if not _gradient.is_alias(self, value):
            _gradient.replace(self, _unwrapped(value).detach())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operator, kwargs = func.overloadpacket, kwargs or {}
        if each := tensors.FOREACH_OPERATORS.get(operator):
            columns = (arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args)
            results = [each(*row, **kwargs) for row in zip(*columns, strict=True)]
            return results if each is aten.linalg_vector_norm else None
        if operator is tensors.unscale_:
            return _unscale(*args)
        result = _without_values(operator, *args, **kwargs) if args else None
        return _with_values(func, args, kwargs) if result is None else result


def _without_values(operator: Any, self: Any, /, *rest: Any, **kwargs: Any) -> torch.Tensor | None:
    if not isinstance(self, ShardedGradient):
        return None
    if operator in (aten.detach, aten.alias):
        alias = ShardedGradient(self)
        _gradient.make_alias(alias, self)
        return alias
    if operator is aten.zero_:
        _gradient.zero(self)
        return self
    if operator in (aten.mul_, aten.div_) and _is_number(rest[0]) and not kwargs:
        is_number = not isinstance(rest[0], torch.Tensor)
        device = "cpu" if is_number else rest[0].device
        factor = torch.as_tensor(rest[0], dtype=torch.float64, device=device).reshape(())
        _gradient.scale(self, 1 / factor if operator is aten.div_ else factor, is_number)
        return self
    if operator is aten.linalg_vector_norm and len(rest) <= 1:
        norm = _gradient.norm(self, rest[0] if rest else 2)
        if norm is not None:
            return norm.to(kwargs.get("dtype") or self.dtype)  # type: ignore[no-any-return]
    if operator in _CLAMPS:
        _gradient.average(self)
    return None


def _with_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = tensors.tree_leaves(tensors.written_arguments(func, args, kwargs))
    edited = [tensor for tensor in written if isinstance(tensor, ShardedGradient)]
    if edited and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(
            f"shoal: {func} would change the shape of a sharded .grad. Use the form that returns a "
            "new tensor."
        )
    # A tensor from elsewhere, such as noise, need not be the same on all ranks.
    may_differ = torch.Tag.nondeterministic_seeded in func.tags or any(
        isinstance(it, torch.Tensor) and not isinstance(it, ShardedGradient) and it.numel() > 1
        for it in tensors.tree_leaves((args, kwargs))
    )
    args, kwargs = tensors.tree_map_only(ShardedGradient, _gradient.values, (args, kwargs))
    for gradient in edited:
        _gradient.mark_edited(gradient, may_differ)
    return func(*args, **kwargs)


def _unscale(gradients: list[torch.Tensor], found: torch.Tensor, inverse: torch.Tensor) -> None:
    for gradient in gradients:
        if gradient.numel():
            largest = torch.linalg.vector_norm(gradient, math.inf)
            found.masked_fill_(~largest.isfinite(), 1)
            gradient.mul_(inverse)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return _gradient.values(tensor) if isinstance(tensor, ShardedGradient) else tensor


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not isinstance(value, ShardedGradient)
    return isinstance(value, int | float)
