"""The harness must not let a broken rank pass, or leave a process."""

import os
import select
import time

import pytest
from ranks import die, run_ranks


def misbehave(rank, size, how):
    if rank == 1:
        if how == "asserts":
            assert rank == size
        elif how == "dies":
            die()
        elif how == "hangs":
            time.sleep(60)


@pytest.mark.parametrize(
    ("how", "options", "report"),
    [
        ("asserts", {}, "assert rank == size.*size = 2"),
        ("dies", {}, "status -9, not 0"),
        ("hangs", {"limit": 1}, "limit of 1 s"),
        ("lives", {"killed": {1}}, "status 0, not -9"),
    ],
)
def test_broken_rank_fails_the_test(how, options, report):
    with pytest.raises(pytest.fail.Exception, match=f"(?s)rank 1 of 2.*{report}"):
        run_ranks(misbehave, 2, backend=None, how=how, **options)


def leave_a_child(rank, size, fifo):
    os.open(fifo, os.O_WRONLY)
    if os.fork() == 0:
        time.sleep(60)
        os._exit(0)
    return os.environ["GREETING"]


def test_results_come_back_and_children_are_killed(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        results = run_ranks(leave_a_child, 2, backend=None, env={"GREETING": "hi"}, fifo=fifo)
        assert results == ["hi", "hi"]
        # The pipe reads as ended once no child holds it open.
        assert select.select([reader], [], [], 10)[0]
