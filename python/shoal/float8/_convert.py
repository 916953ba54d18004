"""convert()"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from shoal._compat.fsdp import may_have_been_gathered
from shoal._compat.modules import ConvertibleModule
from shoal.float8 import _gathered, _tensor_cores
from shoal.float8._linear import linear
from shoal.float8._recipes import RECIPES

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Report:
    """It describes the layers on the devices where they were when they were converted."""

    recipe: str
    converted: tuple[str, ...]
    #: The linear layers that were left as they are, with the reasons.
    skipped: dict[str, str]
    #: The converted layers that multiply their rounded operands in float32, with the reasons.
    emulated: dict[str, str]
    #: The converted layers that FSDP2 has sharded already, and gathers in float8.
    gathered: tuple[str, ...]

    @property
    def arithmetic(self) -> Literal["native", "emulated", "mixed"]:
        if len(self.emulated) == len(self.converted):
            return "emulated"
        return "mixed" if self.emulated else "native"

    def __str__(self) -> str:
        total = len(self.converted) + len(self.skipped)
        lines = [
            f"float8, {self.recipe}: converted {len(self.converted)} of {total} linear layers; "
            f"the arithmetic is {self.arithmetic}"
        ]
        for name in self.converted:
            how = f"emulated, since {self.emulated[name]}" if name in self.emulated else "native"
            gathered = "; gathered in float8" * (name in self.gathered)
            lines.append(f"  {name or 'the model'}: converted; {how}{gathered}")
        lines += (f"  {name or 'the model'}: {reason}" for name, reason in self.skipped.items())
        return "\n".join(lines)


class _Float8Layer(ConvertibleModule):
    weight: torch.Tensor
    bias: torch.Tensor | None
    float8_recipe: str
    float8_gather: bool = False
    _original: type[nn.Module]
    _is_transposed: bool

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight.T if self._is_transposed else self.weight
        return linear(input, weight, self.bias, self.float8_recipe)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 sets the weight when it shards it, and whenever it has gathered or freed it."""
        if name == "weight" and self.float8_gather:
            _gathered.mark(value, True)
        super().__setattr__(name, value)

    def _on_convert(self, *arguments: Any, **options: Any) -> Any:
        """Such as to_empty(), which makes new shards."""
        super()._on_convert(*arguments, **options)
        _gathered.mark(self.weight, self.float8_gather)
        return self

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
    return None


def _choose_gathers(model: nn.Module, layers: dict[str, Any], is_wanted: bool) -> dict[str, bool]:
    # Another user of a weight, such as a tied embedding, must not get it rounded.
    users = Counter(id(it) for _, it in model.named_parameters(remove_duplicate=False))
    is_fixed = any(map(_gathered.is_shard, model.parameters())) and may_have_been_gathered(model)
    if not is_fixed:
        return {name: is_wanted and users[id(it.weight)] == 1 for name, it in layers.items()}
    gathers = {name: _gathered.is_marked(it.weight) for name, it in layers.items()}
    if any(gathers.values()) and not is_wanted:
        raise ValueError(
            "shoal: FSDP2 already gathers this model's weights for the tensorwise recipe. Convert "
            "the whole model before its first forward."
        )
    return gathers


def convert(
    model: nn.Module,
    recipe: str = "tensorwise",
    filter: Callable[[nn.Module, str], bool] | None = None,
    *,
    float8_gather: bool = True,
) -> Report:
    """Makes the model's Linear and Conv1D layers train in float8, in place.

    recipe: "tensorwise", "rowwise" or "rowwise_with_gw_hp", as in torchao.
    filter: is given each layer and its name, and says whether to convert it.
    float8_gather: whether FSDP2 all-gathers the tensorwise recipe's weights in float8.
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
    gathers = _choose_gathers(model, chosen, float8_gather and recipe == "tensorwise")
    for name, layer in chosen.items():
        if not isinstance(layer, _Float8Layer):
            layer.__class__ = _float8_class(layer.__class__)
        layer.float8_recipe, layer.float8_gather = recipe, gathers[name]
        _gathered.mark(layer.weight, gathers[name])
    emulated = {
        name: why for name, it in chosen.items() if (why := _tensor_cores.obstacle(it.weight))
    }
    gathered = tuple(name for name, it in chosen.items() if _gathered.is_marked(it.weight))
    return Report(recipe, tuple(chosen), skipped, emulated, gathered)
