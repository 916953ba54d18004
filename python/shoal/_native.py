"""Loads the compiled torch module, which works only with the torch that it was built against."""

import importlib
from typing import Any

import torch

from shoal._torch_build import mismatch

if _problem := mismatch(torch.__version__):
    raise ImportError("\n".join(_problem))
native: Any = importlib.import_module("shoal._torch")
