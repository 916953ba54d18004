"""Fast, checked collectives for PyTorch. Importing this adds the "shoal" backend to torch."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal._memory import empty

__all__ = ["empty"]

# These need torch, which takes seconds to import, so they load on first use.
_HOMES = {"empty": "shoal._memory"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


if "torch" in sys.modules:
    from shoal._backend import register as _register

    _register()
