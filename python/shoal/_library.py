"""Loads the compiled modules, and holds the one that needs no torch."""

import importlib
import re
from typing import Any

_OLD_RUNTIME = re.compile(r"(.+?): version .((?:GLIBCXX|CXXABI|GCC)_[\d.]+). not found")


def load(name: str) -> Any:
    """Imports a compiled module, and explains a C++ runtime that is too old for it.

    A copy in the package would not help: a process has one libstdc++, and torch or NumPy has
    usually loaded the system's by now.
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if not (missing := _OLD_RUNTIME.match(str(error))):
            raise
        raise ImportError(
            f"shoal needs the C++ runtime of GCC 16 or later, but this process has {missing[1]}, "
            f"which lacks {missing[2]}.\n"
            "Install the distribution's libstdc++6 and libgcc-s1, if it has version 16. "
            "Otherwise, before starting Python:\n"
            "  micromamba create --prefix ~/runtime16 --channel conda-forge 'libstdcxx>=16'\n"
            "  export LD_LIBRARY_PATH=~/runtime16/lib\n"
            "In a conda environment:  conda install --channel conda-forge 'libstdcxx>=16'",
            name=name,
        ) from error


core: Any = load("shoal._core")
