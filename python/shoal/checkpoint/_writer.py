"""Packs one rank's parts of tensors into files."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shoal.checkpoint._files import write_tensors
from shoal.checkpoint._index import DTYPE_CODES, FileEntry, Piece, TensorEntry, key_of
from shoal.checkpoint._layout import parts_of
from shoal.checkpoint._regions import Dims, Part
from shoal.optim._parameters import dim_order

# Files of this size let one be copied or hashed while another goes to the disk, and let any number
# of ranks share the work of verifying them.
_FILE_BYTES = 32 * 2**20
# What a piece counts as at least, which bounds a file's header.
_PIECE_BYTES = 2**10
_THREADS = 3

# Makes the flat tensor that some meta tensors are views of.
Content = Callable[[], torch.Tensor]


class Writer:
    def __init__(self, rank: int) -> None:
        self.tensors: dict[str, TensorEntry] = {}
        self._rank = rank
        self._files: dict[str, dict[str, tuple[torch.Tensor, Content | None]]] = {}
        self._file = ""
        self._room = 0
        self._devices: set[torch.device] = set()

    def add(
        self,
        tensor_id: str,
        dtype: torch.dtype,
        shape: Dims,
        parts: Iterable[Part],
        content: Content | None = None,
    ) -> None:
        """The parts' memory must not change until `write` returns.

        With `content` they have none, and it is made only while their file is being written.
        """
        pieces = [self._pack(tensor_id, part, content) for part in parts]
        entry = TensorEntry(dtype=DTYPE_CODES[dtype], shape=list(shape), pieces=pieces)
        self.tensors[tensor_id] = entry

    def add_value(self, tensor: torch.Tensor) -> str:
        """Adds a tensor that has no name, and returns its id."""
        tensor_id = f"value/{self._rank}/{len(self.tensors)}"
        self.add(tensor_id, tensor.dtype, tensor.shape, parts_of(tensor))
        return tensor_id

    def _pack(self, tensor_id: str, part: Part, content: Content | None) -> Piece:
        offset, view = part
        self._devices.add(view.device)
        size = max(view.nbytes, _PIECE_BYTES)
        if size > self._room:
            self._file = f"{self._rank:05}-{len(self._files):05}.safetensors"
            self._files[self._file], self._room = {}, _FILE_BYTES
        self._room -= size
        order = list(dim_order(view))
        piece = Piece(file=self._file, offset=list(offset), shape=list(view.shape), dim_order=order)
        stored = view if view.is_contiguous() else view.permute(order)
        self._files[self._file][key_of(tensor_id, piece)] = stored, content
        return piece

    def write(self, folder: Path) -> dict[str, FileEntry]:
        def write_file(name: str) -> FileEntry:
            made = functools.cache(lambda content: content())
            tensors = {
                key: made(content).as_strided(view.shape, view.stride(), view.storage_offset())
                if content
                else view
                for key, (view, content) in self._files[name].items()
            }
            return write_tensors(folder / name, tensors)

        # The threads' copies from a device would not wait for this thread's stream.
        for device in self._devices - {torch.device("cpu"), torch.device("meta")}:
            torch.accelerator.current_stream(device).synchronize()
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(self._files, pool.map(write_file, self._files), strict=True))
