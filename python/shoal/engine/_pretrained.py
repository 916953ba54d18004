"""Building a model without memory, and filling it from safetensors."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from shoal.checkpoint import CheckpointError
from shoal.checkpoint._layout import parts_of
from shoal.checkpoint._model import ModelState, some
from shoal.checkpoint._regions import Part
from shoal.engine._ranks import Ranks

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules built inside this have their parameters on the meta device, and real buffers.

    Under `torch.device("meta")` buffers that are computed and never saved, such as rotary
    embeddings' frequencies, would be lost too.
    """

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:  # Tying weights registers one again.
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook: Any = to_meta  # torch's annotation forgets that it may return a replacement.
    with nn.modules.module.register_module_parameter_registration_hook(hook):
        yield


def meta_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_meta}


class _Stored(NamedTuple):
    file: Path
    key: str
    shape: list[int]


class Pretrained:
    """Making one checks that the files fit the model, and gives its meta tensors memory.

    That memory is not touched, so it takes no room until `fill`.
    """

    def __init__(self, path: Path, model: nn.Module, ranks: Ranks) -> None:
        self._path, self._model = path, model
        try:
            stored = dict(_contents(path))
        except (OSError, SafetensorError, ValueError) as error:
            raise self._error(str(error)) from error

        lacking = meta_tensors(model)
        saved = set(model.state_dict(keep_vars=True).values())
        if unsaved := [name for name, tensor in lacking.items() if tensor not in saved]:
            raise self._error(
                f"no file holds the buffers {some(unsaved)}, which are on the meta device. Build "
                "the model under shoal.engine.meta_parameters()."
            )
        for tensor in lacking.values():
            memory = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, nn.Parameter):
                memory = nn.Parameter(memory, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, memory)  # Ties and optimizers keep their objects.

        self._sources = self._match(stored)
        used = {source.key for source in self._sources.values()}
        if unused := [key for key in stored if key not in used]:
            ranks.notice(f"{path} also has {some(unused)}, which the model lacks")

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"shoal: cannot load the weights in {self._path}: {cause}")

    def _match(self, stored: dict[str, _Stored]) -> dict[str, _Stored]:
        # Transformers' files may hold the base model's names, and a tied weight under one of its.
        base = getattr(self._model, "base_model_prefix", "") + "."
        state, sources = ModelState(self._model), {}
        for name, tensor in state.tensors.items():
            if source := stored.get(name) or stored.get(name.removeprefix(base)):
                if source.shape != list(tensor.shape):
                    raise self._error(
                        f'"{name}" has the shape {source.shape}, not {list(tensor.shape)}'
                    )
                sources[name] = source
        found = {state.tensors[name] for name in sources}
        if missing := [name for tensor, name in state.names.items() if tensor not in found]:
            raise self._error(f"they lack {some(missing)}")
        return sources

    def fill(self, *, parameters: bool) -> None:
        """Reads this rank's part of the buffers, and of the parameters if asked to."""
        tensors = ModelState(self._model).tensors
        for tensor, source in {tensors[name]: it for name, it in self._sources.items()}.items():
            if parameters or not isinstance(tensor, nn.Parameter):
                # A mapping for each tensor, so that the pages read do not stay resident.
                with safe_open(source.file, "pt") as file:
                    stored = Part([0] * tensor.dim(), file.get_tensor(source.key))
                    for part in parts_of(tensor):
                        part.view.copy_(stored.narrow(part.region))


def _contents(path: Path) -> Iterator[tuple[str, _Stored]]:
    files = [path / _SINGLE if path.is_dir() else path]
    if (path / _INDEX).is_file():
        match json.loads((path / _INDEX).read_bytes()):
            case {"weight_map": dict(names)}:
                files = [path / str(name) for name in sorted(set(map(str, names.values())))]
            case _:
                raise ValueError(f'{_INDEX} has no "weight_map"')
    for name in files:
        with safe_open(name, "pt") as file:
            for key in file.offset_keys():
                yield key, _Stored(name, key, file.get_slice(key).get_shape())
