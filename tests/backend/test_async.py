"""Work handles, futures, coalescing and threads."""

import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from checks import (
    all_gather_single,
    assert_equal,
    assert_group_works,
    needs,
    ramp,
    ramp_sum,
    reduce_scatter_single,
)
from ranks import fetch, on_ranks, post, wait_until


@on_ranks(2)
def test_work_completes_by_itself_and_only_after_the_peer_arrives(rank, size):
    x = ramp(rank, 1000)
    if rank == 1:
        fetch("issued")
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        post("issued")
    wait_until(work.is_completed)
    assert_equal(x, ramp_sum(range(size), 1000))


@on_ranks(3)
def test_calls_run_in_the_order_issued(rank, size):
    x = ramp(rank, 50_000)
    works = [dist.all_reduce(x, async_op=True), dist.all_reduce(x, async_op=True)]
    dist.all_reduce(x)
    assert_equal(x, size * size * ramp_sum(range(size), 50_000))
    assert all(work.wait() for work in reversed(works))


@on_ranks(2)
def test_call_goes_on_when_its_handle_and_input_are_dropped(rank, size):
    outputs = torch.zeros(20, size, 10_000)
    for step, output in enumerate(outputs):
        all_gather_single(output.view(-1), ramp(rank + step, 10_000), async_op=True)
    gc.collect()
    dist.barrier()
    for step, output in enumerate(outputs):
        assert_equal(output, torch.stack([ramp(r + step, 10_000) for r in range(size)]))


@on_ranks(2)
def test_wait_with_a_timeout_gives_up(rank, size):
    if rank == 1:
        fetch("gave up")
        return
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(RuntimeError, match=r"(?i)time"):
        work.wait(timedelta(milliseconds=100))
    post("gave up")


@on_ranks(2)
def test_futures_hold_the_outputs(rank, size):
    def result_of(work):
        return work.get_future().wait()

    parts = [ramp(r, 4) for r in range(size)]
    mine, total = parts[rank], sum(parts)
    assert_equal(result_of(dist.all_reduce(mine.clone(), async_op=True)), [total])
    assert_equal(result_of(dist.broadcast(mine.clone(), 1, async_op=True)), [parts[1]])
    work = dist.all_gather([torch.empty(4) for _ in parts], mine, async_op=True)
    assert_equal(result_of(work), parts)
    work = all_gather_single(torch.empty(8), mine, async_op=True)
    assert_equal(result_of(work), [torch.cat(parts)])
    work = reduce_scatter_single(torch.empty(2), mine, async_op=True)
    assert_equal(result_of(work), [total.chunk(size)[rank]])
    assert not result_of(dist.barrier(async_op=True))


@pytest.mark.parametrize("inner", ["blocking", "work", "future"])
@on_ranks(3)
def test_callbacks_make_further_calls(rank, size, inner):
    def reduce_again(future):
        [x] = future.value()
        work = dist.all_reduce(x, async_op=inner != "blocking")
        if inner != "blocking":
            (work if inner == "work" else work.get_future()).wait()
        return [x]

    for _ in range(20):
        future = dist.all_reduce(ramp(rank, 100), async_op=True).get_future()
        [x] = future.then(reduce_again).then(reduce_again).wait()
        assert_equal(x, size * size * ramp_sum(range(size), 100))


@on_ranks(2)
def test_callback_that_raises_leaves_the_group_usable(rank, size):
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        future.then(lambda _: 1 / 0).wait()
    assert_group_works()


@pytest.mark.parametrize("async_ops", [False, True])
@on_ranks(3)
def test_coalescing_manager(rank, size, async_ops):
    def coalesce(collective, *argument_lists):
        with dist._coalescing_manager(async_ops=async_ops) as manager:
            for arguments in zip(*argument_lists, strict=True):
                collective(*arguments)
        manager.wait()

    counts = [3, 0, 30_000]
    inputs = [ramp(rank, n) for n in counts]
    totals = [ramp_sum(range(size), n) for n in counts]

    outputs = [torch.empty(n * size) for n in counts]
    coalesce(all_gather_single, outputs, inputs)
    assert_equal(outputs, [torch.cat([ramp(r, n) for r in range(size)]) for n in counts])

    outputs = [torch.empty(n // size) for n in counts]
    coalesce(reduce_scatter_single, outputs, inputs)
    assert_equal(outputs, [total.tensor_split(size)[rank] for total in totals])

    coalesce(dist.all_reduce, inputs)
    assert_equal(inputs, totals)


@on_ranks(3)
def test_threads_each_with_a_group(rank, size):
    def work(group):
        for step in range(30):
            assert_group_works(group, count=1 + 997 * step)

    groups = [dist.new_group() for _ in range(3)]
    with ThreadPoolExecutor(len(groups)) as pool:
        list(pool.map(work, groups))


@on_ranks(2)
def test_threads_sharing_a_group(rank, size):
    # The calls are alike, so they match in whichever order each rank's threads make them.
    def work(thread):
        for _ in range(50):
            x = ramp(rank, 5000)
            handle = dist.all_reduce(x, async_op=thread % 2 == 1)
            if handle:
                handle.wait()
            assert torch.equal(x, ramp_sum(range(size), 5000))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@on_ranks(2)
def test_waiting_releases_the_interpreter(rank, size):
    if rank == 1:
        fetch("another thread ran")
        assert_group_works()
        return
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(assert_group_works)
        time.sleep(0.1)
        post("another thread ran")
        blocked.result()


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_profiler_shows_calls(rank, size, async_op):
    x = torch.ones(6)
    calls = {
        "all_reduce": lambda **options: dist.all_reduce(x, **options),
        "broadcast": lambda **options: dist.broadcast(x, 0, **options),
        "all_gather": lambda **options: dist.all_gather([x.clone(), x.clone()], x, **options),
        "all_to_all": lambda **options: dist.all_to_all_single(x.clone(), x, **options),
        "barrier": dist.barrier,
    }
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        for call in calls.values():
            if work := call(async_op=async_op):
                work.wait()
        (dist.send if rank == 0 else dist.recv)(x, 1 - rank)

    prefix = f"{dist.get_backend()}:"
    events = [event for event in profile.events() if event.name.startswith(prefix)]
    names = [event.name.removeprefix(prefix) for event in events]
    assert names == [*calls, "send" if rank == 0 else "recv"]
    assert events[0].input_shapes == [[6]]


@needs("_maybe_attach_flight_recorder")
@on_ranks(2, env={"TORCH_FR_BUFFER_SIZE": "10"})
def test_flight_recorder_shows_no_finished_call_as_active(rank, size):
    assert dist.all_reduce(torch.ones(1)) is None
    dist.barrier(async_op=True).wait()
    trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(backend=dist.get_backend()))
    assert [entry["retired"] for entry in trace["entries"]] == [True, True]
