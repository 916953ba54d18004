"""The formats in which data can cross between nodes."""

from typing import Literal, get_args

from shoal._native import native

Wire = Literal["float8", "bfloat16"]


def wire_format(wire: Wire | None) -> object:
    if wire is not None and wire not in get_args(Wire):
        raise ValueError(f'shoal: wire is {wire!r}, not "float8", "bfloat16" or None')
    return getattr(native.WireFormat, wire or "exact")
