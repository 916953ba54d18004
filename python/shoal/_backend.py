"""Makes "shoal" a backend name that torch.distributed knows."""

import atexit
import multiprocessing.util
import os
from collections.abc import Iterator
from typing import Any

from shoal._torch_build import built_against


class _Devices:
    """Asked when a group forms, since a vendor's package may add its device after we register."""

    def __iter__(self) -> Iterator[str]:
        import torch

        yield "cpu"
        # Unlike asking whether it is available, counting leaves CUDA usable in forked children.
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is not None and torch.accelerator.device_count():
            yield accelerator.type


def register_if_built() -> None:
    """For imports, which must work even if Shoal was built without torch."""
    if built_against():
        register()


def register() -> None:
    import torch.distributed as dist

    from shoal._compat.groups import skip_flight_recorder
    from shoal._native import native

    if hasattr(dist.Backend, "SHOAL"):
        return

    def create(options: Any, _backend_options: object) -> Any:
        # A rank that ends without leaving its groups looks to its peers like one that was killed.
        # multiprocessing's children skip atexit, and forget the finalizers of their parent.
        multiprocessing.util.Finalize(None, native.close_all, exitpriority=-100)
        return native.create_backend(options)

    dist.Backend.register_backend("shoal", create, extended_api=True, devices=["cpu"])
    dist.Backend.backend_capability["shoal"] = _Devices()  # type: ignore[assignment]
    # By default torch's flight recorder takes a Python traceback at each call, which costs more
    # than a small collective, to learn what our errors say anyway. Its users set its size.
    if {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & os.environ.keys():
        native.expect_flight_recorder()
    else:
        skip_flight_recorder("shoal")
    # Our threads must have stopped before the interpreter does.
    atexit.register(native.close_for_exit)
