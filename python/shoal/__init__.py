"""Fast, checked collectives for PyTorch. Importing this adds the "shoal" backend to torch."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal import checkpoint, float8, optim
    from shoal._init import init
    from shoal._memory import empty
    from shoal._topology import node_of, traffic, transport_to
    from shoal.checkpoint import export_model, load_checkpoint, save_checkpoint
    from shoal.inference._init import init_inference

__all__ = [
    "checkpoint",
    "empty",
    "export_model",
    "float8",
    "init",
    "init_inference",
    "load_checkpoint",
    "node_of",
    "optim",
    "save_checkpoint",
    "traffic",
    "transport_to",
]

# These need torch, which takes seconds to import, so they load on first use.
_HOMES = {
    "empty": "shoal._memory",
    "export_model": "shoal.checkpoint",
    "init": "shoal._init",
    "init_inference": "shoal.inference._init",
    "load_checkpoint": "shoal.checkpoint",
    "node_of": "shoal._topology",
    "save_checkpoint": "shoal.checkpoint",
    "traffic": "shoal._topology",
    "transport_to": "shoal._topology",
}


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "float8", "optim"):
        return importlib.import_module(f"shoal.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


if "torch" in sys.modules:
    from shoal._backend import register as _register

    _register()
