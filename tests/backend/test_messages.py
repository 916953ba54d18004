"""send and recv, and the collectives that carry Python objects."""

import pytest
import torch
import torch.distributed as dist
from checks import MIB, assert_equal, assert_group_works, group_fails, ramp
from ranks import fetch, on_ranks, post, wait_until

import shoal


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
@on_ranks(2, 3)
def test_ring(rank, size, shared):
    allocate = shoal.empty if shared else torch.empty
    before, after = (rank - 1) % size, (rank + 1) % size
    for count in (0, 1, 1001, 2 * MIB + 3):
        x = allocate(count)
        operations = [
            dist.P2POp(dist.isend, allocate(count).copy_(ramp(rank, count)), after),
            dist.P2POp(dist.irecv, x, before),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        assert_equal(x, ramp(before, count))


@on_ranks(2)
def test_strided_messages(rank, size):
    if rank == 0:
        dist.send(ramp(0, 4, 5).t(), 1)
        return
    x, expected = torch.zeros(2, 5, 8)
    assert dist.recv(x[:, ::2], 0) == 0
    expected[:, ::2] = ramp(0, 4, 5).t()
    assert_equal(x, expected)


@on_ranks(2)
def test_tags_match_in_any_order_and_each_tag_keeps_its_order(rank, size):
    tags, repeats = [0, 7, 2**31 - 1], 100
    if rank == 0:
        works = [dist.isend(torch.tensor([t, i]), 1, tag=t) for t in tags for i in range(repeats)]
        for work in works:
            work.wait()
        return
    x = torch.empty(2, dtype=torch.int64)
    for tag in reversed(tags):
        for index in range(repeats):
            dist.recv(x, 0, tag=tag)
            assert x.tolist() == [tag, index]


@on_ranks(4)
def test_any_source(rank, size):
    if rank != 0:
        for tag in (1, 2):
            dist.send(ramp(rank + tag, 20_000), 0, tag=tag)
        return
    for tag in (1, 2):
        senders = []
        for _ in range(1, size):
            x = torch.empty(20_000)
            senders.append(dist.recv(x, tag=tag))
            assert_equal(x, ramp(senders[-1] + tag, 20_000))
        assert sorted(senders) == [1, 2, 3]


@on_ranks(3)
def test_any_source_in_a_subgroup_gives_the_global_rank(rank, size):
    group = dist.new_group([1, 2])
    if rank == 2:
        dist.send(torch.ones(1), 1, group)
    elif rank == 1:
        assert dist.recv(torch.empty(1), group=group) == 2


@on_ranks(2)
def test_polling_alone_completes_a_message(rank, size):
    x = ramp(rank, MIB)
    if rank == 0:
        fetch("posted")
        work = dist.isend(x, 1)
    else:
        work = dist.irecv(x, 0)
        assert not work.is_completed()
        post("posted")
    wait_until(work.is_completed)
    assert_equal(x, ramp(0, MIB))


@on_ranks(2)
def test_pending_message_does_not_hold_up_collectives(rank, size):
    x = ramp(rank, 100)
    work = dist.irecv(x, 1) if rank == 0 else None
    assert_group_works()
    (work or dist.isend(x, 0)).wait()
    assert_equal(x, ramp(1, 100))


@pytest.mark.parametrize(
    ("count", "dtype", "shown"),
    [(9, torch.float32, "float32[9]"), (8, torch.int32, "int32[8]")],
    ids=["count", "dtype"],
)
@on_ranks(2)
def test_receive_that_does_not_fit_the_send(rank, size, count, dtype, shown):
    with group_fails() as caught:
        if rank == 0:
            dist.send(torch.ones(8), 1)
        else:
            dist.recv(torch.empty(count, dtype=dtype), 0)
    assert "float32[8]" in str(caught.value)
    assert shown in str(caught.value)


@on_ranks(1, 3)
def test_objects(rank, size):
    objects = [{"rank": r, "text": "x" * 40_000 * r} for r in range(size)]
    root = size - 1

    gathered = [None] * size
    dist.all_gather_object(gathered, objects[rank])
    assert gathered == objects

    gathered = [None] * size if rank == root else None
    dist.gather_object(objects[rank], gathered, root)
    assert gathered == (objects if rank == root else None)

    received = list(objects) if rank == root else [None] * size
    dist.broadcast_object_list(received, root)
    assert received == objects

    received = [None]
    dist.scatter_object_list(received, objects if rank == root else None, root)
    assert received == [objects[rank]]


@on_ranks(2)
def test_objects_as_messages(rank, size):
    objects = ["text", {1: None}]
    if rank == 0:
        dist.send_object_list(objects, 1)
        return
    received = [None, None]
    assert dist.recv_object_list(received, 0) == 0
    assert received == objects
