import os
import select
import signal

import pytest

SCRIPT = """
import os, signal, sys, time
import torch.distributed as dist
from shoal._command import run_command
from shoal.launch._spawn import spawn

def work():
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    yield pids
    if dist.get_rank() == 1:
        {fault}
    dist.barrier()

def command():
    with spawn(work, 2, "shoal") as reports:
        for pids in reports:
            print(*pids, flush=True)

# A shell starts background jobs, such as `make test &`, with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(run_command(command))
"""


@pytest.fixture
def stalled_job(start_python, tmp_path):
    """A job whose rank 0 waits for rank 1, and its ranks' ids. It must leave nothing behind."""
    job = start_python(
        "-c",
        SCRIPT.format(fault="time.sleep(600)"),
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    pids = [int(pid) for pid in job.stdout.readline().split()]
    assert len(pids) == 2
    handles = [os.pidfd_open(pid) for pid in pids]
    yield job, pids
    for handle in handles:
        assert select.select([handle], [], [], 60)[0], "a rank outlived its job"
        os.close(handle)
    assert not list(tmp_path.iterdir())


def test_the_first_failure_is_reported(run_python):
    finished = run_python("-c", SCRIPT.format(fault="raise ValueError('the cause')"))
    assert finished.returncode == 1
    assert finished.stderr.startswith("shoal: rank 1 failed:\n")
    assert finished.stderr.endswith("ValueError: the cause\n")


def test_a_killed_rank_is_named(stalled_job):
    job, pids = stalled_job
    os.kill(pids[1], signal.SIGKILL)
    assert job.communicate(timeout=60)[1] == "shoal: rank 1 was ended by signal 9 (Killed)\n"
    assert job.returncode == 1


def test_ctrl_c_ends_the_job_quietly(stalled_job):
    job, _ = stalled_job
    os.killpg(job.pid, signal.SIGINT)
    assert job.communicate(timeout=60)[1] == "shoal: interrupted\n"
    assert job.returncode == 130


def test_ranks_end_with_a_killed_parent(stalled_job):
    job, _ = stalled_job
    job.kill()
    # The ranks hold the job's output open, so this returns only when they are gone.
    assert job.communicate(timeout=60) == ("", "")
