"""A communication hook for DistributedDataParallel."""

from typing import Any

import torch
import torch.distributed as dist

from shoal._topology import backend_of
from shoal._wire import Wire, wire_format
from shoal.float8._collectives import Feedback, all_reduce


class HookState:
    """For `model.register_comm_hook(HookState(), ddp_hook)`. Give it DDP's process group."""

    def __init__(
        self, process_group: dist.ProcessGroup | None = None, wire: Wire = "float8"
    ) -> None:
        backend_of(process_group)
        wire_format(wire)
        self.process_group = process_group
        self.wire = wire
        self._buckets: dict[int, tuple[list[int], Feedback]] = {}

    def _feedback_for(self, bucket: dist.GradBucket) -> Feedback:
        # DDP fills its buckets anew after the first step.
        members = [parameter.data_ptr() for parameter in bucket.parameters()]
        known = self._buckets.get(bucket.index())
        if known is None or known[0] != members:
            known = self._buckets[bucket.index()] = members, Feedback()
        return known[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """DDP can be pickled with its hook, if it is on the default group."""
        group = None if self.process_group is dist.group.WORLD else self.process_group
        return HookState, (group, self.wire)


def ddp_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages the gradients with a narrow format between nodes, and with error feedback."""
    gradients, group = bucket.buffer(), state.process_group
    work: Any
    if gradients.is_sparse:
        work = dist.all_reduce(gradients, dist.ReduceOp.AVG, group, async_op=True)
    else:
        feedback = state._feedback_for(bucket)
        work = all_reduce(
            gradients, dist.ReduceOp.AVG, group, async_op=True, wire=state.wire, feedback=feedback
        )
    return work.get_future().then(lambda future: future.value()[0])  # type: ignore[no-any-return]
