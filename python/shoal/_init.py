"""shoal.init()"""

import os
from datetime import timedelta

import torch.distributed as dist

from shoal import _settings
from shoal._backend import register
from shoal._native import native

# How other launchers say how many processes they have started.
_OTHER_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def init(*, timeout: timedelta | None = None) -> None:
    """Makes the default group, unless there is one: of torchrun's ranks, or of this process.

    It also makes torch keep up to SHOAL_KEEP_FREED_MIB of freed CPU memory for reuse.
    """
    native.keep_freed_memory(_settings.keep_freed_bytes())
    register()
    if dist.is_initialized():
        return
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("shoal", timeout=timeout)
        return
    for variable, launcher in _OTHER_LAUNCHERS.items():
        if os.environ.get(variable, "1") != "1":
            raise RuntimeError(
                f"shoal: this job was started by {launcher}, and its processes would each train "
                "alone. Use torchrun, or call torch.distributed.init_process_group first."
            )
    dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
