"""The other spellings of flags and numbers, which DeepSpeed takes wherever pydantic reads."""

import re
from typing import Any

#: Elsewhere DeepSpeed takes any text for true, or fails on it.
LENIENT_SECTIONS = ("fp16.", "bf16.", "zero_optimization.")

_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], False),
}
_NUMBER = re.compile(r"\s*[+-]?[\d_.]+(e[+-]?\d+)?\s*", re.ASCII | re.IGNORECASE)


def as_flag(value: Any) -> Any:
    """The value as it is, if it does not spell a flag."""
    if isinstance(value, str):
        return _FLAGS.get(value.lower(), value)
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else value


def as_number(value: Any) -> Any:
    """The value as it is, if it does not spell a number."""
    try:
        return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value
    except ValueError:
        return value


def as_count(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else as_number(value)
