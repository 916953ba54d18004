"""torch.distributed's three large collectives, with a narrow format between nodes."""

from typing import Any

import torch
import torch.distributed as dist

from shoal._native import native
from shoal._topology import backend_of
from shoal._wire import Wire, wire_format

_Op = dist.ReduceOp | dist.ReduceOp.RedOpType


class Feedback:
    """Adds what one reduction's rounding has lost to the next. Use one for each tensor."""

    def __init__(self) -> None:
        self._residuals = native.Residuals()


def _reduction(op: _Op, wire: Wire, feedback: Feedback | None) -> tuple[Any, ...]:
    return op, wire_format(wire), feedback._residuals if feedback else None


def _finish(work: dist.Work, async_op: bool) -> dist.Work | None:
    if async_op:
        return work
    work.wait()
    return None


def all_reduce(
    tensor: torch.Tensor,
    op: _Op = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    wire: Wire = "float8",
    feedback: Feedback | None = None,
) -> dist.Work | None:
    """As `dist.all_reduce`, for SUM, AVG and PREMUL_SUM."""
    work = native.narrow_all_reduce(backend_of(group), tensor, *_reduction(op, wire, feedback))
    return _finish(work, async_op)


def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    op: _Op = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    wire: Wire = "float8",
    feedback: Feedback | None = None,
) -> dist.Work | None:
    """As `dist.reduce_scatter_tensor`, for SUM, AVG and PREMUL_SUM."""
    reduction = _reduction(op, wire, feedback)
    work = native.narrow_reduce_scatter(backend_of(group), output, input, *reduction)
    return _finish(work, async_op)


def all_gather(
    output: torch.Tensor,
    input: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    wire: Wire = "float8",
) -> dist.Work | None:
    """As `dist.all_gather_into_tensor`. A rank's own part is rounded too, so that all agree."""
    work = native.narrow_all_gather(backend_of(group), output, input, wire_format(wire))
    return _finish(work, async_op)
