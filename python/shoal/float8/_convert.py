"""convert()"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from shoal.float8._linear import RECIPES, linear

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Report:
    recipe: str
    #: "emulated" is float32 arithmetic on operands that were rounded to float8.
    arithmetic: Literal["native", "emulated"]
    converted: tuple[str, ...]
    #: The linear layers that were left as they are, with the reasons.
    skipped: dict[str, str]

    def __str__(self) -> str:
        total = len(self.converted) + len(self.skipped)
        lines = [
            f"float8, {self.recipe}: converted {len(self.converted)} of {total} linear layers; "
            f"the arithmetic is {self.arithmetic}"
        ]
        lines += (f"  {name or 'the model'}: converted" for name in self.converted)
        lines += (f"  {name or 'the model'}: {reason}" for name, reason in self.skipped.items())
        return "\n".join(lines)


class _Float8Layer(nn.Module):
    weight: torch.Tensor
    bias: torch.Tensor | None
    float8_recipe: str
    _original: type[nn.Module]
    _is_transposed: bool

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight.T if self._is_transposed else self.weight
        return linear(input, weight, self.bias, self.float8_recipe)

    def __repr__(self) -> str:
        return f"{super().__repr__()} [float8 {self.float8_recipe}]"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()  # type: ignore[no-untyped-call]


def _is_conv1d(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _base_of(layer: nn.Module) -> type[nn.Module] | None:
    return next((k for k in type(layer).__mro__ if k is nn.Linear or _is_conv1d(k)), None)


@functools.cache
def _float8_class(original: type) -> type[nn.Module]:
    """A layer keeps its identity, and with it its hooks, its ties and what isinstance() says."""
    members = {"_original": original, "_is_transposed": not issubclass(original, nn.Linear)}
    return type(f"Float8{original.__name__}", (_Float8Layer, original), members)


def _blank(original: Any) -> nn.Module:
    return object.__new__(_float8_class(original))


def _obstacle(layer: Any, base: type[nn.Module], parent: nn.Module | None) -> str | None:
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention uses its weight without calling it"
    if "forward" in vars(layer) or type(layer).forward not in (base.forward, _Float8Layer.forward):
        return "it has a forward() of its own"
    if nn.parameter.is_lazy(layer.weight):
        return "it is not initialised yet"
    if nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    if layer.weight.dtype not in _DTYPES:
        return f"its weight is {layer.weight.dtype}"
    if layer.weight.device.type not in ("cpu", "meta"):
        return f"its weight is on {layer.weight.device}"
    return None


def convert(
    model: nn.Module,
    recipe: str = "tensorwise",
    filter: Callable[[nn.Module, str], bool] | None = None,
) -> Report:
    """Makes the model's Linear and Conv1D layers train in float8, in place.

    recipe: "tensorwise", "rowwise" or "rowwise_with_gw_hp", as in torchao.
    filter: is given each layer and its name, and says whether to convert it.
    """
    if recipe not in RECIPES:
        raise ValueError(f"shoal: recipe is {recipe!r}, not one of {', '.join(RECIPES)}")
    chosen: dict[str, Any] = {}
    skipped = {}
    for name, layer in model.named_modules():
        if (base := _base_of(layer)) is None:
            continue
        parent = model.get_submodule(name.rpartition(".")[0]) if name else None
        if filter is not None and not filter(layer, name):
            skipped[name] = "the filter left it out"
        elif obstacle := _obstacle(layer, base, parent):
            skipped[name] = obstacle
        else:
            chosen[name] = layer
    for layer in chosen.values():
        if not isinstance(layer, _Float8Layer):
            layer.__class__ = _float8_class(layer.__class__)
        layer.float8_recipe = recipe
    return Report(recipe, "emulated", tuple(chosen), skipped)
