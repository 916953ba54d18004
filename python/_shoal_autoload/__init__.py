"""Registers the backend for programs that import shoal before torch.

torch calls this at the end of its own import, in every program of the environment. It stands
outside the shoal package so that programs which do not use Shoal never import it.
"""

import sys


def on_torch_import() -> None:
    if "shoal" in sys.modules:
        from shoal._backend import register_if_built

        register_if_built()
