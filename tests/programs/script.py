"""The habits of training scripts, written once for Shoal and for the references.

A Script is one rank's side of a program. What it sees goes into its log, and logs are compared.
"""

import copy
import math
from collections import defaultdict

import torch
from programs.model import COUNT, Model, noise
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

# A large eps keeps Adam from magnifying the rounding errors of gradients near zero.
RULES = {
    "sgd": ("SGD", {"lr": 0.25}),
    "momentum": ("SGD", {"lr": 0.125, "momentum": 0.75, "dampening": 0.25, "weight_decay": 0.125}),
    "nesterov": ("SGD", {"lr": 0.125, "momentum": 0.5, "nesterov": True}),
    "adam": ("Adam", {"lr": 0.25, "eps": 0.25, "weight_decay": 0.125, "betas": (0.75, 0.875)}),
    "amsgrad": ("Adam", {"lr": 0.25, "eps": 0.25, "amsgrad": True, "betas": (0.5, 0.5)}),
    "adamw": ("AdamW", {"lr": 0.25, "eps": 0.25, "weight_decay": 0.25}),
}

READS = {
    "presence": lambda grad: 1,
    "clone": lambda grad: grad.clone(),
    "index": lambda grad: grad[-1],
    "data": lambda grad: grad.data.flatten()[::2],
    "numpy": lambda grad: grad.cpu().numpy() if grad.itemsize > 2 else grad.tolist(),
    "norm": lambda grad: grad.norm(),
    "largest": lambda grad: torch.linalg.vector_norm(grad, math.inf),
    "norm 1": lambda grad: grad.norm(1),
    "deepcopy": copy.deepcopy,
}

EDITS = {
    "scale": lambda p: p.grad.mul_(0.5),
    "divide": lambda p: p.grad.data.div_(torch.tensor(-2.0, device=p.device)),
    "zero": lambda p: p.grad.zero_(),
    "decay": lambda p: p.grad.add_(p.detach(), alpha=0.25),
    "tanh": lambda p: p.grad.tanh_(),
    "index": lambda p: p.grad.__setitem__(0, 0.5),
    "view": lambda p: p.grad.view(-1)[1::2].neg_(),
    "data": lambda p: setattr(p.grad, "data", p.grad.data * 0.5 + 0.25),
    "replace": lambda p: setattr(p, "grad", p.grad * 0.5),
    "none": lambda p: setattr(p, "grad", None),
}

KEEPS = {
    "itself": lambda grad: grad,
    "detach": lambda grad: grad.detach(),
    "view": lambda grad: grad.view(grad.shape),
    "clone": lambda grad: grad.clone(),
}

WEIGHT_EDITS = {
    "scale": lambda p: p.mul_(0.5),
    "data": lambda p: p.data.clamp_(-0.5, 0.5),
    "index": lambda p: p.__setitem__(0, 0.75),
    "copy": lambda p: p.copy_(noise(p.shape, 9).to(p.device)),
}


def make(library, rule, parameters, **options):
    kind, settings = RULES[rule]
    return getattr(library, kind)(parameters, **settings, **options)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


class Script:
    """A subclass gives `new_optimizer`, `run_backward`, `step`, `barrier`, `save` and `load`.

    An argument `chosen` has a bit for each parameter. `reader` is a rank, or None for all.
    """

    def __init__(self, program, rank, dtype, device="cpu"):
        self.layout, self.setup, self.rank = program.layout, program.setup, rank
        self.device, self.rule, self.log, self.position = device, self.setup.rule, [], -1
        self.model = Model(self.setup, rank, dtype, device)
        self.parameters = list(self.model.parameters())
        for parameter in self.with_roles("f"):
            parameter.requires_grad_(False)
        self.aliases = {}
        if self.setup.takes_aliases:
            self.aliases = {**self.model.state_dict(), "view": self.parameters[1].detach()[1:, 1]}
        self.groups = [self.with_roles("tf")]
        self.late = self.with_roles("l")
        side = self.with_roles("s")
        self.side = make(torch.optim, "momentum", side) if side else None
        self.optimizer = self.scaler = None
        self.kept, self.watched, self.entries, self.old_optimizers = {}, {}, {}, []

    def start(self):
        self.optimizer = self.new_optimizer()

    def run(self, position, step):
        self.position = position
        getattr(self, step[0])(*step[1:])

    def note(self, label, value):
        if isinstance(value, torch.Tensor):
            value = whole(value).detach().to("cpu", torch.float64, copy=True).numpy()
        self.log.append((self.position, label, copy.copy(value)))

    def with_roles(self, roles):
        pairs = zip(self.parameters, self.setup.roles, strict=True)
        return [parameter for parameter, role in pairs if role in roles]

    def pick(self, chosen):
        return {i: p for i, p in enumerate(self.parameters) if chosen >> i & 1}

    def param_groups(self):
        return [{"params": list(group)} for group in self.groups]

    @property
    def trained(self):
        return [parameter for group in self.groups for parameter in group]

    def reads(self, reader):
        return reader in (None, self.rank)

    # Gradients

    def backward(self, seed, unused=(), syncs=True, how="plain"):
        """`unused` has the bits of the parameters that each rank leaves out."""
        bits = unused[self.rank] if unused else 0
        used = [not bits >> i & 1 for i in range(COUNT)]
        # DDP hangs if a rank has no gradient at all.
        used[0] |= not any(p.requires_grad and used[i] for i, p in enumerate(self.parameters))
        batch = noise((4, 3), seed, self.rank).to(self.device, self.model.wide)
        if self.layout.splits_weights and self.setup.input_requires_grad:
            batch = batch.clone().requires_grad_()
        factor = math.inf if "overflow" in how and self.rank == seed % self.layout.size else 1

        def loss_of(model):
            loss = model(batch, used) * factor
            return self.scaler.scale(loss) if "scaler" in how else loss

        originals = [parameter.data for parameter in self.parameters] if how == "swapped" else []
        for parameter, original in zip(self.parameters, originals, strict=False):
            parameter.data = original + 0.5
        self.run_backward(loss_of, syncs)
        for parameter, original in zip(self.parameters, originals, strict=False):
            parameter.data = original

    def zero_grad(self, owner, set_to_none=True):
        if owner == "model":
            self.model.zero_grad(set_to_none)
            return
        for optimizer in filter(None, (self.optimizer, self.side)):
            optimizer.zero_grad(set_to_none)

    def read_gradients(self, how, chosen, reader=None):
        for i, p in self.pick(chosen).items() if self.reads(reader) else ():
            self.note(f"grad {i}", None if p.grad is None else READS[how](whole(p.grad)))
        if reader is not None:
            self.barrier()

    def edit_gradients(self, how, chosen):
        for parameter in self.pick(chosen).values():
            if parameter.grad is not None:
                EDITS[how](parameter)

    def assign(self, seed, chosen, differs=False):
        for i, p in self.pick(chosen).items():
            if p.requires_grad:
                values = noise(p.shape, seed, i, self.rank * differs)
                p.grad = values.to(p.device, p.dtype, copy=True)

    def keep(self, how, chosen):
        gradients = {i: p.grad for i, p in self.pick(chosen).items()}
        self.kept = {i: KEEPS[how](grad) for i, grad in gradients.items() if grad is not None}

    def use_kept(self, how):
        for i, kept in self.kept.items():
            parameter = self.parameters[i]
            if how == "assign":
                parameter.grad = kept
            elif how == "edit":
                kept.mul_(0.5).add_(0.125)
            elif how == "add" and parameter.grad is not None:
                parameter.grad += kept
            else:
                self.note(f"kept {i}", kept)

    def watch(self, chosen, reader):
        """Holds views of gradients until the end."""
        for i, p in self.pick(chosen).items() if self.reads(reader) else ():
            if p.grad is not None:
                self.watched[i] = p.grad[-1:]
        self.barrier()

    def clip_norm(self, most, order, foreach=None):
        clipped = self.clipped()
        if self.layout.splits_weights and order == "inf":  # Torch refuses it for an empty shard.
            clipped = [parameter for parameter in clipped if len(parameter) >= self.layout.size]
        self.note("norm", clip_grad_norm_(clipped, most, float(order), foreach=foreach))

    def clip_value(self, most):
        if any(parameter.grad is not None for parameter in self.clipped()):
            clip_grad_value_(self.clipped(), most)

    def clipped(self):
        return self.parameters

    def start_scaler(self):
        device = torch.device(self.device).type
        self.scaler = self.scaler or torch.amp.GradScaler(device, 256, growth_interval=2)

    def unscale(self):
        self.scaler.unscale_(self.optimizer)
        self.note("norm", clip_grad_norm_(self.trained, 2))

    def step_scaler(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.note("scale", self.scaler.get_scale())

    # Weights

    @torch.no_grad()
    def edit_weights(self, how, chosen):
        for parameter in self.pick(chosen).values():
            WEIGHT_EDITS[how](parameter)

    def load_weights(self, seed):
        values = {name: noise(p.shape, seed) for name, p in self.model.named_parameters()}
        self.model.load_state_dict(values, strict=False)

    def freeze(self, chosen):
        """The others thaw. The first parameter always trains."""
        for i, parameter in enumerate(self.parameters[1:], 1):
            parameter.requires_grad_(not chosen >> i & 1)

    def fork(self):
        """Only Shoal could show a child other weights than those that it was born with."""

    def look(self):
        for i, parameter in enumerate(self.parameters):
            self.note(f"weight {i}", parameter)
        for name, alias in self.aliases.items():
            if name == "view" or name.endswith(("weight", "bias", "gain")):
                self.note(f"alias {name}", alias)
        for i, view in self.watched.items():
            self.note(f"watched {i}", view)
        for i, entry in self.entries.items():
            self.note_entry(f"held state {i}", entry)

    def look_at_buffers(self):
        for name, buffer in self.model.named_buffers():
            self.note(f"buffer {name}", self.as_shared(name, buffer))

    def as_shared(self, name, buffer):
        return buffer

    # The optimizer

    def step_side(self):
        self.side.step()

    def hand_over(self, rule, keeps_old, through_torch):
        if keeps_old:
            self.old_optimizers.append(self.optimizer)
        self.optimizer, self.rule, self.entries = None, rule, {}
        if through_torch:
            make(torch.optim, "sgd", self.trained).step()
        self.optimizer = self.new_optimizer()

    def add_param_group(self):
        self.groups.append([self.late.pop(0)])
        self.optimizer.add_param_group({"params": list(self.groups[-1]), "lr": 0.0625})

    def tune(self, name, value):
        group = self.optimizer.param_groups[-1]
        if name == "momentum" and "betas" in group:
            group["betas"] = (value, group["betas"][1])
        else:
            group[name] = value

    def note_entry(self, label, entry):
        for name in sorted(entry):
            self.note(f"{label} {name}", entry[name])

    def read_state(self, reader=None, holds=False):
        state = self.optimizer.state
        for i, parameter in enumerate(self.parameters) if self.reads(reader) else ():
            if entry := state.get(parameter):
                self.note_entry(f"state {i}", entry)
                if holds:
                    self.entries[i] = entry
        if reader is not None:
            self.barrier()

    def edit_state(self, how, chosen):
        state = self.optimizer.state
        if how == "clear":
            state.clear()
        elif how == "reset":
            self.optimizer.state = defaultdict(dict)
        for parameter in self.pick(chosen).values():
            if not (entry := self.optimizer.state.get(parameter)):
                continue
            name = "exp_avg" if "exp_avg" in entry else "momentum_buffer"
            if how == "delete":
                del state[parameter]
            elif how == "scale":
                entry[name].mul_(0.5)
            elif how == "replace":
                entry[name] = torch.full_like(entry[name], 0.25)
            elif "step" in entry:
                entry["step"].fill_(3)

    def save_state(self):
        self.saved_state = copy.deepcopy(self.optimizer.state_dict())

    def load_state(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.saved_state))

    def finish(self):
        return self.log
