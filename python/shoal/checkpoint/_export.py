"""export_model()"""

from pathlib import Path

import torch

from shoal.checkpoint import _folder
from shoal.checkpoint._files import write_tensors
from shoal.checkpoint._ranks import CheckpointRanks
from shoal.checkpoint._reader import Reader
from shoal.checkpoint._values import tensor_id_of


def export_model(checkpoint: _folder.PathLike, destination: _folder.PathLike) -> Path:
    """Writes the tensors of a checkpoint's model as one safetensors file, and returns its path.

    `destination` is that file if it ends in .safetensors, and otherwise the folder in which to
    write model.safetensors. Call this on one process; it needs no model and no group.
    """
    folder, path = Path(checkpoint), Path(destination)
    if path.suffix != ".safetensors":
        path /= "model.safetensors"
    CheckpointRanks(None, f"export the checkpoint {folder}").each(
        lambda: _write(path, _read_model(folder))
    )
    return path


def _read_model(folder: Path) -> dict[str, torch.Tensor]:
    """A tied tensor goes under each of its names, so that strict loading finds them all."""
    with _folder.locked(folder, writing=False):
        reader = Reader(folder)
        reader.verify()
        model = reader.index["model"]
        ids = {name: found for name, value in model.items() if (found := tensor_id_of(value))}
        tensors = {tensor_id: reader.whole(tensor_id) for tensor_id in dict.fromkeys(ids.values())}
    return {name: tensors[tensor_id] for name, tensor_id in ids.items()}


def _write(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    _folder.replace(path, lambda draft: write_tensors(draft, tensors))
