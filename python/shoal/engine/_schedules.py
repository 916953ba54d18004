"""DeepSpeed's learning-rate schedules, with its arguments and its rates at every step."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from shoal.engine._config import Config

Rates = float | Sequence[float]

_DECAY_PEAK = 0.001


class _Schedule:
    """Until the first `step()` the iteration is -1, so two updates are made at the lowest rate."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, steps: int, warmup_type: str, iteration: int
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ValueError(f'warmup_type is {warmup_type!r}, not "log" or "linear"')
        self.optimizer = optimizer
        self.warmup_num_steps = max(steps, 2)
        self.warmup_type = warmup_type
        self.step(iteration)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step(state["last_batch_iteration"])

    def _warmth(self) -> float:
        """Rises from 0 to 1 during the warm-up."""
        done = max(self.last_batch_iteration, 0)
        if done >= self.warmup_num_steps:
            return 1.0
        if self.warmup_type == "linear":
            return done / self.warmup_num_steps
        return math.log(done + 1, self.warmup_num_steps)


def _for_each_group(
    optimizer: torch.optim.Optimizer, rates: Rates | None, name: str
) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [float(group.setdefault("initial_lr", group["lr"])) for group in groups]
    if not isinstance(rates, Sequence):
        return [float(rates)] * len(groups)
    if len(rates) != len(groups):
        raise ValueError(f"{name} has {len(rates)} rates for {len(groups)} parameter groups")
    return list(map(float, rates))


class WarmupLR(_Schedule):
    """Rises to `warmup_max_lr`, which is by default the optimizer's rate, and stays there."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs = _for_each_group(optimizer, warmup_min_lr, "warmup_min_lr")
        self.max_lrs = _for_each_group(optimizer, warmup_max_lr, "warmup_max_lr")
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self) -> float:
        return self._warmth()

    def get_lr(self) -> list[float]:
        ranges = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * self._height() for low, high in ranges]


class WarmupDecayLR(WarmupLR):
    """`WarmupLR`, then a straight line back to `warmup_min_lr` at `total_num_steps`.

    As in DeepSpeed, `warmup_max_lr` is by default 0.001 here, and None means the optimizer's rate.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = _DECAY_PEAK,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        rates = warmup_min_lr, warmup_max_lr
        super().__init__(optimizer, *rates, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmth()
        left = max(self.total_num_steps - self.last_batch_iteration, 0)
        return left / max(self.total_num_steps - self.warmup_num_steps, 1)


class WarmupCosineLR(_Schedule):
    """Rises to the optimizer's rate, then falls along half a cosine to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        self.max_lrs = _for_each_group(optimizer, None, "lr")
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        past_warmup = self.last_batch_iteration + 1 - self.warmup_num_steps
        if self.last_batch_iteration < 0:
            floor = height = 0.0
        elif past_warmup <= 0:
            floor, height = self.warmup_min_ratio, self._warmth()
        else:
            progress = min(past_warmup / max(self.total_num_steps - self.warmup_num_steps, 1), 1)
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return [rate * (floor + (1 - floor) * height) for rate in self.max_lrs]


_OURS = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}


def scheduler_from(config: Config, optimizer: torch.optim.Optimizer) -> Any:
    """None if the config has no scheduler."""
    if not (choice := config.choice("scheduler")):
        return None
    kind = _OURS.get(choice.kind) or getattr(torch.optim.lr_scheduler, choice.kind)
    params = dict(choice.params)
    if kind is WarmupDecayLR and "warmup_max_lr" not in params:
        if "warmup_max_lr" in (config.as_written["scheduler"].get("params") or {}):
            params["warmup_max_lr"] = None
        elif any(group["lr"] != _DECAY_PEAK for group in optimizer.param_groups):
            warnings.warn(
                f'shoal: WarmupDecayLR has no "warmup_max_lr", so as in DeepSpeed it rises to '
                f"{_DECAY_PEAK}, and not to the optimizer's rate. For that rate, give null.",
                stacklevel=2,
            )
    try:
        return kind(optimizer, **params)
    except (TypeError, ValueError) as error:
        raise config.error(f'"scheduler.params" do not fit {choice.kind}: {error}') from None
