"""Message sizes as people write them."""

import argparse
import re

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}

STANDARD_SIZES = [64, 4 * 2**10, 64 * 2**10, 2**20, 16 * 2**20, 128 * 2**20]


def parse_size(text: str) -> int:
    """K, KB and KiB all mean 1024 bytes, as in nccl-tests."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMG])I?)?B?", text.upper())
    size = int(float(match[1]) * _UNITS.get(match[2], 1)) if match else 0
    if size == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64, 4K, 1.5MiB or 1G")
    return size


def format_size(size: int) -> str:
    for prefix, unit in reversed(_UNITS.items()):
        if size % unit == 0:
            return f"{size // unit} {prefix}iB"
    return f"{size:,} B"
