"""Whatever happens to a save, the folder holds a whole checkpoint."""

import ctypes
import multiprocessing
import os
import random
import resource
import signal
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import die, init_group, on_ranks, run_ranks
from saved_runs import INDEX, read_index, shard_files
from torch import nn

import shoal
from shoal.checkpoint import CheckpointError


def start(elements=20_000):
    model = nn.ParameterList(torch.zeros(elements) for _ in range(3))
    return model, shoal.optim.AdamW(model.parameters())


def save(folder, model, optimizer, number):
    """Saves a model whose weights are all `number`, with that as the state."""
    for parameter in model:
        parameter.data.fill_(number)
    shoal.save_checkpoint(folder, model, optimizer, state=number)


def load(folder, elements=20_000):
    model = nn.ParameterList(torch.zeros(elements) for _ in range(3))
    number = shoal.load_checkpoint(folder, model)
    assert all(parameter.eq(number).all() for parameter in model)
    return number


def save_until_killed(rank, folder, trial, moment, finished):
    init_group(rank, 2, f"trial-{trial}")
    model, optimizer = start()
    began = time.monotonic()
    save(folder, model, optimizer, 1000 * trial)
    finished[rank] = 1000 * trial
    if rank == trial % 2:
        threading.Timer(moment * (time.monotonic() - began), die).start()
    try:
        for number in range(1000 * trial + 1, 1000 * (trial + 1)):
            save(folder, model, optimizer, number)
            finished[rank] = number
    except RuntimeError:  # The peer has died.
        die()


@on_ranks(1, backend=None, limit=300)
def test_sigkill_at_100_random_moments(rank, size, tmp_path):
    context, generator = multiprocessing.get_context("fork"), random.Random(0)
    finished, interrupted = context.RawArray("q", 2), 0
    start()  # Imports, once for all the trials.
    save(tmp_path, *start(), 0)
    for trial in range(1, 101):
        arguments = tmp_path, trial, generator.random(), finished
        job = [context.Process(target=save_until_killed, args=(r, *arguments)) for r in range(2)]
        for process in job:
            process.start()
        job[trial % 2].join()
        if trial % 4 < 2:  # In the other trials the survivor gets to clean up.
            job[1 - trial % 2].kill()
        job[1 - trial % 2].join()
        assert [process.exitcode for process in job] == [-signal.SIGKILL] * 2
        assert load(tmp_path) - max(finished) in (0, 1)
        leftovers = len(os.listdir(tmp_path)) - 2
        assert leftovers <= 1
        interrupted += leftovers
    assert interrupted >= 10
    save(tmp_path, *start(), 0)
    assert sorted(os.listdir(tmp_path)) == [INDEX, read_index(tmp_path)["folder"]]


def fill_the_disk_at_every_stage(rank, size, folder):
    model, optimizer = start()
    save(folder, model, optimizer, 0)
    kept, causes = sorted(os.listdir(folder)), set()
    needed = sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
    for room in [0, needed // 2, *range(needed - 16384, needed + 4096, 4096)]:
        dist.barrier()
        if rank == 0:
            (folder.parent / "ballast").write_bytes(b"")
            disk = os.statvfs(folder)
            (folder.parent / "ballast").write_bytes(bytes(disk.f_bavail * disk.f_frsize - room))
        try:
            save(folder, model, optimizer, 1)
            break
        except CheckpointError as error:
            assert "No space left on device" in str(error)
            causes.add("shard" if ".safetensors" in str(error) else "index")
        dist.barrier()
        assert (load(folder), sorted(os.listdir(folder))) == (0, kept)
    assert (load(folder), causes) == (1, {"shard", "index"})


@on_ranks(1, backend=None)
def test_a_full_disk(rank, size, tmp_path):
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_user_and_mount_namespaces = 0x10000000 | 0x20000
    if libc.unshare(new_user_and_mount_namespaces):
        pytest.skip("this machine allows no user namespaces")
    for name, text in [
        ("setgroups", "deny"),
        ("uid_map", f"0 {user} 1"),
        ("gid_map", f"0 {group} 1"),
    ]:
        Path("/proc/self", name).write_text(text)
    if libc.mount(b"tmpfs", bytes(tmp_path), b"tmpfs", 0, b"size=2m"):
        pytest.skip("this machine allows no mounts in a user namespace")
    run_ranks(fill_the_disk_at_every_stage, 2, folder=tmp_path / "run")


@on_ranks(3)
def test_one_rank_that_cannot_write_is_named_on_all(rank, size, tmp_path):
    model, optimizer = start()
    save(tmp_path, model, optimizer, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with pytest.raises(CheckpointError, match=r"rank 2: writing .*File too large"):
        save(tmp_path, model, optimizer, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load(tmp_path) == 1
    save(tmp_path, model, optimizer, 3)
    assert load(tmp_path) == 3


def test_all_is_on_the_disk_before_the_rename_and_the_rename_before_any_removal(
    tmp_path, monkeypatch
):
    folder = tmp_path / "new" / "run"
    events, fsync = [], os.fsync

    def record(descriptor):
        state = read_index(folder)["state"] if shoal.checkpoint.exists(folder) else None
        events.append(
            (Path(f"/proc/self/fd/{descriptor}").resolve(), state, len(shard_files(folder)))
        )
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    save(folder, *start(), 1)
    assert {tmp_path, tmp_path / "new"} <= {path for path, _, _ in events}
    events.clear()
    save(folder, *start(), 2)
    [shard] = shard_files(folder)
    before = {path for path, state, _ in events if state == 1}
    assert before == {shard, shard.parent / INDEX, shard.parent, folder}
    assert (folder, 2, 2) in events


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    names = ["model.safetensors", "index.json", "shoal-shards-backup/00000-00000.safetensors"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for number in range(2):
        save(tmp_path, *start(), number)
    assert [(tmp_path / name).read_text() for name in names] == names
    assert len(os.listdir(tmp_path)) == len(names) + 2


@on_ranks(1, backend=None)
def test_files_follow_the_umask(rank, size, tmp_path):
    os.umask(0o027)
    save(tmp_path, *start(), 1)
    files = [tmp_path / INDEX, *shard_files(tmp_path), shoal.export_model(tmp_path, tmp_path)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_jobs_that_save_and_load_at_once_do_not_disturb_each_other(tmp_path):
    save(tmp_path, *start(), 0)
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            (pool.submit(save, tmp_path, *start(), number), pool.submit(load, tmp_path))
            for number in range(20)
        ]
    assert all(saving.result() is None and 0 <= loading.result() < 20 for saving, loading in jobs)
    assert len(os.listdir(tmp_path)) == 2


def memory_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


@on_ranks(2)
def test_no_rank_holds_a_copy_of_the_model_or_touches_unused_state(rank, size, tmp_path):
    model = nn.ParameterList(torch.ones(2**20) for _ in range(48))
    optimizer = shoal.optim.AdamW(model.parameters())
    assert sum(parameter.mean() for parameter in model.requires_grad_(False)) == 48
    optimizer.step()
    for call in (shoal.save_checkpoint, shoal.load_checkpoint):
        # Maps the shared view of the weights, whose pages would otherwise count as growth.
        with optimizer._shards(overwriting=False) as shards:
            assert sum(shard.tensors["weight"].mean() for shard in shards) == 48
        Path("/proc/self/clear_refs").write_text("5")
        before = memory_mib("VmRSS")
        call(tmp_path, model, optimizer)
        assert memory_mib("VmHWM") - before < 64
