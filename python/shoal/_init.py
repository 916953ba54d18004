"""shoal.init()"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal import _settings, launch
from shoal._backend import register
from shoal._compat.groups import backend_for, default_group, has_backend
from shoal._devices import agree_on_backend, take_device
from shoal._native import native
from shoal._together import new_name
from shoal.launch._cores import take_cores
from shoal.launch._torch_store import await_key, open_torch_store


def init(backend: str | None = None, *, timeout: launch.Timeout = None) -> None:
    """Makes the default group of the launcher's ranks, or of this process, unless there is one.

    Each rank of a new group gets its own cores, a thread count to fit, and a current accelerator if
    the host has any. In any case, torch then keeps up to SHOAL_KEEP_FREED_MIB of freed CPU memory
    for reuse.

    backend: by default "shoal", or such as "cpu:shoal,cuda:nccl" if each rank has its own card.
    timeout: how long a rank waits for a live peer, both now and in each call, in seconds or as
        a timedelta.
    """
    native.keep_freed_memory(_settings.keep_freed_bytes())
    _settings.check()
    register()
    if dist.is_initialized():
        return
    if backend is not None and "shoal" not in backend:
        raise ValueError(f'shoal: the backend is {backend!r}, but CPU tensors must use "shoal"')
    job = launch.find()
    timeout = launch.duration(timeout)
    device, excepthook = take_device(job.local_rank), sys.excepthook
    if job.launcher != "none":
        # Torch binds NCCL to the card of this number as the group forms, or else guesses one.
        os.environ["LOCAL_RANK"] = str(job.local_rank)
    _form_group(job, backend or "shoal", timeout)
    # A vendor's library could hang if only some ranks started it, so they first agree without it.
    if backend is None and (agreed := agree_on_backend(device)) != "shoal":
        store = _unused_part_of_store() if job.has_agent_store else None
        dist.destroy_process_group()
        sys.excepthook = excepthook  # Each default group adds the rank to tracebacks.
        _form_group(job, agreed, timeout, store)
    take_cores()
    if job.launcher != "none":
        # Scripts and libraries that were written for torchrun read these.
        os.environ.update(
            RANK=str(job.rank),
            WORLD_SIZE=str(job.size),
            LOCAL_WORLD_SIZE=str(job.local_size),
        )
    _log(job, device)


def _unused_part_of_store() -> dist.Store:
    """Collective. After a restart, a vendor's library would read an earlier attempt's addresses."""
    world = default_group()
    return dist.PrefixStore(new_name(world), world.get_group_store())


def _form_group(
    job: launch.Launch, backend: str, timeout: timedelta, agent_store: dist.Store | None = None
) -> None:
    def form_on(store: dist.Store | None) -> None:
        dist.init_process_group(
            backend, store=store, rank=job.rank, world_size=job.size, timeout=timeout
        )

    if job.size == 1:
        form_on(dist.HashStore())
        return
    with launch.meet(job, timeout) as rendezvous:
        form_on(agent_store if job.has_agent_store else open_torch_store(job, rendezvous, timeout))
        if job.local_size < job.size:
            # Accelerate refuses a job on several hosts without it, even one that has its group.
            launch.export_address(job, job.host or _address_of_rank_0(job, rendezvous, timeout))


def _address_of_rank_0(job: launch.Launch, rendezvous: launch.Store, timeout: timedelta) -> str:
    """Collective. Rank 0 learns from another which of its addresses can be reached."""
    address = rendezvous.host()
    if address and job.rank == job.size - 1:
        rendezvous.set("address", address)
    return address or await_key(rendezvous, "address", timeout)


def _log(job: launch.Launch, device: torch.device | None) -> None:
    if job.rank != 0 and not _settings.verbose():
        return
    threads, cpus = torch.get_num_threads(), len(os.sched_getaffinity(0))
    card = ""
    if device is not None:
        group = default_group()
        card = f", and {device}"
        if has_backend(group, device):
            backend = backend_for(group, device)
            is_ours = isinstance(backend, native.Backend)
            card += ", staged through the host" if is_ours else f", with {backend.name()}"
    sys.stderr.write(
        f"shoal: launcher: {job.launcher}; rank {job.rank} of {job.size} has "
        f"{threads} thread{'s' * (threads > 1)} on {cpus} CPU{'s' * (cpus > 1)}{card}\n"
    )
