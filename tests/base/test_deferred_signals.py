"""shoal._signals. Each test has a process of its own to signal."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist
from ranks import exchange, on_ranks

from shoal._signals import deferred_signals


def signal_me(number):
    os.kill(os.getpid(), number)


@on_ranks(1, backend=None)
def test_handlers_run_once_when_the_outermost_block_ends(rank, size):
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append("handler"))
    with pytest.raises(KeyboardInterrupt), deferred_signals():
        with deferred_signals():
            signal_me(signal.SIGINT)
        time.sleep(0.01)
        events.append("end")
    with pytest.raises(KeyError), deferred_signals():
        # The kernel may give a signal to any thread.
        other = threading.Thread(target=signal.raise_signal, args=(signal.SIGTERM,))
        other.start()
        other.join()
        events.append("raised")
        raise KeyError
    assert events == ["end", "raised", "handler"]
    signal.raise_signal(signal.SIGTERM)
    assert events[3:] == ["handler"]


@on_ranks(1, backend=None)
def test_a_handler_that_is_set_inside_the_block_stays(rank, size):
    events = []
    with deferred_signals():
        signal.signal(signal.SIGINT, lambda *_: events.append("handler"))
    signal.raise_signal(signal.SIGINT)
    assert events == ["handler"]


@on_ranks(1, backend=None)
def test_another_threads_block_holds_nothing(rank, size):
    inside = threading.Barrier(2)

    def block():
        with deferred_signals():
            inside.wait()
            inside.wait()

    threading.Thread(target=block, daemon=True).start()
    inside.wait()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    inside.wait()


@on_ranks(2)
def test_a_call_inside_the_block_outlasts_ctrl_c(rank, size):
    with pytest.raises(KeyboardInterrupt), deferred_signals():
        signal_me(signal.SIGINT)
        time.sleep(0.4 * rank)
        dist.barrier()
    dist.barrier()


@pytest.mark.parametrize(("why", "least", "most"), [("deadlock", 0, 3), ("absence", 10, 20)])
@on_ranks(2)
def test_ctrl_c_ends_a_stuck_wait_inside_the_block(rank, size, why, least, most):
    other = dist.new_group()
    start = time.monotonic()
    if rank == 0:
        with pytest.raises(KeyboardInterrupt), deferred_signals():
            signal_me(signal.SIGINT)
            dist.barrier()
        assert least < time.monotonic() - start < most
    if why == "deadlock":
        dist.barrier(other)
    exchange("interrupted", rank)
