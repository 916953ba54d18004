"""What stands in a parameter's .grad while the gradient itself is sharded over the ranks."""

import math
import weakref
from typing import Any

import torch

from shoal._compat import tensors

_ALTERNATIVES = (
    "The gradient is sharded over the ranks, and .grad is a placeholder without values. It "
    "supports zero_(), mul_() and div_() by a number, its 2- and inf-norm, and clip_grad_norm_. "
    "For the whole norm read optimizer.grad_norm; to see or change a rank's values use "
    "parameter.register_hook()."
)

_SCALER = (
    "GradScaler cannot unscale sharded gradients. Give the optimizer loss_scale='dynamic', and "
    "call optimizer.backward(loss) and optimizer.step() in its place."
)


class ShardedGradient(torch.Tensor):
    _optimizer: "weakref.ref[Any]"
    _index: int

    __torch_function__ = tensors.no_torch_function

    def __new__(cls, like: torch.Tensor, optimizer: object, index: int) -> "ShardedGradient":
        self = tensors.make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=like.device
        )
        self._optimizer = weakref.ref(optimizer)
        self._index = index
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(size={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: object) -> Any:
        raise RuntimeError(f"shoal: this .grad cannot be saved or copied. {_ALTERNATIVES}")

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # Module.to() assigns a gradient to itself when there is nothing to convert.
        if not isinstance(value, ShardedGradient) or value._index != self._index:
            raise RuntimeError(f"shoal: assign to .grad, not to .grad.data. {_ALTERNATIVES}")

    def _native(self) -> Any:
        optimizer = self._optimizer()
        if optimizer is None:
            raise RuntimeError("shoal: this .grad belongs to an optimizer that no longer exists")
        return optimizer

    def _norm(self, order: float, dtype: torch.dtype | None) -> torch.Tensor:
        norm: torch.Tensor = self._native().gradient_norm(self._index, order == math.inf)
        return norm.to(dtype or self.dtype)

    def _scale(self, number: float | torch.Tensor, divides: bool) -> None:
        is_tensor = isinstance(number, torch.Tensor)
        device = number.device if isinstance(number, torch.Tensor) else "cpu"
        factor = torch.as_tensor(number, dtype=torch.float64, device=device).reshape(())
        factor = 1 / factor if divides else factor
        if is_tensor:
            self._native().scale_gradient_by(self._index, factor)
        else:
            self._native().scale_gradient(self._index, factor.item())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if each := tensors.FOREACH_OPERATORS.get(func.overloadpacket):
            columns = (arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args)
            results = [each(*row, **kwargs) for row in zip(*columns, strict=True)]
            return results if each is torch.ops.aten.linalg_vector_norm else None

        self, *rest = args
        if isinstance(self, cls):
            if name in ("detach", "alias"):
                return cls(self, self._native(), self._index)
            if name == "zero_":
                self._native().zero_gradient(self._index)
                return self
            if name in ("mul_", "div_") and _is_number(rest[0]) and not kwargs:
                self._scale(rest[0], divides=name == "div_")
                return self
            order = rest[0] if rest else 2
            if name == "linalg_vector_norm" and order in (2, math.inf) and len(rest) <= 1:
                return self._norm(order, kwargs.get("dtype"))
        advice = _SCALER if tensors.is_grad_scalers(func) else _ALTERNATIVES
        raise RuntimeError(f"shoal: {func} was called on a parameter's .grad. {advice}")


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not isinstance(value, ShardedGradient)
    return isinstance(value, int | float)
