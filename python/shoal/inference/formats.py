"""The names of number formats. Imports no torch."""

DTYPES = ("float32", "bfloat16", "float16")
WEIGHTS = (*DTYPES, "float8", "int8")
