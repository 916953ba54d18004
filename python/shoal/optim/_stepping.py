"""What every optimizer that runs the native step has: its outcome, its loss scale, its errors."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shoal._native import native
from shoal._signals import deferred_signals
from shoal.optim import _loss_scale
from shoal.optim._parameters import describe


class SteppingOptimizer(torch.optim.Optimizer):
    max_grad_norm: float | None = None
    max_skipped_steps = _loss_scale.MOST_SKIPPED_STEPS
    process_group: dist.ProcessGroup | None = None

    _native: Any = None
    _parameters: list[torch.Tensor]
    _scales_loss = False
    _outcome: Any = None
    _is_reviewed = True

    # On a device, reading any of these four waits for the last step.

    @property
    def grad_norm(self) -> float | None:
        """The gradient's 2-norm at the last step, before clipping."""
        self._catch_up()
        return None if self._outcome is None else float(self._outcome.norm)

    @property
    def clip_factor(self) -> float | None:
        """What clipping multiplied the gradient by at the last step."""
        self._catch_up()
        return None if self._outcome is None else float(self._outcome.clip_factor)

    @property
    def loss_scale(self) -> float:
        return float(self._guard.loss_scale)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped because the gradient was not finite."""
        return int(self._guard.skipped)

    @property
    def _is_late(self) -> bool:
        """Whether a step returns before its outcome is known."""
        return bool(self._native.is_late)

    @property
    def _guard(self) -> Any:
        self._catch_up()
        return self._native.guard

    @property
    def _counters(self) -> dict[str, float]:
        return _loss_scale.counters_of(self._guard)

    @_counters.setter
    def _counters(self, counters: dict[str, float]) -> None:
        _loss_scale.restore_counters(self._guard, counters)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)` under the loss scale. The gradients come out unscaled."""
        if not self._scales_loss:
            loss.backward(**options)
            return
        self._native.renew_hooks()
        on_device = self._native.next_loss_scale() if self._is_late else None
        scale = self._native.guard.loss_scale if on_device is None else on_device
        _loss_scale.backward(loss, scale, **options)

    def _step(self, settings: list[Any], named: list[torch.Tensor], rule_is_python: bool) -> None:
        """`named` are the parameters that the step's errors number."""
        self._review_last_step()
        # A signal's handler would run between two lines of the rule, and could save half a step.
        signals = deferred_signals() if rule_is_python else contextlib.nullcontext()
        with torch.no_grad(), self._naming_parameters(named), signals:
            self._native.step(settings, self.max_grad_norm)

    def _catch_up(self) -> None:
        if outcome := self._native.take_outcome():
            self._outcome, self._is_reviewed = outcome, False
            if outcome.skipped and (self.process_group is None or self.process_group.rank() == 0):
                _loss_scale.log_skip(self._native.guard, self._scales_loss)

    def _review_last_step(self) -> None:
        """Only `step` calls this, so that all ranks raise, whichever of them reads an attribute."""
        self._catch_up()
        if not self._is_reviewed:
            self._is_reviewed = True
            _loss_scale.refuse_long_run(self._native.guard, self.max_skipped_steps)

    @staticmethod
    @contextlib.contextmanager
    def _naming_parameters(*lists: list[torch.Tensor]) -> Iterator[None]:
        try:
            yield
        except native.ParameterError as error:
            text, index = error.args
            parameter = [parameter for some in lists for parameter in some][index]
            raise RuntimeError(text.replace("{}", describe(parameter))) from None

    def __getstate__(self) -> NoReturn:
        raise TypeError("shoal: an optimizer cannot be pickled or copied; use save_checkpoint()")
