"""Reads a rank's slices, and puts them in the model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shoal._compat.modules import kept_in_float32
from shoal._native import native
from shoal.inference._layers import SplitEmbedding, SplitLayer, SplitLinear
from shoal.inference._on_device import DeviceExecutor, Part
from shoal.inference._plan import Cut, Plan
from shoal.inference._ranks import Ranks
from shoal.inference._sources import Weights
from shoal.inference.formats import DTYPES


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Parts:
    """Everything is read before the model is changed, so a failure leaves the model as it was."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        source: Weights,
        ranks: Ranks,
        device: torch.device,
        dtype: torch.dtype,
        weights: str | None,
    ) -> None:
        self._model, self._plan, self._source, self._ranks = model, plan, source, ranks
        self._device, self._dtype, self._weights = device, dtype, weights
        self._is_on_cpu = device.type == "cpu"
        self._executor = ranks.executor if self._is_on_cpu else DeviceExecutor(device, ranks.group)
        self._matrices: dict[tuple[object, ...], Any] = {}
        modules = dict(model.named_modules())
        self._multiplied = {
            modules[name].weight for name in plan.cuts if type(modules[name]) is not nn.Embedding
        }
        # In the order of use, so that the weights lie in that order.
        self._layers = {
            module: self._layer(name, module, plan.cuts[name])
            for name, module in modules.items()
            if name in plan.cuts
        }
        self._tensors: dict[torch.Tensor, torch.Tensor] = {}
        for name, _, _, tensor in self._other_tensors():
            if tensor not in self._tensors:
                self._tensors[tensor] = self._whole(name, tensor)

    def install(self) -> None:
        for _, module, key, tensor in list(self._other_tensors()):
            setattr(module, key, self._tensors[tensor])
        for name, module in list(self._model.named_modules(remove_duplicate=False)):
            if name and module in self._layers:
                self._model.set_submodule(name, self._layers[module])
        for module, key, value in self._plan.attributes:
            setattr(module, key, value)
        self._model.eval()

    def _other_tensors(self) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
        for prefix, module in self._model.named_modules():
            if module not in self._layers:
                for named in (module.named_parameters, module.named_buffers):
                    for key, tensor in named(recurse=False, remove_duplicate=False):
                        yield f"{prefix}.{key}".removeprefix("."), module, key, tensor

    def _dtype_of(self, name: str) -> torch.dtype:
        kept = kept_in_float32(self._model, self._dtype)
        return torch.float32 if any(f".{it}." in f".{name}." for it in kept) else self._dtype

    def _whole(self, name: str, old: torch.Tensor) -> torch.Tensor:
        if name not in self._source:  # A buffer that the model computed.
            return old if old.is_meta else old.to(self._device)
        tensor = self._source[name]()
        is_own = not old.is_meta and tensor.data_ptr() == old.data_ptr()
        if columns := self._plan.head_columns.get(name):
            tensor = tensor[:, columns.start : columns.stop].contiguous()
        dtype = self._dtype_of(name) if old.is_floating_point() else old.dtype
        tensor = tensor.to(self._device, dtype, copy=not is_own)
        return nn.Parameter(tensor, False) if isinstance(old, nn.Parameter) else tensor

    def _layer(self, name: str, module: Any, cut: Cut) -> SplitLayer:
        dtype = self._dtype_of(name)
        weights = (module.weight in self._multiplied and self._weights) or name_of(dtype)
        if weights == "float8" and cut.is_vocabulary:
            # Its errors reach the logits undiluted, and int8 has a fifth of them in as many bytes.
            weights = "int8"
        key = (id(module.weight), type(module) is Conv1D, cut, weights)
        if key not in self._matrices:
            self._matrices[key] = self._matrix(name, module, cut, weights)
        bias = None
        if getattr(module, "bias", None) is not None and (
            cut.join != "sum" or not self._ranks.rank
        ):
            bias = _rows(self._source[f"{name}.bias"](), cut)
            wide = torch.float32 if self._is_on_cpu else dtype
            bias = bias.to(self._device, wide, copy=True).contiguous()
        if self._is_on_cpu:
            join = getattr(native.inference.Join, cut.join)
            part = native.inference.Linear(self._matrices[key], bias, join, cut.starts)
        else:
            part = Part(self._matrices[key], bias, cut, dtype)
        kind = SplitEmbedding if type(module) is nn.Embedding else SplitLinear
        return kind(self._executor, part, cut, weights, dtype, self._device)

    def _matrix(self, name: str, module: nn.Module, cut: Cut, weights: str) -> Any:
        whole = self._source[f"{name}.weight"]()
        mine = _rows(whole.t() if type(module) is Conv1D else whole, cut)
        mine = mine[:, cut.inputs.start : cut.inputs.stop]
        if cut.is_spare:
            mine = torch.zeros_like(mine)
        if mine.dtype == torch.float64:
            mine = mine.float()
        if name_of(mine.dtype) not in DTYPES:
            raise ValueError(f'shoal: "{name}.weight" is {mine.dtype}; give unquantised weights')
        try:
            if not self._is_on_cpu:
                return self._executor.pack(mine, weights)
            return self._executor.pack(mine.cpu(), getattr(native.inference.WeightType, weights))
        except ValueError as error:
            raise ValueError(f'{error}: "{name}.weight"') from None


def _rows(tensor: torch.Tensor, cut: Cut) -> torch.Tensor:
    runs = [tensor[run.start : run.stop] for run in cut.outputs]
    return runs[0] if len(runs) == 1 else torch.cat(runs)
