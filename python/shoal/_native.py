"""Loads the compiled torch module, which works only with the torch that it was built against."""

import importlib
from typing import Any

import torch


def _check_torch_version() -> None:
    built: str = importlib.import_module("shoal._build").TORCH_VERSION
    minor = built.split(".")[:2]
    if torch.__version__.split(".")[:2] != minor:
        raise ImportError(
            f"shoal was built against torch {built}, but torch {torch.__version__} is installed.\n"
            f'Either install that torch:  pip install "torch=={".".join(minor)}.*"\n'
            "or rebuild Shoal against this one, in its source folder:\n"
            "  pip install scikit-build-core && "
            "pip install --no-build-isolation --no-deps --force-reinstall ."
        )


_check_torch_version()
native: Any = importlib.import_module("shoal._torch")
