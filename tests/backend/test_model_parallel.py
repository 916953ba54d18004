"""DTensor, functional collectives and pipelining, unchanged, on the backend."""

import itertools
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checks import assert_equal, ramp, ramp_sum
from ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import batch, make_model

QUICK_COMPILES = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
}


@on_ranks(3)
def test_dtensor_between_all_placements(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    placements = [Replicate(), Shard(0), Shard(1)]
    for source, target in itertools.product(placements, placements):
        x = distribute_tensor(ramp(rank, 7, 2), mesh, [source])
        assert_equal(x.redistribute(mesh, [target]).full_tensor(), ramp(0, 7, 2))
    for target in placements:
        x = DTensor.from_local(ramp(rank, 7, 2), mesh, [Partial()])
        assert_equal(x.redistribute(mesh, [target]).full_tensor(), ramp_sum(range(size), 7, 2))


@on_ranks(4)
def test_dtensor_on_a_mesh_of_two_dimensions(rank, size):
    mesh = init_device_mesh("cpu", (2, 2))
    a, b = ramp(0, 6, 8), ramp(0, 8, 5)
    left = distribute_tensor(a, mesh, [Shard(0), Shard(1)])
    right = distribute_tensor(b, mesh, [Replicate(), Shard(0)])
    assert_equal((left @ right).full_tensor(), a @ b)


@on_ranks(2)
def test_tensor_parallel_gradients(rank, size):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 5))

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model, reference = parallelize_module(make(), init_device_mesh("cpu", (size,)), plan), make()
    inputs, targets = batch(0)
    for module in (model, reference):
        nn.functional.mse_loss(module(inputs), targets).backward()
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in reference.parameters()]
    )


def functional_calls(x):
    group = dist.group.WORLD
    results = [
        functional.all_reduce(x, "sum", group),
        functional.all_reduce(x, "avg", group),
        functional.broadcast(x, 1, group),
        functional.all_gather_tensor(x, 0, group),
        functional.reduce_scatter_tensor(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        *functional.all_reduce_coalesced([x, x[:1]], "max", group),
    ]
    return [result + 1 for result in results]


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@on_ranks(2, limit=300, env=QUICK_COMPILES)
def test_functional_collectives(rank, size, compiler):
    if compiler == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs g++")
    function = functional_calls
    if compiler:
        # Finding out which vector instructions g++ has would take most of the test's time.
        options = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
        function = torch.compile(function, backend=compiler, fullgraph=True, options=options)

    for step in range(2):
        parts = [ramp(r + step, 4, 3) for r in range(size)]
        expected = [
            sum(parts),
            sum(parts) / size,
            parts[1],
            torch.cat(parts),
            sum(parts).chunk(size)[rank],
            torch.cat([part.chunk(size)[rank] for part in parts]),
            parts[-1],
            parts[-1][:1],
        ]
        assert_equal(function(parts[rank]), [x + 1 for x in expected])


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@on_ranks(3)
def test_pipeline_gradients(rank, size, schedule):
    layers = slice(2 * rank, 2 * rank + 2)
    module, reference = make_model()[layers], make_model()
    stage = pipelining.PipelineStage(module, rank, size, torch.device("cpu"))
    pipeline = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)

    for step in range(2):
        inputs, targets = batch(step)
        module.zero_grad()
        reference.zero_grad()
        pipeline.step(*([inputs] if rank == 0 else []), target=targets if rank == 2 else None)
        nn.functional.mse_loss(reference(inputs), targets).backward()
        torch.testing.assert_close(
            [p.grad for p in module.parameters()], [p.grad for p in reference[layers].parameters()]
        )
