"""The object that a DeepSpeed script trains with."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shoal.checkpoint._folder import PathLike
from shoal.engine import _checkpoints, _precision
from shoal.engine._config import ACCUMULATION, MICRO, TOTAL, Config
from shoal.engine._gradients import Gradients
from shoal.engine._optimizers import Optimizer, time_growth
from shoal.engine._outputs import before_backward
from shoal.engine._progress import Progress
from shoal.engine._ranks import Ranks
from shoal.engine._rewind import Snapshot, can_rewind, has_state
from shoal.engine._scripts_optimizer import redirect
from shoal.engine._setup import Setup
from shoal.engine._window import Update, Window, steps_taken
from shoal.optim import ShardedOptimizer

_SAVED_COUNTERS = ("global_steps", "global_samples")


class Engine(nn.Module):
    """A model with its optimizer and schedule, as `shoal.initialize` makes it.

    Methods and attributes have DeepSpeed's names and meanings. Any other is the model's.
    """

    def __init__(self, config: Config, ranks: Ranks, setup: Setup) -> None:
        super().__init__()
        self.module = setup.model
        self.optimizer = setup.optimizer
        self.lr_scheduler: Any = None
        self.training_dataloader: DataLoader[Any] | None = None
        self.collate_fn: Callable[[list[Any]], Any] | None = None
        self.config = config.as_written
        self.global_rank, self.local_rank = ranks.rank, ranks.local_rank
        self.world_size = self.dp_world_size = ranks.size
        self.device, self.data_parallel_group = ranks.device, ranks.device_group
        #: Updates, skipped ones included; calls of `step`; and samples, of all ranks together.
        self.global_steps = self.micro_steps = self.global_samples = 0

        self._config, self._ranks, self._setup = config, ranks, setup
        self._checkpoints = _checkpoints.Checkpoints(ranks, setup.model, setup.optimizer)
        self._progress = Progress(config, ranks)
        self._window = Window()
        self._steps_scheduler = True
        self._gradients: Gradients | None = None
        self._norm_with_others: torch.Tensor | None = None
        if self.optimizer is not None:
            self._gradients = gradients = Gradients(config, self.module, self.optimizer)
            self._watch(self.optimizer._parameters)
            redirect(self.optimizer, "add_param_group", self._add_param_group)
            redirect(self.optimizer, "zero_grad", self._clear_in_optimizer)
            redirect(setup.scripts_optimizer, "zero_grad", gradients.clear_in_scripts_optimizer)

    def _watch(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters if self._config[ACCUMULATION] > 1 else ():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._window.note_gradient)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._correct_schedule()
        self._watch(self._setup.add_param_group(param_group))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    @property
    def _optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise RuntimeError(
                'shoal: the engine has no optimizer. Add "optimizer" to the config, or pass one to '
                "initialize()."
            )
        return self.optimizer

    # Training

    def forward(self, *inputs: Any, **named: Any) -> Any:
        with self._progress.timing("forward"), _precision.autocast(self._config, self.device):
            output = self.module(*inputs, **named)
        gradients = self._gradients
        if gradients is not None and gradients.are_held and not self._window.has_backward:
            before_backward(output, gradients.put_back)  # The script calls loss.backward().
        return output

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of the loss over the accumulation steps, and returns that quotient."""
        optimizer, gradients, window = self._optimizer, self._gradients, self._window
        assert gradients is not None
        if scale_wrt_gas and self._config[ACCUMULATION] > 1:
            loss = loss / self._config[ACCUMULATION]
        gradients.put_back()
        window.has_backward = True
        if window.has_direct_backward:  # The script may have cleared that one's gradients itself.
            window.has_direct_backward = gradients.exist
        syncs = self.is_gradient_accumulation_boundary() and not window.is_in_no_sync
        # From stage 2 on, no rank may keep whole gradients.
        defers = self.zero_optimization_stage() < 2 and not syncs
        syncing = optimizer._accumulating() if defers else contextlib.nullcontext()
        Window.is_in_backward = True
        try:
            with self._progress.timing("backward"), syncing, self._taking_part(loss):
                optimizer.backward(loss, retain_graph=retain_graph)
        finally:
            Window.is_in_backward = False
        gradients.hold(has_reduced=syncs)
        return loss

    def _taking_part(self, loss: torch.Tensor) -> contextlib.AbstractContextManager[object]:
        """A rank whose loss reaches only parameters outside the optimizer must reduce too."""
        optimizer = self._optimizer
        is_linked = isinstance(optimizer, ShardedOptimizer) and not self._setup.is_split
        if not (is_linked and self.world_size > 1 and self._setup.others and loss.requires_grad):
            return contextlib.nullcontext()
        watch = optimizer._native.watch_backward
        return loss.register_hook(lambda _: watch())  # type: ignore[no-any-return]

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. At a boundary it updates, clears gradients and steps the schedule."""
        optimizer, gradients, window = self._optimizer, self._gradients, self._window
        assert gradients is not None
        window.has_updated = self.is_gradient_accumulation_boundary()
        if not window.has_updated:
            if not window.has_backward:
                gradients.hold()
            self.micro_steps += 1
            return
        with self._progress.timing("step"):
            self._prepare_update(optimizer, gradients)
            self._update(optimizer, lr_kwargs or {})
        if self._progress.step_ended(self.global_steps):
            self._progress.report(
                self.global_steps, optimizer.skipped_steps, self.get_lr(), optimizer.grad_norm
            )

    def _prepare_update(self, optimizer: Optimizer, gradients: Gradients) -> None:
        window = self._window
        gradients.put_back()
        if window.has_backward and window.has_direct_backward:
            raise RuntimeError(
                "shoal: both engine.backward(loss) and loss.backward() have added to these "
                "gradients, and only the first divides by the accumulation steps. Use it alone."
            )
        self._setup.release()
        if not window.has_backward and gradients.exist:
            if optimizer._guard.scale_is_dynamic or optimizer.loss_scale != 1:
                raise RuntimeError(
                    "shoal: loss.backward() applies no loss scale, so small float16 gradients "
                    "have become zero. Call engine.backward(loss) in its place."
                )
            # DeepSpeed divides the gradients of the script's own backward calls too.
            for parameter in optimizer._parameters if self._config[ACCUMULATION] > 1 else ():
                if parameter.grad is not None:
                    parameter.grad.div_(self._config[ACCUMULATION])
        gradients.fill_unused()
        self._norm_with_others = self._setup.clip_with_others(self._config)
        self._correct_schedule()
        time_growth(optimizer, self._config)

    def _update(self, optimizer: Optimizer, lr_kwargs: dict[str, Any]) -> None:
        """A signal may come between any two lines, and its handler may save or raise."""
        scheduler = self.lr_scheduler if self._steps_scheduler else None
        samples = self.global_samples + self._config[TOTAL]
        update = self._window.update = Update(
            steps_taken(optimizer),
            (self.global_steps + 1, samples, self.micro_steps + 1),
            Snapshot(scheduler, optimizer) if has_state(scheduler) else None,
            lr_kwargs,
        )
        try:
            optimizer.step()
            self._discard_gradients()
            self._count(update)
            if update.was_interrupted:
                self._count(update)
        except (KeyboardInterrupt, SystemExit):
            if self._count_interrupted_update():
                self._discard_gradients()
            raise
        finally:
            self._window.update = None

    def _count(self, update: Update) -> None:
        """Brings the counters and the schedule level with the optimizer. It may be repeated."""
        self.global_steps, self.global_samples, self.micro_steps = update.counts
        if not self._steps_scheduler or self.lr_scheduler is None:
            return
        if update.was_interrupted and update.schedule:
            update.schedule.rewind()
        elif update.has_stepped_schedule:
            return
        update.has_stepped_schedule = True
        if self._admit_schedule(update.schedule):
            self.lr_scheduler.step(**update.lr_kwargs)

    def _count_interrupted_update(self) -> bool:
        """Whether there is one that the optimizer has made."""
        update = self._window.update
        if update is None or update.steps_before == steps_taken(self._optimizer):
            return False
        update.was_interrupted = True
        self._count(update)
        return True

    def _admit_schedule(self, snapshot: Snapshot | None = None) -> bool:
        """Whether the scheduler is to step after an update. It does not after a skipped one.

        A device has yet to tell, so there it steps, and is taken back in time for the next update.
        """
        optimizer = self._optimizer
        if optimizer._is_late and can_rewind(self.lr_scheduler):
            self._window.snapshot = snapshot or Snapshot(self.lr_scheduler, optimizer)
            return True
        return self.was_step_applied()

    def _correct_schedule(self) -> None:
        snapshot, self._window.snapshot = self._window.snapshot, None
        if snapshot and self._optimizer._guard.skipped_in_a_row:
            snapshot.rewind()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients that DeepSpeed would have in `.grad`: from stage 2 on, none."""
        if self._gradients is None:
            self._discard_gradients()
            return
        self._gradients.clear_in_module(self._clear_parameters)
        self._note_clearing()

    def _clear_in_optimizer(self, set_to_none: bool = True) -> None:
        assert self._gradients is not None
        self._gradients.clear_in_optimizer(set_to_none)
        self._note_clearing()

    def _note_clearing(self) -> None:
        if self._gradients is not None and not self._gradients.exist:
            self._window.has_backward = self._window.has_direct_backward = False

    def _clear_parameters(self) -> None:
        trained = self.optimizer._parameters if self.optimizer else []
        for parameter in (*trained, *self._setup.others):
            parameter.grad = None

    def _discard_gradients(self) -> None:
        self._window.has_backward = self._window.has_direct_backward = False
        if self._gradients is not None:
            self._gradients.discard()
        for parameter in self._setup.others:
            parameter.grad = None

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update the weights."""
        if self._window.is_boundary is not None:
            return self._window.is_boundary
        return (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Holds until the next call. None goes back to counting micro-batches."""
        self._window.is_boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """At stages 0 and 1, backward calls inside this send nothing over a network."""
        before, self._window.is_in_no_sync = self._window.is_in_no_sync, True
        try:
            yield
        finally:
            self._window.is_in_no_sync = before

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """A loader of this rank's micro-batches, in DeepSpeed's order."""
        if isinstance(dataset, IterableDataset):
            raise TypeError(
                "shoal: an IterableDataset cannot be dealt to the ranks by index. Make a "
                "DataLoader that gives each rank its own samples."
            )
        if data_sampler is None:
            data_sampler = DistributedSampler(dataset, self.world_size, self.global_rank)
        loader = DataLoader(
            dataset,
            batch_size or self._config[MICRO],
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=self.device.type != "cpu",
            drop_last=self._config["dataloader_drop_last"],
        )
        loader.data_sampler = data_sampler
        return loader

    # What it has reached

    @property
    def skipped_steps(self) -> int:
        return self.optimizer.skipped_steps if self.optimizer else 0

    def was_step_applied(self) -> bool:
        self._correct_schedule()
        return self._window.has_updated and not self._optimizer._guard.skipped_in_a_row

    def get_lr(self) -> list[float]:
        self._correct_schedule()
        return [group["lr"] for group in self._optimizer.param_groups]

    def get_global_grad_norm(self) -> float | None:
        """At the last boundary, before clipping."""
        norm = self._norm_with_others
        return self._optimizer.grad_norm if norm is None else norm.item()

    # What the config says

    def train_batch_size(self) -> int:
        return int(self._config[TOTAL])

    def train_micro_batch_size_per_gpu(self) -> int:
        return int(self._config[MICRO])

    def gradient_accumulation_steps(self) -> int:
        return int(self._config[ACCUMULATION])

    def gradient_clipping(self) -> float:
        return float(self._config["gradient_clipping"])

    def fp16_enabled(self) -> bool:
        return bool(self._config["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._config["bf16.enabled"])

    def zero_optimization_stage(self) -> int:
        return int(self._config["zero_optimization.stage"])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def steps_per_print(self) -> int | None:
        interval: int | None = self._config["steps_per_print"]
        return interval

    def wall_clock_breakdown(self) -> bool:
        return bool(self._config["wall_clock_breakdown"])

    # Files. Every rank must call these.

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves to `save_dir/tag`. Frozen parameters are saved even if excluded.

        A signal's handler may call this. It saves the last update that the optimizer has made.
        """
        self._count_interrupted_update()
        self._correct_schedule()
        counters = {name: getattr(self, name) for name in _SAVED_COUNTERS}
        state = {**(client_state or {}), _checkpoints.COUNTERS: counters}
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        with self._setup.showing_shards():
            self._checkpoints.save(Path(save_dir), name, self.lr_scheduler, state, save_latest)
        return True

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Returns the path and the client state, or Nones if there is no tag and no "latest".

        The model must be the saved one, whatever `load_module_strict` says.
        """
        path = self._checkpoints.find(Path(load_dir), None if tag is None else str(tag))
        if path is None:
            self._ranks.notice(f'{load_dir} has no file "latest", so no checkpoint was loaded')
            return None, None
        self._setup.release()
        self._correct_schedule()
        resumes = not load_module_only
        scheduler = self.lr_scheduler if resumes and load_lr_scheduler_states else None
        state = self._checkpoints.load(path, scheduler, resumes and load_optimizer_states)
        self._setup.share_frozen_weights()
        self._discard_gradients()
        counters = state.pop(_checkpoints.COUNTERS, None)
        if resumes and counters:
            self.global_steps, self.global_samples = (counters[name] for name in _SAVED_COUNTERS)
        self.micro_steps = self.global_steps * self.gradient_accumulation_steps()
        return str(path), state

    def whole_state_dict(self) -> dict[str, Any]:
        """The model's state_dict with nothing sharded, on rank 0. The others get an empty one."""
        with self._setup.showing_shards():
            return self._checkpoints.whole_state_dict()

    def save_16bit_model(
        self,
        save_dir: PathLike,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the whole model's state_dict: as safetensors if the name ends so."""
        with self._setup.showing_shards():
            self._checkpoints.export(Path(save_dir, save_filename), not exclude_frozen_parameters)
        return True
