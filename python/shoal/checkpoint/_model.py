"""A model's state_dict, under names that do not depend on how the model is wrapped."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._compat.modules import EXTRA_STATE_SUFFIX
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._files import digest_of
from shoal.checkpoint._index import DTYPES, Value
from shoal.checkpoint._layout import check_tensor, parts_of
from shoal.checkpoint._reader import Reader, Request
from shoal.checkpoint._values import decode, tensor_id_of

Models = nn.Module | Mapping[str, nn.Module]

# What torch.compile and activation checkpointing add to names.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_MOST_NAMES = 3


def as_module(model: Models) -> nn.Module:
    return model if isinstance(model, nn.Module) else nn.ModuleDict(model)


def _plain_names(model: nn.Module, keys: list[str]) -> list[str]:
    names = [_WRAPPER.sub("", key) for key in keys]
    for path, module in reversed(list(model.named_modules(remove_duplicate=False))):
        if isinstance(module, _DATA_PARALLEL):
            outer = _WRAPPER.sub("", f"{path}." if path else "")
            inner = outer + "module."
            names = [outer + n[len(inner) :] if n.startswith(inner) else n for n in names]
    return names


def some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(f'"{name}"' for name in names[:_MOST_NAMES]) + more


def describe_tensor(dtype: torch.dtype, shape: list[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{shape}"


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state_dict = model.state_dict(keep_vars=True)
        keys = list(self._state_dict)
        self._keys = dict(zip(_plain_names(model, keys), keys, strict=True))
        self.values = {name: self._state_dict[key] for name, key in self._keys.items()}
        #: Parameters and buffers. The other values are modules' extra state.
        self.tensors = {
            name: value
            for name, value in self.values.items()
            if isinstance(value, torch.Tensor) and not name.endswith(EXTRA_STATE_SUFFIX)
        }
        #: Each tensor's first name. A tied one has others too.
        self.names: dict[torch.Tensor, str] = {}
        for name, tensor in self.tensors.items():
            check_tensor(tensor, f'"{name}"')
            self.names.setdefault(tensor, name)

    @property
    def device(self) -> torch.device:
        """The accelerator that the model is on, if any."""
        devices = (tensor.device for tensor in self.names)
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def fingerprints(self) -> dict[str, int]:
        """Of the buffers of which each rank has a copy, such as BatchNorm's statistics."""
        return {
            name: digest_of(tensor)
            for tensor, name in self.names.items()
            if not isinstance(tensor, nn.Parameter | DTensor)
        }

    def own_values(self, of_first_rank: dict[str, int]) -> dict[str, Any]:
        """The extra state, and the buffers whose fingerprints are not rank 0's."""
        differing = {name for name, it in self.fingerprints().items() if it != of_first_rank[name]}
        return {
            name: value
            for name, value in self.values.items()
            if name in differing or name not in self.tensors
        }

    def match(self, reader: Reader) -> dict[torch.Tensor, str]:
        """Each tensor's id in the checkpoint, which must be this model's."""
        saved = reader.index["model"]
        differences = []
        if missing := [name for name in self.values if name not in saved]:
            differences.append(f"it lacks {some(missing)}")
        if unexpected := [name for name in saved if name not in self.values]:
            differences.append(f"the model lacks {some(unexpected)}")
        if differences:
            raise Fault(f"it is another model's: {'; '.join(differences)}")

        ids: dict[torch.Tensor, str] = {}
        for name, tensor in self.tensors.items():
            tensor_id = tensor_id_of(saved[name])
            if tensor_id is None:
                raise Fault(f'"{name}" is a tensor in the model, but not in the checkpoint')
            entry = reader.index["tensors"][tensor_id]
            theirs = DTYPES[entry["dtype"]], entry["shape"]
            ours = tensor.dtype, list(tensor.shape)
            if theirs != ours:
                raise Fault(
                    f'"{name}" is {describe_tensor(*theirs)} in the checkpoint, but '
                    f"{describe_tensor(*ours)} in the model; build the model as it was saved"
                )
            if ids.setdefault(tensor, tensor_id) != tensor_id:
                raise Fault(
                    f'"{name}" is tied to "{self.names[tensor]}" in the model, but not in the '
                    "checkpoint; tie them after loading"
                )
        return ids

    def plan_load(
        self, reader: Reader, ids: dict[torch.Tensor, str], of_rank: dict[str, Value]
    ) -> tuple[list[Request], dict[str, Any]]:
        """What to fill in place of the tensors in `ids`, and the values for `load_values`.

        `of_rank` has what this rank saved in place of rank 0's values.
        A state_dict hook may give copies of a module's tensors, which only the module can load.
        """
        own = set(itertools.chain(self._model.parameters(), self._model.buffers()))
        requests, values = [], {}
        for name in self.values:
            tensor = self.tensors.get(name)
            if tensor is None:
                values[name] = decode(of_rank.get(name, reader.index["model"][name]), reader)
            elif tensor in ids and self.names[tensor] == name:
                tensor_id = tensor_id_of(of_rank.get(name)) or ids[tensor]
                if tensor not in own:
                    tensor = values[name] = torch.empty_like(tensor)
                requests.append((tensor_id, parts_of(tensor)))
        return requests, values

    def load_values(self, values: dict[str, Any]) -> None:
        if values:
            # The model's own tensors are still in there, and torch copies none onto itself.
            self._state_dict.update({self._keys[name]: value for name, value in values.items()})
            self._model.load_state_dict(self._state_dict)
