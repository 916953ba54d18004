"""Verifies a checkpoint's files, and copies regions out of them."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from shoal.checkpoint import _index
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._files import checksum
from shoal.checkpoint._index import DTYPES, Piece, key_of
from shoal.checkpoint._layout import parts_of
from shoal.checkpoint._regions import Part, Region, overlap

# A tensor's id, and memory to fill from it.
Request = tuple[str, list[Part]]

_THREADS = 3
_REMEDY = "restore it from a copy, or load an earlier checkpoint"


class Reader:
    def __init__(self, folder: Path) -> None:
        self.index = _index.read(folder)
        self._folder = folder / self.index["folder"]
        self._open: dict[str, Any] = {}

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks that every file is there, and the content of this rank's share of them."""
        files = self.index["files"]
        for name, entry in files.items():
            path = self._folder / name
            if not path.is_file():
                raise Fault(f"{path} is missing; {_REMEDY}")
            if (size := path.stat().st_size) != entry["bytes"]:
                raise Fault(f"{path} has {size:,} bytes, not {entry['bytes']:,}; {_REMEDY}")

        mine = sorted(files, key=lambda name: -files[name]["bytes"])[rank::ranks]
        with ThreadPoolExecutor(_THREADS) as pool:
            sums = pool.map(checksum, (self._folder / name for name in mine))
            for name, found in zip(mine, sums, strict=True):
                if found != files[name]["xxh3"]:
                    raise Fault(f"{self._folder / name} is corrupted (wrong checksum); {_REMEDY}")
        self._verify_headers(mine)

    def _verify_headers(self, names: list[str]) -> None:
        listed: dict[str, dict[str, object]] = {name: {} for name in names}
        for tensor_id, entry in self.index["tensors"].items():
            for piece in entry["pieces"]:
                if piece["file"] in listed:
                    shape = [piece["shape"][dim] for dim in piece["dim_order"]]
                    listed[piece["file"]][key_of(tensor_id, piece)] = entry["dtype"], shape
        for name, expected in listed.items():
            file = self._file(name)
            stored = {key: file.get_slice(key) for key in file.offset_keys()}
            if expected != {key: (s.get_dtype(), s.get_shape()) for key, s in stored.items()}:
                raise Fault(f"{self._folder / name} does not hold what the index says; {_REMEDY}")

    def fill(self, requests: Iterable[Request]) -> None:
        copies = defaultdict(list)
        for tensor_id, parts in requests:
            for piece in self.index["tensors"][tensor_id]["pieces"]:
                for part in parts:
                    if region := overlap(part.region, Region(piece["offset"], piece["shape"])):
                        copies[piece["file"]].append((tensor_id, piece, part, region))
        for of_file in copies.values():
            for tensor_id, piece, part, region in of_file:
                part.narrow(region).copy_(self._stored(tensor_id, piece).narrow(region))

    def whole(self, tensor_id: str) -> torch.Tensor:
        entry = self.index["tensors"][tensor_id]
        tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu")
        self.fill([(tensor_id, parts_of(tensor))])
        return tensor

    def _stored(self, tensor_id: str, piece: Piece) -> Part:
        view = self._file(piece["file"]).get_tensor(key_of(tensor_id, piece))
        dims = list(range(view.dim()))
        if piece["dim_order"] != dims:
            view = view.movedim(dims, piece["dim_order"])
        return Part(piece["offset"], view)

    def _file(self, name: str) -> Any:
        """One file is mapped at a time, so that a rank's resident memory stays small."""
        if name not in self._open:
            self._open = {name: safe_open(self._folder / name, "pt")}
        return self._open[name]
