"""Plain data as JSON, with its types kept and its tensors stored beside it."""

import base64
import math
from collections import Counter, OrderedDict
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from shoal.checkpoint._errors import Fault
from shoal.checkpoint._index import DTYPE_CODES, DTYPES, Value
from shoal.checkpoint._layout import check_tensor
from shoal.checkpoint._reader import Reader
from shoal.checkpoint._writer import Writer

_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}


def encode(value: Any, where: str, writer: Writer) -> Value:
    """Subclasses are refused, since they would come back as something else."""
    kind = type(value)
    tag = _TAGS.get(kind)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is list or tag in _COLLECTIONS:
        items = [encode(item, f"{where}[{i}]", writer) for i, item in enumerate(value)]
        return {tag: items} if tag else items
    if tag in _MAPPINGS:
        pairs = [
            [encode(key, f"a key of {where}", writer), encode(item, f"{where}[{key!r}]", writer)]
            for key, item in value.items()
        ]
        return {tag: pairs}
    if kind is torch.dtype and value in DTYPE_CODES:
        return {"dtype": DTYPE_CODES[value]}
    if isinstance(value, torch.Tensor) and not isinstance(value, DTensor):
        check_tensor(value, where)
        return {"tensor": writer.add_value(value)}
    if (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufc":
        tensor = torch.from_numpy(numpy.array(value, value.dtype.newbyteorder("=")))
        check_tensor(tensor, where)
        return {"array" if kind is numpy.ndarray else "scalar": writer.add_value(tensor)}
    raise Fault(
        f"{where} is of type {kind.__qualname__}, and a checkpoint holds no pickles. Convert it to "
        "tensors, numeric arrays, numbers, strings or bytes, in lists, tuples, sets or dicts."
    )


def tensor_id_of(value: Value) -> str | None:
    return value.get("tensor") if isinstance(value, dict) else None


def decode(value: Value, reader: Reader) -> Any:
    if isinstance(value, list):
        return [decode(item, reader) for item in value]
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content, reader))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content, reader)))
    match tag:
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "dtype":
            return DTYPES[content]
        case "tensor":
            return reader.whole(content)
        case "array":
            return reader.whole(content).numpy()
        case "scalar":
            return reader.whole(content).numpy()[()]
    raise Fault(f"the index has a value of the unknown type {tag!r}")
