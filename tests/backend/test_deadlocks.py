"""Ranks that wait for each other in different groups, and the signal handlers that part them."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import exchange, on_ranks, run_ranks

# The last has a node whose second rank has no link of its own, and leaders with none between them.
LAYOUTS = [[0, 0], [0, 1], [0, 1, 1, 2, 3, 4, 5]]
LONGER_THAN_THE_GRACE = 4


def run_on(nodes, function, **arguments):
    run_ranks(function, len(nodes), nodes=nodes, timeout=30, **arguments)


def signal_me(number, after):
    threading.Timer(after, os.kill, (os.getpid(), number)).start()


def wait_in(kind, group, peer):
    x = torch.ones(3)
    if kind == "all_reduce":
        dist.all_reduce(x, group=group)
    elif kind == "async":
        dist.all_reduce(x, group=group, async_op=True).wait()
    else:
        getattr(dist, kind)(x, peer, group=group)


def deadlock(rank, size, kind, same_group=False):
    odd_one = min(2, size - 1)
    other = None if same_group else dist.new_group(group_desc="other")
    with pytest.raises(dist.DistBackendError, match="deadlocked") as raised:
        wait_in(kind, other, 0) if rank == odd_one else dist.barrier()
    text = str(raised.value)
    assert 'barrier(), call 1 of group "default"' in text
    assert f"rank {odd_one}" in text and f"{kind.replace('async', 'all_reduce')}(float32[3]" in text
    for group in (None, other):
        with pytest.raises(dist.DistBackendError, match="deadlocked"):
            dist.barrier(group)
    exchange("failed", rank)


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [*zip(LAYOUTS, ["async", "recv", "all_reduce"], strict=True), ([0, 0], "send")],
    ids=str,
)
def test_a_deadlock_fails_both_groups_and_names_both_calls(nodes, kind):
    run_on(nodes, deadlock, kind=kind, same_group=kind == "send")


def handler_joins_peer(rank, size, kind):
    saving, saved = dist.new_group(), []

    def save(*_):
        x = torch.ones(1)
        dist.all_reduce(x, group=saving)
        time.sleep(LONGER_THAN_THE_GRACE if rank == 0 and kind == "all_reduce" else 0)
        saved.append(x.item())

    signal.signal(signal.SIGTERM, save)
    exchange("ready", rank)
    if rank == 0:
        signal_me(signal.SIGTERM, 0.2)
        wait_in(kind, None, 1)
    else:
        signal.raise_signal(signal.SIGTERM)
        wait_in("send" if kind == "recv" else kind, None, 0)
    assert saved == [size]
    dist.barrier()


@pytest.mark.parametrize("kind", ["all_reduce", "recv"])
@pytest.mark.parametrize("nodes", LAYOUTS[:2], ids=str)
def test_a_blocked_rank_runs_its_handler_when_a_peer_waits_in_its_own(nodes, kind):
    run_on(nodes, handler_joins_peer, kind=kind)


@on_ranks(2)
def test_a_handler_cannot_use_the_group_that_it_interrupted(rank, size):
    other = dist.new_group()

    def handler(*_):
        with pytest.raises(ValueError, match="signal handler"):
            dist.barrier()
        dist.barrier(other)

    if rank == 0:
        signal.signal(signal.SIGUSR1, handler)
        signal_me(signal.SIGUSR1, 0.2)
    else:
        dist.barrier(other)
    dist.barrier()


@on_ranks(2)
def test_short_of_a_deadlock_handlers_wait_for_the_call(rank, size):
    handled = []
    dist.new_group()
    if rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: handled.append(time.monotonic()))
        signal_me(signal.SIGTERM, 0.1)
    else:
        time.sleep(0.7)
    came = time.monotonic()
    dist.barrier()
    last_came = max(exchange("came", rank, came))
    assert rank != 0 or handled[0] > last_came


def slow_third_rank(rank, size):
    """Ranks 0 and 1 wait in different groups, and each has started the other's call."""
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(1), torch.ones(1)]
    time.sleep(LONGER_THAN_THE_GRACE * (rank == 2))
    works = [
        dist.all_reduce(x, group=group, async_op=True)
        for x, group in zip(tensors, groups, strict=True)
    ]
    for work in works[:: -1 if rank == 1 else 1]:
        work.wait()
    assert [x.item() for x in tensors] == [size, size]


@pytest.mark.parametrize("nodes", [[0, 0, 0], [0, 1, 1]], ids=str)
def test_a_slow_rank_and_asynchronous_calls_are_no_deadlock(nodes):
    run_on(nodes, slow_third_rank)


@on_ranks(2)
def test_a_thread_may_make_the_missing_call_late(rank, size):
    groups, x, y = [dist.new_group(), dist.new_group()], torch.ones(1), torch.ones(1)
    late = threading.Timer(1, dist.all_reduce, (y,), {"group": groups[1 - rank]})
    late.start()
    dist.all_reduce(x, group=groups[rank])
    late.join()
    assert x.item() == y.item() == size


@on_ranks(2)
def test_ranks_may_both_receive_while_their_threads_are_slow_to_send(rank, size):
    late = threading.Timer(LONGER_THAN_THE_GRACE, dist.send, (torch.tensor([rank]), 1 - rank))
    late.start()
    x = torch.tensor([-1])
    dist.recv(x, 1 - rank)
    late.join()
    assert x.item() == 1 - rank


@pytest.mark.parametrize("kind", ["all_reduce", "async", "recv"])
@on_ranks(3)
def test_ctrl_c_gives_keyboard_interrupt_on_every_rank(rank, size, kind):
    exchange("ready", rank)
    with pytest.raises(KeyboardInterrupt):
        signal_me(signal.SIGINT, 0.2 + 0.3 * rank)
        time.sleep(30) if rank == 2 else wait_in(kind, None, 2)
    exchange("interrupted", rank)
