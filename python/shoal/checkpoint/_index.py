"""The index: what a checkpoint holds, and in which files."""

import json
import re
from pathlib import Path
from typing import Any, TypedDict

import torch
import xxhash

from shoal.checkpoint._errors import Fault
from shoal.checkpoint._regions import Region, tile

NAME = "shoal-checkpoint.json"
SHARDS_PREFIX = "shoal-shards-"
SHARDS_PATTERN = re.compile(SHARDS_PREFIX + "[0-9a-f]{16}")

_FORMAT = "shoal-checkpoint"
_VERSION = 1
_FILE_PATTERN = re.compile(r"[0-9A-Za-z_-]+\.safetensors")

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

# Plain data, as _values.py encodes it.
Value = Any


class FileEntry(TypedDict):
    bytes: int
    xxh3: str


class Piece(TypedDict):
    file: str
    offset: list[int]
    shape: list[int]
    dim_order: list[int]


class TensorEntry(TypedDict):
    dtype: str
    shape: list[int]
    pieces: list[Piece]


class ParameterEntry(TypedDict):
    group: int
    steps: int
    state: dict[str, str]


class OptimizerEntry(TypedDict):
    kind: str
    groups: list[Value]
    counters: Value
    parameters: dict[str, ParameterEntry]


class SchedulerEntry(TypedDict):
    kind: str
    state: Value


class _IfRanksDiffer(TypedDict, total=False):
    own: list[dict[str, Value]]


class Index(_IfRanksDiffer):
    model: dict[str, Value]
    optimizers: list[OptimizerEntry]
    schedulers: list[SchedulerEntry]
    random: list[dict[str, Value]]
    state: Value
    folder: str
    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]


def key_of(tensor_id: str, piece: Piece) -> str:
    """The piece's name in its file."""
    return f"{tensor_id}@{','.join(map(str, piece['offset']))}"


def check_pieces(tensor_id: str, entry: TensorEntry) -> None:
    if not tile(entry["shape"], [Region(p["offset"], p["shape"]) for p in entry["pieces"]]):
        raise Fault(f'the pieces of "{tensor_id}" do not hold each of its elements once')


def serialize(index: Index) -> bytes:
    """One JSON object, whose first line has the checksum of the rest."""
    rest = json.dumps(index, allow_nan=False, separators=(",", ":"))[1:].encode() + b"\n"
    head = {"format": _FORMAT, "version": _VERSION, "xxh3": xxhash.xxh3_64_hexdigest(rest)}
    return json.dumps(head)[:-1].encode() + b",\n" + rest


def read(folder: Path) -> Index:
    path = folder / NAME
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise Fault(f"there is no {path}, so no save to that folder has finished") from None
    damaged = f"{path} is damaged or has been edited; restore it from a copy"
    first_line, _, rest = content.partition(b"\n")
    try:
        head = json.loads(first_line.removesuffix(b",") + b"}")
        if head["format"] == _FORMAT and head["version"] > _VERSION:
            raise Fault(
                f"{path} is in format version {head['version']}, and this Shoal reads up to "
                f"{_VERSION}; upgrade Shoal"
            )
        if head != {"format": _FORMAT, "version": _VERSION, "xxh3": xxhash.xxh3_64_hexdigest(rest)}:
            raise Fault(damaged)
        index: Index = json.loads(content)
        _check(index, path)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Fault(damaged) from error
    return index


def _check(index: Index, path: Path) -> None:
    names = [(SHARDS_PATTERN, index["folder"]), *((_FILE_PATTERN, f) for f in index["files"])]
    for pattern, name in names:
        if not pattern.fullmatch(name):
            raise Fault(f"{path} names {name!r}, which is not a file of a checkpoint")
    for tensor_id, entry in index["tensors"].items():
        check_pieces(tensor_id, entry)
        dims = list(range(len(entry["shape"])))
        if entry["dtype"] not in DTYPES or any(
            piece["file"] not in index["files"] or sorted(piece["dim_order"]) != dims
            for piece in entry["pieces"]
        ):
            raise Fault(f'{path} has a wrong dtype, file or dim_order for "{tensor_id}"')
