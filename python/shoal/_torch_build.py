"""Which torch Shoal's compiled torch module works with. Imports no torch."""

import importlib


def built_against() -> str:
    version: str = importlib.import_module("shoal._build").TORCH_VERSION
    return version


def mismatch(installed: str) -> tuple[str, str] | None:
    """What is wrong with that version of torch, and the fix."""
    minor = built_against().split(".")[:2]
    if installed.split(".")[:2] == minor:
        return None
    return (
        f"shoal was built against torch {built_against()}, but torch {installed} is installed.",
        f'Either install that torch:  pip install "torch=={".".join(minor)}.*"\n'
        "or rebuild Shoal against this one, in its source folder:\n"
        "  pip install scikit-build-core pybind11 && "
        "pip install --no-build-isolation --no-deps --force-reinstall .",
    )
