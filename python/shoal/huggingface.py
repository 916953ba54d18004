"""Transformers' Trainer on Shoal's engine."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal import checkpoint
from shoal._compat.optimizers import PreparedOptimizer
from shoal._compat.trainer import TrainerBase
from shoal._document import Source
from shoal._init import init
from shoal.engine import Engine
from shoal.engine._config import ACCUMULATION, MICRO, TOTAL, Config, read_config
from shoal.engine._initialize import start_engine
from shoal.engine._optimizers import torch_optimizer
from shoal.engine._pretrained import Pretrained
from shoal.engine._schedules import scheduler_from

# The subfolder of each of the Trainer's checkpoints that holds the engine's.
_TAG = "shoal"


class Trainer(TrainerBase):
    """`transformers.Trainer` with sharded training, as a DeepSpeed config describes it.

    ds_config: a file or a dict. Its "auto" values come from the TrainingArguments, and its other
        values must agree with them. With none, the TrainingArguments alone apply, at ZeRO stage 2.
    weights: as for `shoal.initialize`.
    """

    def __init__(
        self,
        *arguments: Any,
        ds_config: Source | None = None,
        weights: str | Path | None = None,
        **named: Any,
    ) -> None:
        init()
        self.engine: Engine | None = None
        self._source = ds_config
        self._configs_optimizer: torch.optim.Optimizer | None = None
        self._weights = weights
        self._whole_state: dict[str, Any] | None = None
        super().__init__(*arguments, **named)
        args = self.args
        refused = {
            "deepspeed; pass the config to the Trainer as ds_config=": self.is_deepspeed_enabled,
            "fsdp; stage 3 shards the weights": self.is_fsdp_enabled,
            "auto_find_batch_size": args.auto_find_batch_size,
            "save_on_each_node": args.save_on_each_node,
            "torch_compile; compile the model with model.compile()": args.torch_compile,
        }
        for option in (option for option, is_set in refused.items() if is_set):
            raise ValueError(f"shoal: this Trainer does not take the argument {option}")
        if args.world_size != dist.get_world_size():
            raise ValueError(
                f"shoal: the TrainingArguments count {args.world_size} ranks, and there are "
                f"{dist.get_world_size()}. Call shoal.init() before making them."
            )
        if args.n_gpu > 1:
            raise ValueError(
                f"shoal: this process would use {args.n_gpu} GPUs, and the engine takes one. Start "
                "a rank for each with `shoal run`, or show it one with CUDA_VISIBLE_DEVICES."
            )
        # The Trainer shifts smoothed labels only if the unwrapped model's class is a causal one.
        unwrap = self.accelerator.unwrap_model
        self.accelerator.unwrap_model = lambda model, *rest, **options: unwrap(
            model.module if isinstance(model, Engine) else model, *rest, **options
        )

    def _on_move_model(self, model: nn.Module, device: torch.device) -> None:
        """The engine places it, and may have to shard or fill it first."""

    def _read_config(self, steps: int) -> Config:
        args = self.args
        micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
        always = {
            TOTAL: micro * accumulation * args.world_size,
            MICRO: micro,
            ACCUMULATION: accumulation,
            "gradient_clipping": args.max_grad_norm or 0.0,
            "fp16.enabled": args.fp16 or args.fp16_full_eval,
            "bf16.enabled": args.bf16 or args.bf16_full_eval,
        }
        binding = {
            **always,
            "optimizer.params.lr": args.learning_rate,
            "optimizer.params.betas": (args.adam_beta1, args.adam_beta2),
            "optimizer.params.eps": args.adam_epsilon,
            "optimizer.params.weight_decay": args.weight_decay,
            "scheduler.params.warmup_max_lr": args.learning_rate,
            "scheduler.params.warmup_num_steps": args.get_warmup_steps(steps),
            "scheduler.params.total_num_steps": steps,
        }
        given = self.optimizer
        if isinstance(given, _EngineOptimizer):
            given = given.plain
        config = read_config(
            {"zero_optimization": {"stage": 2}} if self._source is None else self._source,
            args.world_size,
            auto={**binding, "scheduler.params.warmup_min_lr": 0},
            defaults=always,
            replaced=["optimizer"] * (given is not None and given is not self._configs_optimizer),
        )
        if differences := [
            f'"{key}" is {config[key]}, and they give {value}'
            for key, value in binding.items()
            if config.values.get(key, value) != value
        ]:
            raise config.error(
                f'it disagrees with the TrainingArguments: {"; ".join(differences)}. Write "auto" '
                "to take theirs."
            )
        return dataclasses.replace(config, is_deepspeeds=self._source is not None)

    # A subclass may replace or extend these two, so they make plain objects, and the engine takes
    # whichever the Trainer has when training begins.

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            assert self.model is not None
            config = self._read_config(max(self.state.max_steps, 1))
            trained = [p for p in self.model.parameters() if p.requires_grad]
            self.optimizer = self._configs_optimizer = torch_optimizer(config, None, trained)
        return super().create_optimizer(model)

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        optimizer = optimizer or self.optimizer
        if isinstance(optimizer, _EngineOptimizer):
            optimizer = optimizer.plain
        if self.lr_scheduler is None and optimizer is not None:
            self.lr_scheduler = scheduler_from(self._read_config(num_training_steps), optimizer)
            self._owns_scheduler = True  # So that another train() starts it anew.
        return super().create_scheduler(num_training_steps, optimizer)

    def _start_engine(self) -> Engine:
        assert self.model is not None
        if self.engine is not None and self.engine.module is self.model:
            self.engine._correct_schedule()
            self.engine._discard_gradients()
            if isinstance(self.optimizer, _EngineOptimizer):
                return self.engine
            if self.engine._setup.is_split:
                raise RuntimeError(
                    "shoal: the model is sharded for the optimizer of an earlier train(), and "
                    "cannot get another. Keep that optimizer, or make a new model and Trainer."
                )
            self._weights = None  # They have been loaded, and trained since.
        config = self._read_config(max(self.state.max_steps, 1))
        on_cpus = self.args.device.type == "cpu"
        self.engine = start_engine(config, self.model, self.optimizer, None, self._weights, on_cpus)
        trainer = weakref.proxy(self)
        self.optimizer = _EngineOptimizer(self.engine, lambda: trainer.lr_scheduler)
        # The Trainer has divided the loss by the accumulation steps already.
        self.accelerator.backward = functools.partial(self.engine.backward, scale_wrt_gas=False)
        return self.engine

    def _engine_with_scheduler(self) -> Engine:
        assert self.engine is not None
        self.engine.lr_scheduler = self.lr_scheduler
        return self.engine

    def _on_wrap_model(
        self, model: nn.Module, training: bool = True, dataloader: Any = None
    ) -> Any:
        if training and self.optimizer is not None:
            return self._start_engine()  # The Trainer then leaves out DDP.
        if self.engine is not None and model in (self.engine, self.engine.module):
            return self.engine
        if self._weights is not None:
            raise RuntimeError("shoal: weights= fills the model in train(), which must come first")
        return super()._on_wrap_model(model.to(self.args.device), training, dataloader)

    def _on_prepare_input(self, data: Any) -> Any:
        """As under DeepSpeed, floating-point inputs take the type of 16-bit weights."""
        data = super()._on_prepare_input(data)
        if self.engine is not None and isinstance(data, torch.Tensor) and data.is_floating_point():
            if self.engine.bfloat16_enabled():
                return data.bfloat16()
            if self.engine.fp16_enabled():
                return data.half()
        return data

    # The engine clips inside its update, and knows the norm only after it.

    def _on_clip_grad_norm(self, model: nn.Module) -> None:
        pass

    def _on_get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> None:
        pass

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.engine and (norm := self.engine.get_global_grad_norm()):
            logs["grad_norm"] = norm
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, *rest: Any, **named: Any) -> None:
        self._whole_state = self.engine.whole_state_dict() if self.engine else None
        try:
            super().save_model(output_dir, *rest, **named)
        finally:
            self._whole_state = None

    def _on_save_model(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._on_save_model(output_dir, state_dict or self._whole_state)

    def _on_save_optimizer(self, output_dir: str) -> None:
        self._engine_with_scheduler().save_checkpoint(output_dir, _TAG, save_latest=False)

    def _on_load_model(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come later, with the optimizer's state."""
        if not checkpoint.exists(Path(resume_from_checkpoint, _TAG)):
            raise checkpoint.CheckpointError(
                f"shoal: {resume_from_checkpoint} has no optimizer state of this Trainer's, so it "
                "cannot be resumed. Start from its weights with from_pretrained()."
            )

    def _on_load_optimizer(self, checkpoint: str | None) -> None:
        assert checkpoint is not None
        self._engine_with_scheduler().load_checkpoint(checkpoint, _TAG)

    def _on_load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        assert self.engine is not None and best is not None
        if not self.args.save_only_model:
            self.engine.load_checkpoint(best, _TAG, load_module_only=True)
        elif self.engine._setup.is_split:
            Pretrained(Path(best), self.engine.module, self.engine._ranks).fill(parameters=True)
        else:
            super()._on_load_best_model()


class _EngineOptimizer(PreparedOptimizer):
    """What the Trainer and Accelerate take for the optimizer."""

    def __init__(self, engine: Engine, scheduler: Callable[[], Any]) -> None:
        self._engine, self._scheduler = engine, scheduler
        self.plain: Any = engine._setup.scripts_optimizer
        self.step_was_skipped = False
        engine.set_gradient_accumulation_boundary(True)  # The Trainer steps only at boundaries.
        engine._steps_scheduler = False  # The Trainer does, since it may need a metric.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_engine"].optimizer, name)

    @property
    def state(self) -> Any:
        return self.plain.state

    @state.setter
    def state(self, state: Any) -> None:
        self.plain.state = state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.plain.add_param_group(param_group)

    def state_dict(self) -> Any:
        return self.plain.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.plain.load_state_dict(state_dict)

    def step(self) -> None:  # type: ignore[override]
        self._engine.lr_scheduler = self._scheduler()
        self._engine.step()
        self.step_was_skipped = not self._engine._admit_schedule()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.zero_grad()
