"""The torch.optim.Optimizer interface over the native, sharded optimizer."""

import contextlib
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from shoal._compat.tensors import local_part
from shoal._native import native
from shoal._wire import Wire
from shoal.optim import _aliases, _loss_scale, _parameters, _registry, _shards
from shoal.optim._eager import never_compiled
from shoal.optim._model import RestOfModel
from shoal.optim._parameters import PackedMoment, Progress, Shard, describe, storage_address
from shoal.optim._state import LiveState, WholeState
from shoal.optim._stepping import SteppingOptimizer

_FIRST_DYNAMIC_SCALE = 2.0**16
# The key of the loss scale and the counts of skipped steps in a state_dict.
_COUNTERS = "shoal"


class ShardedOptimizer(SteppingOptimizer):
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
    sync_model: whether the rest of the parameters' model is treated as DistributedDataParallel
        would: buffers and other parameters get rank 0's values, and gradients are averaged.
    """

    # The state that is kept in 8 bits.
    _packed_names: tuple[str, ...] = ()
    # Whether torch's optimizer has "step" in its state.
    _shows_steps = False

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
        sync_model: bool = True,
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

        self._device: torch.device | None = None
        self._parameters = []
        self._numbers: dict[torch.Tensor, int] = {}
        self._by_storage: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._groups: list[int] = []
        self._dtensors: dict[int, DTensor] = {}
        self._given_ids: list[list[int]] = []
        self._backward_was_scaled = False
        self._rest: RestOfModel | None = None
        self._has_unknown_model = False
        super().__init__(params, defaults)

        parameters = [p for group in self.param_groups for p in group["params"]]
        if loss_scale is None:
            is_half = (p.dtype == torch.float16 and not isinstance(p, DTensor) for p in parameters)
            loss_scale = "dynamic" if any(is_half) else 1
        self._scales_loss = loss_scale != 1
        self._check(parameters)
        device = local_part(parameters[0]).device if parameters else torch.device("cpu")
        self._is_offloaded = offload and not _parameters.is_host(device)
        self._device = device
        self._native = _shards.make_optimizer(
            self.process_group, device, self._is_offloaded, wire, bool(self._packed_names)
        )
        # Nothing that the optimizer owns may own it, or it would outlive the script's last use.
        this = weakref.proxy(self)
        whole = WholeState(
            self._native,
            lambda index: this._names_of(index),
            self._packed_names,
            self._is_alone,
            self._is_offloaded,
        )
        self._state = LiveState(whole, self._numbers, self._shows_steps, lambda: this._catch_up())
        self._native.guard.scale_is_dynamic = loss_scale == "dynamic"
        self._native.guard.loss_scale = (
            _FIRST_DYNAMIC_SCALE if loss_scale == "dynamic" else loss_scale
        )
        self._take_new_groups()
        # DTensors come from a library that decides for itself what its ranks share.
        if sync_model and self.process_group and not self._is_alone and not self._dtensors:
            self._rest = RestOfModel(weakref.proxy(self._native), self.process_group)
            self._rest.find(self._numbers)
            self._native.call_after_backward(self._rest.after_backward)

    def _settings(self, group: dict[str, Any]) -> object:
        raise NotImplementedError

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    def _names_of(self, index: int) -> list[str]:
        return self._state_names(self.param_groups[self._groups[index]])

    @property
    def state(self) -> Any:
        """In torch's format. Any rank may read it, and all must edit it alike."""
        return self._state

    @state.setter
    def state(self, entries: Mapping[Any, Any]) -> None:
        if self._native is not None and entries is not self._state:
            self._state.clear()
            self._state.update(entries)

    @property
    def shares_weights(self) -> bool:
        """Whether the ranks use one physical copy of the weights in the host's memory."""
        return bool(self._native.shares_weights)

    @property
    def _ranks(self) -> int:
        return 1 if self.process_group is None else self.process_group.size()

    @property
    def _is_alone(self) -> bool:
        return self._ranks == 1

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._native is None:  # The constructor takes its groups together.
            super().add_param_group(param_group)
            return
        # Torch would compare the group with every earlier parameter.
        groups, self.param_groups = self.param_groups, self.param_groups[:0]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        added = param_group["params"]
        if any(parameter in self._numbers for parameter in added):
            raise ValueError("some parameters appear in more than one parameter group")
        if groups and ("param_names" in param_group) != ("param_names" in groups[0]):
            raise ValueError("all optimizer param groups should be with/without names")
        self._check(added)
        groups.append(param_group)
        try:
            self._take_new_groups()
        except Exception:
            groups.pop()
            raise
        if self._rest and not all(map(self._rest.knows, added)):
            self._has_unknown_model = True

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
        if meshes and not self._dtensors and max(meshes) < self._ranks:
            raise ValueError(
                f"shoal: the DTensors are on {max(meshes)} of the optimizer's {self._ranks} ranks, "
                "and nothing would average their gradients over the rest. Apply fully_shard too, "
                "or pass their mesh's group as process_group."
            )
        addresses = {storage_address(local_part(parameter)) for parameter in parameters}
        parameters += (p for address in addresses for p in self._by_storage.get(address, ()))
        if overlap := _parameters.find_overlap(parameters):
            one, other = (describe(parameters[index]) for index in overlap)
            raise ValueError(
                f"shoal: {one} and {other} share memory. To tie weights, use one Parameter twice."
            )

    def _take_new_groups(self) -> None:
        known = len(self._given_ids)
        groups = list(enumerate(self.param_groups[known:], known))
        added = {p: number for number, group in groups for p in group["params"]}
        # Alone and with no scale to undo, there is no reason to take gradients out of .grad.
        takes_gradients = not self._is_alone or self._scales_loss or self._is_offloaded
        specs = []
        dtensors = {}
        for index, (parameter, number) in enumerate(added.items(), len(self._parameters)):
            copies = 1
            if isinstance(parameter, DTensor):
                dtensors[index] = parameter
                meshes = max(1, self._ranks // parameter.device_mesh.size())
                copies = _parameters.copies_of(parameter) * meshes
                if self._scales_loss and parameter.dtype == torch.float16:
                    parameter.grad_dtype = torch.float32  # Unscaled, it would underflow.
            local, is_local = local_part(parameter), index in dtensors or not takes_gradients
            order = _parameters.dim_order(local)
            specs.append(native.ParameterSpec(local, order, number, is_local, 1 / copies))
        moved = [p for p in added if takes_gradients and not isinstance(p, DTensor)]
        with self._naming_parameters(self._parameters, list(added)), _aliases.following(moved):
            self._native.add(specs)
        for parameter in added:
            self._numbers[parameter] = len(self._parameters)
            self._parameters.append(parameter)
            self._by_storage[storage_address(local_part(parameter))].append(parameter)
        self._groups += added.values()
        self._dtensors |= dtensors
        self._given_ids += (list(map(id, group["params"])) for _, group in groups)
        _registry.add(self, added, are_taken=takes_gradients)
        _registry.add(self, dtensors.values(), are_taken=False)

    def _refresh(self, with_gradients: bool) -> None:
        if [list(map(id, group["params"])) for group in self.param_groups] != self._given_ids:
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
        self._backward_was_scaled = True
        super().backward(loss, **options)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward calls inside this send nothing over a network; the next one outside does.

        Hosts that share memory go on reducing, which costs less than keeping whole gradients.
        """
        return self._syncing(native.Sync.no_sync)

    def _accumulating(self) -> contextlib.AbstractContextManager[None]:
        """As `no_sync`, for a program that has not asked for it and so expects nothing of .grad."""
        return self._syncing(native.Sync.where_cheap)

    @contextlib.contextmanager
    def _syncing(self, sync: Any) -> Iterator[None]:
        before = self._native.set_sync(sync)
        with self._rest.averager.deferring() if self._rest else contextlib.nullcontext():
            try:
                yield
            finally:
                self._native.set_sync(before)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._rest:
            self._rest.averager.settle()
        with torch.no_grad():
            self._state.flush()
            self._refresh(with_gradients=True)
        settings = [self._settings(group) for group in self.param_groups]
        self._step(settings, self._parameters, rule_is_python=self._is_late)
        if self._dtensors:
            torch.autograd.graph.increment_version(self._dtensors.values())
        if self._rest:
            if self._has_unknown_model:
                self._has_unknown_model = False
                self._rest.find(self._numbers)
            self._rest.after_step()
        self._state.refresh()
        if self._scales_loss and not self._backward_was_scaled:
            self._backward_was_scaled = True
            warnings.warn(
                "shoal: the loss was not scaled, so small float16 gradients become zero. Call "
                "optimizer.backward(loss) in place of loss.backward(), or pass loss_scale=1.",
                stacklevel=2,
            )
        if not self._is_late:
            self._review_last_step()
        return loss

    # What checkpoints use.

    @contextlib.contextmanager
    def _shards(
        self, *, overwriting: bool, progress: list[Progress] | None = None
    ) -> Iterator[list[Shard]]:
        """Gives this rank's part of each parameter, in the order of `_progress`. Collective.

        With `overwriting`, all ranks fill every "weight", and the model has them after the block.
        A caller that fills the state gives the `progress` that it is going to set.
        """
        self._state.forget() if overwriting else self._state.flush()
        wanted = progress or self._progress
        with self._naming_parameters(self._parameters):
            self._refresh(with_gradients=False)
            self._native.begin_checkpoint(overwriting)
        shards = []
        for index, parameter in enumerate(self._parameters):
            first, last = self._native.piece(index)
            tensors = {"weight": self._native.weights_piece(index)}
            packed = {}
            for name in ["master"] * (parameter.element_size() == 2) + self._names_of(index):
                if name in self._packed_names:
                    packed[name] = PackedMoment(self._native, index, name, last - first)
                    tensors[name] = torch.empty(last - first, dtype=torch.bfloat16, device="meta")
                else:
                    slot, is_needed = getattr(native.Slot, name), wanted[index].keeps(name)
                    tensors[name] = self._native.state_piece(index, slot, is_needed)
            order = _parameters.dim_order(local_part(parameter))
            shards.append(Shard(parameter, order, first, tensors, packed))
        yield shards
        if overwriting:
            self._native.end_checkpoint()
            torch.autograd.graph.increment_version(self._parameters)

    @property
    def _progress(self) -> list[Progress]:
        self._catch_up()
        return list(map(self._state.whole.progress, range(len(self._parameters))))

    @_progress.setter
    def _progress(self, progress: list[Progress]) -> None:
        for index, (steps, has_moments) in enumerate(progress):
            self._native.set_progress(index, steps, has_moments)

    @property
    def _steps(self) -> list[int]:
        return [progress.steps for progress in self._progress]

    def state_dict(self) -> dict[str, Any]:
        """In torch's format, with all of the state. Any rank may ask for it, on its own."""
        live, entries = self._state, {}
        if self._is_alone:
            with self._shards(overwriting=False):  # It brings the masters up to date.
                pass
        for index, (parameter, steps) in enumerate(zip(self._parameters, self._steps, strict=True)):
            entry = live.peek(parameter)
            if steps and parameter.element_size() == 2:
                entry["master"] = live.whole.read(index, parameter, "master")
            if entry.keys() & {"master", *self._names_of(index)}:
                entry.setdefault("step", torch.tensor(float(steps), device="cpu"))
            if entry:
                entries[parameter] = entry
        self._state = entries  # type: ignore[assignment]
        try:
            return {**super().state_dict(), _COUNTERS: self._counters}
        finally:
            self._state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank must call this, with the same state."""
        has_counters = _COUNTERS in state_dict
        counters = _loss_scale.complete_counters(state_dict[_COUNTERS]) if has_counters else None
        groups = self.param_groups
        # torch checks and restores the groups. It would also round the state to the weights' dtype.
        super().load_state_dict({**state_dict, "state": {}})
        del vars(self)["state"]
        saved = {}
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, value in self.defaults.items():
                group.setdefault(name, value)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                saved[parameter] = state_dict["state"].get(key, {})
        try:
            self._state.load(saved)
        except ValueError:
            self.param_groups = groups
            raise
        if counters:
            self._counters = counters
