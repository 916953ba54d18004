"""The torch.optim.Optimizer interface over the native, sharded optimizer."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from shoal._compat.tensors import local_part
from shoal._native import native
from shoal._wire import Wire
from shoal.optim import _loss_scale, _parameters, _registry, _state_dict
from shoal.optim._device import DeviceRoute
from shoal.optim._eager import never_compiled
from shoal.optim._host import HostRoute, Outcome
from shoal.optim._parameters import PackedMoment, Shard, describe
from shoal.optim._placeholder import ShardedGradient

_FIRST_DYNAMIC_SCALE = 2.0**16
# The key of the loss scale and the counts of skipped steps in a state_dict.
_COUNTERS = "shoal"


class _NoState(dict[torch.Tensor, Any]):
    def __missing__(self, key: object) -> NoReturn:
        raise KeyError(
            "shoal: the optimizer's state is not kept in .state; use state_dict() on one process, "
            "or shoal.save_checkpoint()"
        )


def _make_route(
    group: dist.ProcessGroup | None,
    device: torch.device,
    offload: bool,
    wire: Wire | None,
    packs_moments: bool,
) -> HostRoute | DeviceRoute:
    if offload or _parameters.is_host(device):
        return HostRoute(group, device if offload else None, wire, packs_moments)
    if wire is not None:
        raise ValueError(
            f"shoal: wire={wire!r} is for the hosts' network, and the parameters are on {device}. "
            "Leave it out, or pass offload=True."
        )
    return DeviceRoute(group, device, packs_moments)


class ShardedOptimizer(torch.optim.Optimizer):
    """Averages the ranks' gradients during backward, and updates one shard on each rank.

    This is ZeRO stage 2: the ranks shard both the gradients and the optimizer's state.

    Every rank of `process_group` (by default the default group, if there is one) must make the
    optimizer and call `step()` and `zero_grad()` alike. All start from rank 0's weights.

    max_grad_norm: clips the norm of the whole gradient, as `clip_grad_norm_` would.
    loss_scale: what `backward(loss)` multiplies by: a number or "dynamic". By default it is dynamic
        if any weight is float16, and otherwise 1.
    max_skipped_steps: after this many steps in a row with a non-finite gradient, `step()` raises.
    wire: "float8" or "bfloat16", the format in which gradients and weights cross between nodes.
    offload: for parameters on a device, keeps the state in the host's memory and updates it there.
    """

    # The state that is kept in 8 bits.
    _packed_names: tuple[str, ...] = ()

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        process_group: dist.ProcessGroup | None = None,
        loss_scale: float | Literal["dynamic"] | None = None,
        max_skipped_steps: int = _loss_scale.MOST_SKIPPED_STEPS,
        wire: Wire | None = None,
        offload: bool = False,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"shoal: max_grad_norm is {max_grad_norm}; give None for no clipping")
        is_number = isinstance(loss_scale, int | float) and 0 < loss_scale < math.inf
        if not is_number and loss_scale not in (None, "dynamic"):
            raise ValueError(f'shoal: loss_scale is {loss_scale!r}, not above 0 or "dynamic"')
        if process_group is not None and dist.get_rank(process_group) < 0:
            raise ValueError("shoal: this rank is not a member of process_group")
        self.max_grad_norm = max_grad_norm
        self.max_skipped_steps = max_skipped_steps
        self.process_group = process_group or dist.group.WORLD

        self._native: Any = None
        self._device: torch.device | None = None
        self._parameters: list[torch.Tensor] = []
        self._groups: list[int] = []
        self._dtensors: dict[int, DTensor] = {}
        self._given_ids: list[list[int]] = []
        self._backward_was_scaled = False
        self._outcome: Outcome | None = None
        self._is_reviewed = True
        super().__init__(params, defaults)
        self.state = _NoState()  # type: ignore[assignment]

        parameters = [p for group in self.param_groups for p in group["params"]]
        if loss_scale is None:
            is_half = (p.dtype == torch.float16 and not isinstance(p, DTensor) for p in parameters)
            loss_scale = "dynamic" if any(is_half) else 1
        self._scales_loss = loss_scale != 1
        self._check(parameters)
        device = local_part(parameters[0]).device if parameters else torch.device("cpu")
        self._is_offloaded = offload and not _parameters.is_host(device)
        self._route = _make_route(
            self.process_group, device, self._is_offloaded, wire, bool(self._packed_names)
        )
        self._device, self._native = device, self._route.native
        self._native.guard.scale_is_dynamic = loss_scale == "dynamic"
        self._native.guard.loss_scale = (
            _FIRST_DYNAMIC_SCALE if loss_scale == "dynamic" else loss_scale
        )
        self._take_new_groups()

    def _settings(self, group: dict[str, Any]) -> object:
        raise NotImplementedError

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    # On a device, reading any of these four waits for the last step.

    @property
    def grad_norm(self) -> float | None:
        """The gradient's 2-norm at the last step, before clipping."""
        self._catch_up()
        return None if self._outcome is None else self._outcome.norm

    @property
    def clip_factor(self) -> float | None:
        """What clipping multiplied the gradient by at the last step."""
        self._catch_up()
        return None if self._outcome is None else self._outcome.clip_factor

    @property
    def loss_scale(self) -> float:
        return float(self._guard.loss_scale)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped because the gradient was not finite."""
        return int(self._guard.skipped)

    @property
    def shares_weights(self) -> bool:
        """Whether the ranks use one physical copy of the weights in the host's memory."""
        return self._route.shares_weights

    @property
    def _ranks(self) -> int:
        return 1 if self.process_group is None else self.process_group.size()

    @property
    def _is_alone(self) -> bool:
        return self._ranks == 1

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._native is None:  # The constructor takes its groups together.
            return
        try:
            self._check([*self._parameters, *param_group["params"]])
            self._take_new_groups()
        except Exception:
            self.param_groups.pop()
            raise

    def _check(self, parameters: list[torch.Tensor]) -> None:
        parameters = list(dict.fromkeys(parameters))
        for parameter in parameters:
            if fault := _parameters.find_fault(parameter):
                raise ValueError(f"shoal: {describe(parameter)} {fault}")
            if self._packed_names and parameter.dtype == torch.float64:
                raise ValueError(
                    f'shoal: {describe(parameter)} is float64, which state="float8" does not take'
                )
        if fault := _parameters.find_stray(parameters, self._device):
            raise ValueError(f"shoal: {fault}. Give each device's parameters their own optimizer.")
        meshes = [p.device_mesh.size() for p in parameters if isinstance(p, DTensor)]
        if meshes and max(meshes) < self._ranks:
            raise ValueError(
                f"shoal: the DTensors are on {max(meshes)} of the optimizer's {self._ranks} ranks, "
                "and nothing would average their gradients over the rest. Apply fully_shard too, "
                "or pass their mesh's group as process_group."
            )
        if overlap := _parameters.find_overlap(parameters):
            one, other = (describe(parameters[index]) for index in overlap)
            raise ValueError(
                f"shoal: {one} and {other} share memory. To tie weights, use one Parameter twice."
            )

    def _take_new_groups(self) -> None:
        known = len(self._given_ids)
        groups = list(enumerate(self.param_groups))[known:]
        added = {p: number for number, group in groups for p in group["params"]}
        # Alone and with no scale to undo, there is no reason to take gradients out of .grad.
        takes_gradients = not self._is_alone or self._scales_loss or self._is_offloaded
        # An earlier optimizer takes the gradients of whatever is still in its memory.
        taken = _registry.parameters(are_taken=True)
        specs = []
        dtensors = {}
        for index, (parameter, number) in enumerate(added.items(), len(self._parameters)):
            if isinstance(parameter.grad, ShardedGradient):  # Left by an earlier optimizer.
                parameter.grad = None
            placeholder, copies = None, 1
            if isinstance(parameter, DTensor):
                dtensors[index] = parameter
                meshes = max(1, self._ranks // parameter.device_mesh.size())
                copies = _parameters.copies_of(parameter) * meshes
                if self._scales_loss and parameter.dtype == torch.float16:
                    parameter.grad_dtype = torch.float32  # Unscaled, it would underflow.
            elif takes_gradients:
                placeholder = ShardedGradient(parameter, self._native, index)
            elif parameter in taken:
                parameter.data = parameter.data.clone()
            local = local_part(parameter)
            order = _parameters.dim_order(local)
            specs.append(native.ParameterSpec(local, order, number, placeholder, 1 / copies))
        with self._naming_parameters([*self._parameters, *added]):
            self._route.add(specs)
        self._parameters += added
        self._groups += added.values()
        self._dtensors |= dtensors
        self._given_ids = self._parameter_ids()
        _registry.add(self, added, are_taken=takes_gradients)
        _registry.add(self, dtensors.values(), are_taken=False)

    def _parameter_ids(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]

    @staticmethod
    @contextlib.contextmanager
    def _naming_parameters(parameters: list[torch.Tensor]) -> Iterator[None]:
        try:
            yield
        except native.ParameterError as error:
            text, index = error.args
            raise RuntimeError(text.replace("{}", describe(parameters[index]))) from None

    def _refresh(self, with_gradients: bool) -> None:
        if self._parameter_ids() != self._given_ids:
            raise RuntimeError(
                "shoal: the parameters in optimizer.param_groups have been changed. Use "
                "add_param_group(), or make a new optimizer."
            )
        if self.process_group is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                "shoal: the optimizer was made before the process group, so each rank would train "
                "alone. Call shoal.init() first; to train alone, pass a process_group of one rank."
            )
        for index, parameter in self._dtensors.items():
            gradient = _parameters.local_gradient(parameter) if with_gradients else None
            self._native.set_local(index, local_part(parameter), gradient)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)` under the loss scale. The gradients come out unscaled."""
        if not self._scales_loss:
            loss.backward(**options)
            return
        self._backward_was_scaled = True
        _loss_scale.backward(loss, self._route.loss_scale, **options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward calls inside this send nothing over a network; the next one outside does.

        Hosts that share memory go on reducing, which costs less than keeping whole gradients.
        """
        before = self._native.set_deferring(True)
        try:
            yield
        finally:
            self._native.set_deferring(before)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._review_last_step()
        with torch.no_grad(), self._naming_parameters(self._parameters):
            self._refresh(with_gradients=True)
            settings = [self._settings(group) for group in self.param_groups]
            self._route.step(settings, self._groups, self.max_grad_norm)
        if self._dtensors:
            torch.autograd.graph.increment_version(self._dtensors.values())
        if self._scales_loss and not self._backward_was_scaled:
            self._backward_was_scaled = True
            warnings.warn(
                "shoal: the loss was not scaled, so small float16 gradients become zero. Call "
                "optimizer.backward(loss) in place of loss.backward(), or pass loss_scale=1.",
                stacklevel=2,
            )
        if not self._route.is_late:
            self._review_last_step()
        return loss

    def _catch_up(self) -> None:
        if outcome := self._route.take_outcome():
            self._outcome, self._is_reviewed = outcome, False
            if outcome.skipped and (self.process_group is None or self.process_group.rank() == 0):
                _loss_scale.log_skip(self._native.guard, self._scales_loss)

    def _review_last_step(self) -> None:
        """Only `step` raises these, so that all ranks do, whichever of them reads an attribute."""
        self._catch_up()
        if not self._is_reviewed:
            self._is_reviewed = True
            with self._naming_parameters(self._parameters):
                self._route.check_agreement()
            _loss_scale.refuse_long_run(self._native.guard, self.max_skipped_steps)

    @property
    def _guard(self) -> Any:
        self._catch_up()
        return self._native.guard

    # What checkpoints use.

    @contextlib.contextmanager
    def _shards(
        self, *, overwriting: bool, steps: list[int] | None = None
    ) -> Iterator[list[Shard]]:
        """Gives this rank's part of each parameter, in the order of `_steps`. Collective.

        With `overwriting`, all ranks fill every "weight", and the model has them after the block.
        A caller that fills the state gives the `steps` that it is going to set.
        """
        current = self._steps
        with self._naming_parameters(self._parameters):
            self._refresh(with_gradients=False)
            self._route.begin_checkpoint(overwriting, steps or current)
        shards = []
        for index, parameter in enumerate(self._parameters):
            names = ["master"] if parameter.element_size() == 2 else []
            names += self._state_names(self.param_groups[self._groups[index]])
            tensors = {"weight": self._native.weights_piece(index)}
            packed = {}
            for name in names:
                tensors[name] = self._route.state_piece(index, name)
                if name in self._packed_names:
                    packed[name] = PackedMoment(self._route, index, name, len(tensors[name]))
                    tensors[name] = torch.empty_like(tensors[name], device="meta").bfloat16()
            order = _parameters.dim_order(local_part(parameter))
            shards.append(Shard(parameter, order, self._native.piece_start(index), tensors, packed))
        yield shards
        if overwriting:
            self._native.end_checkpoint()
            torch.autograd.graph.increment_version(self._parameters)

    @property
    def _steps(self) -> list[int]:
        """How many updates each parameter has had. At 0, its master and state are zeros."""
        self._catch_up()
        return list(self._native.steps)

    @_steps.setter
    def _steps(self, steps: list[int]) -> None:
        self._native.steps = steps

    @property
    def _counters(self) -> dict[str, float]:
        return _loss_scale.counters_of(self._guard)

    @_counters.setter
    def _counters(self, counters: dict[str, float]) -> None:
        _loss_scale.restore_counters(self._guard, counters)

    def state_dict(self) -> dict[str, Any]:
        """In torch's format. Only on one process, which holds all of the state."""
        self._require_whole("state_dict", "save_checkpoint")
        with self._shards(overwriting=False) as shards:
            for shard, steps in zip(shards, self._steps, strict=True):
                if steps:
                    step = torch.tensor(float(steps))
                    self.state[shard.parameter] = {"step": step, **_state_dict.state_of(shard)}
        try:
            return {**super().state_dict(), _COUNTERS: self._counters}
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_whole("load_state_dict", "load_checkpoint")
        has_counters = _COUNTERS in state_dict
        counters = _loss_scale.complete_counters(state_dict[_COUNTERS]) if has_counters else None
        groups, no_state = self.param_groups, self.state
        # torch checks and restores the groups. It would also round the state to the weights' dtype.
        super().load_state_dict({**state_dict, "state": {}})
        self.state = no_state
        saved = {}
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, value in self.defaults.items():
                group.setdefault(name, value)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                saved[parameter] = state_dict["state"].get(key, {})
        # torch's SGD does not count its steps.
        steps = [int(saved[p].get("step", 1)) if saved[p] else 0 for p in self._parameters]
        with self._shards(overwriting=False, steps=steps) as shards:
            try:
                _state_dict.restore(shards, saved)
            except ValueError:
                self.param_groups = groups
                raise
        self._steps = steps
        if counters:
            self._counters = counters

    def _require_whole(self, method: str, alternative: str) -> None:
        if not self._is_alone or self._dtensors:
            raise RuntimeError(
                f"shoal: optimizer.{method}() needs all of the state, and each rank has a shard. "
                f"Call shoal.{alternative}(path, model, optimizer) on every rank."
            )

    def __getstate__(self) -> NoReturn:
        raise TypeError("shoal: an optimizer cannot be pickled or copied; use save_checkpoint()")
