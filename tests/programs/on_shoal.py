"""Programs on shoal.optim and on the engine."""

import contextlib
import os

import torch
import torch.distributed as dist
from programs.script import Script, make

import shoal


class OnOptimizer(Script):
    def __init__(self, program, rank, folder):
        super().__init__(program, rank, self.dtype_of(program.setup), program.layout.device)
        self.folder, self.children = folder, []

    @staticmethod
    def dtype_of(setup):
        return getattr(torch, setup.dtype)

    def new_optimizer(self):
        return make(
            shoal.optim,
            self.rule,
            self.param_groups(),
            max_grad_norm=self.setup.max_grad_norm,
            loss_scale=self.setup.loss_scale,
            offload=self.layout.offload,
        )

    def run_backward(self, loss_of, syncs):
        with contextlib.nullcontext() if syncs else self.optimizer.no_sync():
            self.optimizer.backward(loss_of(self.model))

    def step(self):
        self.optimizer.step()

    def barrier(self):
        dist.barrier()

    def save(self):
        shoal.save_checkpoint(self.folder, self.model, self.optimizer)

    def load(self):
        shoal.load_checkpoint(self.folder, self.model, self.optimizer)

    def fork(self):
        """The child looks at its weights again when the program ends."""
        at_birth = [parameter.tolist() for parameter in self.parameters]
        waits, wakes = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.read(waits, 1)
                os._exit([parameter.tolist() for parameter in self.parameters] != at_birth)
            finally:
                os._exit(2)
        os.close(waits)
        self.children.append((child, wakes))

    def finish(self):
        for child, wakes in self.children:
            os.write(wakes, b"!")
            os.close(wakes)
            assert os.waitpid(child, 0)[1] == 0, "a forked child's weights have changed"
        return self.log


class OnEngine(OnOptimizer):
    """`optimizer` is the script's own, which stays in use."""

    @staticmethod
    def dtype_of(setup):
        return torch.float32

    def new_optimizer(self):
        offload = {"device": "cpu" if self.layout.offload else "none"}
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": self.setup.accumulation,
            "gradient_clipping": self.setup.max_grad_norm or 0,
            "bf16": {"enabled": self.setup.dtype == "bfloat16"},
            "zero_optimization": {"stage": self.layout.stage, "offload_optimizer": offload},
        }
        own = make(torch.optim, self.rule, self.param_groups())
        self.engine = shoal.initialize(model=self.model, optimizer=own, config=config)[0]
        current = dict(zip(self.parameters, self.model.parameters(), strict=True))
        self.parameters = list(current.values())
        self.groups = [[current[parameter] for parameter in self.groups[0]]]
        return own

    def add_param_group(self):
        super().add_param_group()  # With the object from before initialize().
        self.groups[-1] = list(self.optimizer.param_groups[-1]["params"])

    def run_backward(self, loss_of, syncs):
        with contextlib.nullcontext() if syncs else self.engine.no_sync():
            self.engine.backward(loss_of(self.engine))

    def step(self):
        self.engine.step()

    def zero_grad(self, owner, set_to_none=True):
        if owner == "by hand":
            for parameter in self.parameters:
                parameter.grad = None
            return
        owners = {"optimizer": self.engine.optimizer, "script's": self.optimizer}
        {"engine": self.engine, "model": self.model, **owners}[owner].zero_grad(set_to_none)

    def clipped(self):
        return self.trained

    def save(self):
        self.engine.save_checkpoint(self.folder, "saved")

    def load(self):
        self.engine.load_checkpoint(self.folder)
