"""What a program must give: DDP with torch.optim, or DeepSpeed, with all ranks in one process.

Shoal keeps float32 masters of bfloat16 weights, so the reference for those runs in float32.
"""

import contextlib
import copy

import torch
from programs.script import Script, make
from torch.nn.utils import clip_grad_norm_


class Replica(Script):
    """A rank on torch.optim. What the ranks do together is left to the caller."""

    def __init__(self, program, rank):
        is_double = program.setup.dtype == "float64"
        super().__init__(program, rank, torch.float64 if is_double else torch.float32)
        self.used = set()  # Since the last backward call that averaged.
        self.first = self  # Rank 0.

    def new_optimizer(self):
        optimizer = make(torch.optim, self.rule, self.param_groups())
        plain_step = optimizer.step

        def step():
            """With what Shoal's options and its guard add."""
            if all(p.grad is None or p.grad.isfinite().all() for p in self.trained):
                with self.clipping():
                    plain_step()

        optimizer.step = step
        return optimizer

    @contextlib.contextmanager
    def clipping(self):
        """max_grad_norm clips what the update uses, and leaves .grad as it is."""
        own = {p: p.grad for p in self.trained if p.grad is not None and self.setup.max_grad_norm}
        for parameter, gradient in own.items():
            parameter.grad = gradient.clone()
        if own:
            clip_grad_norm_(list(own), self.setup.max_grad_norm)
        yield
        for parameter, gradient in own.items():
            parameter.grad = gradient

    def run_backward(self, loss_of, syncs):
        loss = loss_of(self.model)
        trainable = {i: p for i, p in enumerate(self.parameters) if p.requires_grad}
        hooks = [p.register_hook(lambda _, i=i: self.used.add(i)) for i, p in trainable.items()]
        loss.backward()
        for hook in hooks:
            hook.remove()

    def step(self):
        self.optimizer.step()

    def barrier(self):
        pass

    def as_shared(self, name, buffer):
        """As the next forward call would find it."""
        return self.first.model.get_buffer(name)

    def save(self):
        self.checkpoint = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self):
        weights, state = copy.deepcopy(self.checkpoint)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


class EngineReplica(Replica):
    """DeepSpeed's meaning, as docs/deepspeed.md gives it."""

    micro_steps = 0
    has_reduced = False
    before_assignment = None  # DeepSpeed keeps these if an assigned .grad is set to None.

    @property
    def is_boundary(self):
        return (self.micro_steps + 1) % self.setup.accumulation == 0

    def run_backward(self, loss_of, syncs):
        super().run_backward(lambda model: loss_of(model) / self.setup.accumulation, syncs)
        self.has_reduced |= self.is_boundary
        self.before_assignment = None
        for parameter in self.parameters if self.layout.splits_weights else ():
            if parameter.grad is None and parameter.requires_grad and parameter.dim():
                parameter.grad = torch.zeros_like(parameter)

    def edit_gradients(self, how, chosen):
        self.before_assignment = self.before_assignment or {p: p.grad for p in self.trained}
        super().edit_gradients(how, chosen)

    def step(self):
        self.before_assignment = None
        if self.is_boundary:
            if self.layout.stage == 3 or any(p.grad is not None for p in self.trained):
                for parameter in self.trained:
                    if parameter.grad is None and parameter.requires_grad:
                        parameter.grad = torch.zeros_like(parameter)
            is_plain = self.layout.stage == 0 and self.setup.dtype == "float32"
            if is_plain and self.setup.max_grad_norm:
                clip_grad_norm_(self.parameters, self.setup.max_grad_norm)
            self.optimizer.step()
            self.model.zero_grad()
            self.has_reduced = False
        self.micro_steps += 1

    def zero_grad(self, owner, set_to_none=True):
        stage = self.layout.stage
        clears = {
            "script's": stage == 0 and self.setup.dtype == "float32",
            "optimizer": stage != 2,
        }.get(owner, stage < 2)
        if clears and not (stage == 1 and self.has_reduced):
            self.model.zero_grad(set_to_none or stage == 3)
        elif owner == "by hand":
            for parameter, gradient in (self.before_assignment or {}).items():
                parameter.grad = gradient
        if owner != "script's":
            self.before_assignment = None

    def clipped(self):
        return self.trained

    def as_shared(self, name, buffer):
        return buffer


@torch.no_grad()
def _broadcast(tensors_by_rank):
    for first, *others in zip(*tensors_by_rank, strict=True):
        for other in others:
            other.copy_(first)


def _average(replicas, indices):
    for index in indices:
        parameters = [replica.parameters[index] for replica in replicas]
        if gradients := [p.grad for p in parameters if p.grad is not None]:
            mean = sum(gradients) / len(replicas)
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = mean.clone()
                else:
                    parameter.grad.copy_(mean)


def emulate(program):
    """Each rank's log."""
    is_ddp = program.layout.stage is None
    kind = Replica if is_ddp else EngineReplica
    replicas = [kind(program, rank) for rank in range(program.layout.size)]
    _broadcast(replica.model.state_dict().values() for replica in replicas)
    for replica in replicas:
        replica.first = replicas[0]
        replica.start()
    has_synced = True
    for position, step in enumerate(program.steps):
        name, *arguments = step
        if name == "backward" and is_ddp and has_synced:
            _broadcast(replica.model.buffers() for replica in replicas)
        for replica in replicas:
            replica.run(position, step)
        if name == "backward" and (has_synced := not is_ddp or arguments[2:3] != [False]):
            _average(replicas, set().union(*(replica.used for replica in replicas)))
            for replica in replicas:
                replica.used.clear()
        elif name == "assign":
            _average(replicas, replicas[0].pick(arguments[1]))
    return [replica.finish() for replica in replicas]
