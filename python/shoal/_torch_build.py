"""Which torch Shoal's compiled torch module works with. Imports no torch."""

import importlib
import importlib.util


def built_against() -> str | None:
    """None if Shoal was built without torch."""
    if importlib.util.find_spec("shoal._build") is None:
        return None
    version: str = importlib.import_module("shoal._build").TORCH_VERSION
    return version


def mismatch(installed: str) -> tuple[str, str] | None:
    """What is wrong with that version of torch, and the fix."""
    if (built := built_against()) is None:
        return (
            "shoal was built without torch.",
            'Unset SHOAL_WITHOUT_TORCH, and run:  pip install --force-reinstall ".[torch]"',
        )
    minor = built.split(".")[:2]
    if installed.split(".")[:2] == minor:
        return None
    return (
        f"shoal was built against torch {built}, but torch {installed} is installed.",
        f'Either install that torch:  pip install "torch=={".".join(minor)}.*"\n'
        "or rebuild Shoal against this one, in its source folder:\n"
        "  pip install scikit-build-core pybind11 && "
        "pip install --no-build-isolation --no-deps --force-reinstall .",
    )
