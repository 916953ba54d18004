"""The compiled part. Its types are in _native.pyi."""

import importlib

_core = importlib.import_module("shoal._core")

native = _core.arrays
ArgumentError = _core.ArgumentError
Error = _core.Error
Group = native.Group
Work = native.Work
