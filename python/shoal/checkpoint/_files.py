"""Writes and checksums one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import torch
import xxhash

from shoal.checkpoint._errors import Fault
from shoal.checkpoint._folder import sync

# Small enough to be hashed while it is still in the core's cache.
_READ_BYTES = 2**18


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Durably, and straight from the memory of each tensor that is contiguous and on the CPU."""
    dense = {k: t.cpu().resolve_conj().resolve_neg().contiguous() for k, t in tensors.items()}
    # safetensors.torch refuses views of one storage, and takes far longer for each tensor.
    specs = {
        key: safetensors.TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr() or 1,  # An empty tensor may have none.
            data_len=tensor.nbytes,
        )
        for key, tensor in dense.items()
    }
    try:
        # The library puts a temporary file, which only its owner can read, in this one's place.
        path.touch()
        mode = path.stat().st_mode
        safetensors.serialize_file(specs, path, {"format": "pt"})
        if path.stat().st_mode != mode:
            path.chmod(mode)
        sync(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise Fault(f"writing {path} failed: {error}") from error


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(_READ_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
