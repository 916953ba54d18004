"""Programs on the real DistributedDataParallel, which the emulation is checked against."""

import contextlib

import torch.distributed as dist
from programs.reference import Replica
from torch.nn.parallel import DistributedDataParallel


class OnDdp(Replica):
    def __init__(self, program, rank, folder):
        super().__init__(program, rank)

    def start(self):
        self.wrap(init_sync=True)
        super().start()

    def wrap(self, init_sync):
        self.wrapped = None  # Its hooks go with it.
        self.wrapped = DistributedDataParallel(
            self.model, find_unused_parameters=True, init_sync=init_sync
        )

    def freeze(self, chosen):
        """DDP must be made again to see it."""
        super().freeze(chosen)
        self.wrap(init_sync=False)

    def run_backward(self, loss_of, syncs):
        with contextlib.nullcontext() if syncs else self.wrapped.no_sync():
            loss_of(self.wrapped).backward()

    def assign(self, seed, chosen, differs=False):
        super().assign(seed, chosen, differs)
        for parameter in self.pick(chosen).values():
            if differs and parameter.requires_grad:
                dist.all_reduce(parameter.grad.div_(self.layout.size))

    def as_shared(self, name, buffer):
        dist.broadcast(buffer := buffer.clone(), 0)
        return buffer
