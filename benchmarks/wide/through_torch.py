"""torch.distributed against Gloo: every call and type, and the less common forms of a call."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.plan import Plan
from benchmarks.report import Targets
from benchmarks.wide.cells import Case, cases_of, plain_cases
from benchmarks.wide.timings import Timings
from shoal._command import CommandError
from shoal.bench.cells import ITEM_SIZES
from shoal.bench.lockstep import Lockstep
from shoal.bench.measure import Contender, measure, new_group
from shoal.bench.workload import Allocate, Call, Workload
from shoal.launch._spawn import spawn

_METHOD = """\
Gloo gets tensors with gaps wrong, and refuses int16. For those its time is that of the
call on a dense copy or in float32, with the copies. "In pieces" is 100 pieces."""

_PIECES = 100
_GLOO_LACKS = ("int16",)

# Makes the call on a group.
_Form = Callable[[Workload, dist.ProcessGroup], Call]


def _with_gaps(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(count, 2, dtype=dtype)[:, 0]


def _nearly_square(case: Case) -> Case:
    """With a count that is the product of two sides."""
    rows = math.isqrt(case.cell.count)
    return case._replace(cell=dataclasses.replace(case.cell, count=rows * (rows + 1)))


def _matrix(work: Workload) -> torch.Tensor:
    return work.output.view(math.isqrt(work.cell.count), -1)


def _transposed(work: Workload, group: dist.ProcessGroup) -> Call:
    if work.cell.collective == "broadcast":
        return partial(dist.broadcast, _matrix(work).t(), 0, group=group)
    return partial(dist.all_reduce, _matrix(work).t(), group=group)


def _coalesced(work: Workload, group: dist.ProcessGroup) -> Call:
    pieces = list(work.output.chunk(_PIECES))
    return lambda: group.allreduce_coalesced(pieces).wait()


def _in_flight(work: Workload, group: dist.ProcessGroup) -> Call:
    pieces = work.output.chunk(_PIECES)
    return lambda: [it.wait() for it in [group.allreduce([piece]) for piece in pieces]]


def _messages(work: Workload, group: dist.ProcessGroup) -> Call:
    peer = 1 - group.rank()
    calls = [
        partial(call, [piece], peer, tag)
        for call, whole in [(group.recv, work.output), (group.send, work.input)]
        for tag, piece in enumerate(whole.chunk(_PIECES))
    ]
    return lambda: [it.wait() for it in [call() for call in calls]]


def _of_lists(work: Workload, group: dist.ProcessGroup) -> Call:
    inputs, outputs = (list(it.chunk(work.cell.ranks)) for it in (work.input, work.output))
    if work.cell.collective == "all_gather":
        return partial(dist.all_gather, outputs, work.input, group=group)
    return partial(dist.reduce_scatter, work.output, inputs, group=group)


def _functional(work: Workload, group: dist.ProcessGroup) -> Call:
    ops: Any = torch.ops._c10d_functional
    return lambda: ops.wait_tensor(ops.all_reduce_(work.output, "sum", group.group_name))


def _on_a_copy(work: Workload, group: dist.ProcessGroup) -> Call:
    """What a user of Gloo writes for a layout or type that it gets wrong or refuses."""
    dtype = torch.float32 if work.cell.dtype in _GLOO_LACKS else work.input.dtype
    dense = Workload(work.cell, lambda count, **_: torch.empty(count, dtype=dtype))
    inner = dense.call_on(group)
    if work.cell.collective != "broadcast":
        return lambda: (dense.input.copy_(work.input), inner(), work.output.copy_(dense.output))
    if group.rank() == 0:
        return lambda: (dense.input.copy_(work.input), inner())
    return lambda: (inner(), work.output.copy_(dense.output))


_FORMS: dict[str, tuple[str, _Form, Allocate]] = {
    **{
        f"{name} with gaps": (name, Workload.call_on, _with_gaps)
        for name in ("all_reduce", "all_gather", "broadcast")
    },
    "all_reduce, transposed": ("all_reduce", _transposed, torch.empty),
    "broadcast, transposed": ("broadcast", _transposed, torch.empty),
    "all_reduce in pieces, coalesced": ("all_reduce", _coalesced, torch.empty),
    "all_reduce in pieces, all in flight": ("all_reduce", _in_flight, torch.empty),
    "exchange in pieces, all in flight": ("exchange", _messages, torch.empty),
    "all_gather into a list": ("all_gather", _of_lists, torch.empty),
    "reduce_scatter of a list": ("reduce_scatter", _of_lists, torch.empty),
    "functional all_reduce": ("all_reduce", _functional, torch.empty),
}


def run(plan: Plan, targets: Targets) -> None:
    timings = Timings("torch.distributed over Gloo", _METHOD)
    for ranks in plan.wide_ranks:
        cases = plain_cases(plan, ranks, [dtype for dtype in ITEM_SIZES if dtype != "float32"])
        for name, (collective, form, _) in _FORMS.items() if ranks == 2 else ():
            found = cases_of(plan, name, collective, "float32", ranks)
            cases += map(_nearly_square, found) if form is _transposed else found
        work = partial(_measure, cases, Lockstep(ranks), plan.seconds)
        with spawn(work, ranks, "shoal") as results:
            for case, seconds in results:
                timings.add_best(case.name, case.size, seconds)
    timings.print(targets)


def _measure(
    cases: list[Case], lockstep: Lockstep, seconds: float
) -> Iterator[tuple[Case, dict[str, float]]]:
    ours, gloo = new_group("shoal"), new_group("gloo")
    for case in cases:
        _, form, allocate = _FORMS.get(case.name, ("", Workload.call_on, torch.empty))
        ways: dict[str, tuple[_Form, dist.ProcessGroup]] = {"Shoal": (form, ours)}
        if allocate is _with_gaps or case.cell.dtype in _GLOO_LACKS:
            ways["Gloo"] = _on_a_copy, gloo
        else:
            ways["Gloo"] = form, gloo
        contenders = [
            Contender(name, lambda work, way=way: way[0](work, way[1]), allocate)  # type: ignore[misc]
            for name, way in ways.items()
        ]
        results = measure(case.cell, contenders, lockstep, seconds)
        if wrong := [result.contender for result in results if not result.correct]:
            raise CommandError(f"{' and '.join(wrong)} got {case.name} of {case.size} wrong")
        yield case, {result.contender: result.microseconds / 1e6 for result in results}
