"""Loads the compiled torch module, which works only with the torch that it was built against."""

from typing import Any

import torch

from shoal._library import load
from shoal._torch_build import mismatch

if _problem := mismatch(torch.__version__):
    raise ImportError("\n".join(_problem))
native: Any = load("shoal._torch")
