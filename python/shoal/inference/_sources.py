"""Where a model's weights come from: its own memory, safetensors files or a checkpoint."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils.hub import cached_file

from shoal._compat.pretrained import find_file, from_config, generation_config_in_model_config
from shoal.checkpoint import CheckpointError, _folder
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._reader import Reader
from shoal.checkpoint._values import tensor_id_of

# By name. A tensor from a file is mapped, so only the parts that are used are read.
Weights = dict[str, Callable[[], torch.Tensor]]

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_OTHER_CHECKPOINTS = {
    "latest": "a DeepSpeed checkpoint",
    "*mp_rank_*": "a DeepSpeed or Megatron checkpoint",
    "latest_checkpointed_iteration.txt": "a Megatron checkpoint",
    ".metadata": "a torch.distributed.checkpoint folder",
    "config.json": "a Transformers model (give it as the first argument)",
}
_OTHER_FILES = {
    ".json": "a DeepSpeed checkpoint description",
    ".safetensors": "a safetensors file",
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], "a torch.save file"),
}


class UnmatchedError(ValueError):
    """The stored tensors are not those that the model has."""


def weights_in(model: nn.Module) -> Weights:
    tensors = _tensors_of(model)
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(
                f'shoal: "{name}" is on the meta device. Give a model with its weights, or the '
                "model's name, or checkpoint=."
            )
    return {name: tensor.detach for name, tensor in tensors.items()}


def empty_model(name: str | os.PathLike[str], dtype: torch.dtype | None) -> Any:
    """The Transformers model of that name, with its parameters on the meta device."""
    if str(name).startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise FileNotFoundError(
            f"shoal: {name} is not a folder. Give a model's folder, or its name."
        )
    config = transformers.AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"shoal: {name} is already quantised; give the model that it was made from"
        )
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None:
        raise ValueError(
            f"shoal: the config.json of {name} names no class of Transformers in "
            '"architectures". Load the model yourself, and give that in place of its name.'
        )

    # Unlike torch.device("meta"), this leaves the buffers that constructors compute.
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = from_config(kind, config, dtype or config.dtype)
    if model.can_generate() and find_file(name, "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    elif model.can_generate():
        # Older models keep these settings in config.json, and AutoConfig drops them.
        model.generation_config = generation_config_in_model_config(name)
    return model


def weights_in_files(model: nn.Module, name: str | os.PathLike[str]) -> Weights:
    if single := find_file(name, "model.safetensors"):
        paths = [single]
    elif index := find_file(name, "model.safetensors.index.json"):
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        paths = [str(cached_file(name, shard)) for shard in sorted(shards)]
    else:
        raise UnmatchedError("it has no safetensors files")
    stored: Weights = {}
    for path in paths:
        try:
            keys = safe_open(path, "pt").keys()  # type: ignore[no-untyped-call]
        except SafetensorError as error:
            raise ValueError(f"shoal: {path} is damaged or incomplete: {error}") from None
        stored.update({key: partial(_mapped, path, key) for key in keys})
    return _match(model, stored)


def load_whole(model: Any, name: str | os.PathLike[str], dtype: torch.dtype | None) -> nn.Module:
    """For files that Transformers has to convert."""
    loaded, report = type(model).from_pretrained(
        name, dtype=dtype or "auto", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f'shoal: {name} lacks {len(missing)} weights, such as "{missing[0]}"')
    return cast(nn.Module, loaded)


@contextmanager
def weights_in_checkpoint(model: nn.Module, folder: Path) -> Iterator[Weights]:
    if not _folder.exists(folder):
        raise CheckpointError(
            f"shoal: {folder} {_kind_of(folder)}. checkpoint= takes a folder written by "
            "shoal.save_checkpoint."
        )
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in model.state_dict():
            raise ValueError(
                f'shoal: the buffer "{name}" is on the meta device, and no checkpoint holds it. '
                "Give the model's name or folder in place of the model."
            )
    with _folder.locked(folder, writing=False):
        try:
            reader = Reader(folder)
            reader.verify()
            ids = {name: tensor_id_of(value) for name, value in reader.index["model"].items()}
            stored: Weights = {name: partial(reader.whole, it) for name, it in ids.items() if it}
            weights = _match(model, stored)
        except (Fault, UnmatchedError) as error:
            raise CheckpointError(f"shoal: cannot load the checkpoint {folder}: {error}") from None
        yield weights


def _kind_of(path: Path) -> str:
    if not path.exists():
        return "does not exist"
    if path.is_file():
        return f"is {_OTHER_FILES.get(path.suffix, 'a file')}"
    found = (kind for pattern, kind in _OTHER_CHECKPOINTS.items() if any(path.glob(pattern)))
    return f"is {next(found, 'not a checkpoint')}"


def _mapped(path: str, key: str) -> torch.Tensor:
    """The mapping, and so the pages that it has made resident, end with the tensor."""
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(key)
    return tensor


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    own = {*model.parameters(), *model.buffers()}
    values = model.state_dict(keep_vars=True).items()
    return {name: it for name, it in values if isinstance(it, torch.Tensor) and it in own}


def _match(model: nn.Module, stored: Weights) -> Weights:
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def spellings(name: str) -> list[str]:
        old = [name.replace(new, older) for new, older in _OLD_NAMES.items()]
        return [it for one in (name, *old) for it in (one, one.removeprefix(prefix), prefix + one)]

    tied = defaultdict(list)
    for name, tensor in _tensors_of(model).items():
        tied[tensor].append(name)
    weights: Weights = {}
    for tensor, names in tied.items():
        found = (next((key for key in spellings(name) if key in stored), None) for name in names)
        if not (keys := [key for key in found if key]):
            raise UnmatchedError(f'it has no tensor "{names[0]}"')
        first, *others = keys
        if (shape := stored[first]().shape) != tensor.shape:
            raise UnmatchedError(f'"{first}" is {list(shape)}, not {list(tensor.shape)}')
        for other in others:
            if not torch.equal(sample_of(stored[first]()), sample_of(stored[other]())):
                raise UnmatchedError(f'"{first}" and "{other}" differ, but the model ties them')
        weights.update(dict.fromkeys(names, stored[first]))
    return weights


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Enough to tell one model's tensor from another's, for the price of a few pages."""
    flat = tensor.reshape(-1)
    return torch.cat([flat[:256], flat[len(flat) // 2 :][:256], flat[-256:]])
