"""The route on which a device updates the weights. src/training/device_steps.h has the plan."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from shoal._native import native
from shoal.optim import _groups, _kernels, _packing, _passes
from shoal.optim._host import Outcome

_PACKINGS = {"exp_avg": _packing.FIRST_MOMENT, "exp_avg_sq": _packing.SECOND_MOMENT}


class DeviceRoute:
    """Keeps the state, and queues each step's work."""

    #: A step returns before its outcome is known.
    is_late = True
    shares_weights = False

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, packs_moments: bool
    ) -> None:
        hosts, devices = _groups.for_hosts(group), _groups.for_devices(group, device)
        self.native = native.device_optimizer(hosts, devices, device, packs_moments)
        self.native.measure_with(_kernels.measure_address(device))
        self._device, self._is_alone = device, hosts is None
        self._packings = _PACKINGS if packs_moments else {}
        # For each parameter: its state by name, made on first use; where its piece starts; and
        # what its squares count for, if it is local.
        self._state: list[dict[str, torch.Tensor]] = []
        self._starts: list[int] = []
        self._norm_weights: list[float | None] = []
        self._stateless: set[int] = set()  # During a checkpoint.

        # Of the last step, until its outcome is taken.
        self._report: torch.Tensor | None = None
        self._reported: torch.Event | None = None
        self._scale: torch.Tensor | None = None
        self._disagreement: tuple[int, int] | None = None

    @property
    def loss_scale(self) -> float | torch.Tensor:
        """For the next backward call."""
        return float(self.native.guard.loss_scale) if self._scale is None else self._scale

    def add(self, specs: list[Any]) -> None:
        self.native.add(specs)
        for index, spec in enumerate(specs, len(self._state)):
            self._state.append({})
            self._starts.append(self.native.piece_start(index))
            self._norm_weights.append(spec.norm_weight if spec.is_local else None)

    def step(self, settings: list[Any], groups: list[int], max_norm: float | None) -> None:
        """The last outcome must have been taken. `groups` has each parameter's settings' index."""
        updates, norms, scale_if_finite, scale_if_skipped = self.native.begin_step(
            settings, max_norm
        )
        names = list(map(_state_names, settings))
        pieces = [self._piece(settings[groups[u[0]]], names[groups[u[0]]], *u) for u in updates]
        squares, findings = self._share(self._local_squares(pieces), norms)
        norm = (squares + norms[:, 0].square().sum()).sqrt()
        is_bad = ~norm.isfinite()
        factor = torch.ones_like(norm)
        if max_norm is not None:
            factor = torch.fmin(factor, max_norm / (norm + 1e-6))
        skip = is_bad.float()
        _passes.update(pieces, factor, skip)
        self.native.end_step()

        if self.native.guard.scale_is_dynamic:
            scale = torch.full_like(skip, scale_if_finite)
            self._scale = scale.masked_fill_(is_bad, scale_if_skipped)
        self._send_to_host(torch.stack([norm, factor, skip.double(), *findings]))

    def _piece(
        self,
        settings: Any,
        names: tuple[str | None, ...],
        index: int,
        step: int,
        weights: torch.Tensor,
        gradient: torch.Tensor,
    ) -> _passes.Piece:
        master = "master" if weights.element_size() == 2 else None
        state = (self._kept(index, name, weights) if name else None for name in (master, *names))
        return _passes.Piece(settings, step, index, self._starts[index], weights, gradient, *state)

    def _kept(self, index: int, name: str, weights: torch.Tensor) -> torch.Tensor:
        state = self._state[index]
        if name not in state and name in self._packings:
            state[name] = weights.new_zeros(_packing.size_of(len(weights)), dtype=torch.uint8)
        elif name not in state:
            state[name] = torch.zeros_like(weights, dtype=_passes.wide_type(weights.dtype))
        return state[name]

    def _local_squares(self, pieces: list[_passes.Piece]) -> torch.Tensor:
        by_weight = defaultdict(list)
        for piece in pieces:
            if weight := self._norm_weights[piece.parameter]:
                by_weight[weight].append(piece.gradient)
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for weight, gradients in by_weight.items():
            squares.add_(_passes.sum_of_squares(gradients), alpha=weight)
        return squares

    def _share(
        self, squares: torch.Tensor, norms: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Sums the ranks' squares, and compares what must be the same on all of them.

        The findings are whether a rank differs from rank 0, which one, and in what: 0 is the norms
        of the gradients, and the buckets of weights follow.
        """
        if self._is_alone:
            return squares, []
        prints = [norms.view(torch.int64).sum(), *self.native.fingerprints()]
        rows = self.native.gather(torch.stack([squares.view(torch.int64), *prints]))
        differs, place = (rows[:, 1:] != rows[0, 1:]).double().view(-1).max(0)
        findings = [differs, (place // len(prints)).double(), (place % len(prints)).double()]
        return rows[:, 0].view(torch.float64).sum(), findings

    def _send_to_host(self, report: torch.Tensor) -> None:
        if report.is_cpu:
            self._report = report
            return
        pinned = torch.empty(report.shape, dtype=report.dtype, device="cpu", pin_memory=True)
        self._report = pinned.copy_(report, non_blocking=True)
        self._reported = torch.accelerator.current_stream(self._device).record_event()

    def take_outcome(self) -> Outcome | None:
        """Of the last step, once. It waits for that step, and for nothing that was queued since."""
        if self._report is None:
            return None
        if self._reported is not None:
            self._reported.synchronize()
        norm, factor, skip, *findings = self._report.tolist()
        self._report = self._scale = None
        self.native.conclude(not skip)
        if findings and findings[0]:
            self._disagreement = int(findings[1]), int(findings[2])
        return Outcome(norm, factor, bool(skip))

    def check_agreement(self) -> None:
        """Raises on all ranks, once, if the outcome that was taken showed them to differ."""
        if self._disagreement is None:
            return
        (rank, place), self._disagreement = self._disagreement, None
        if place > 0:
            self.native.refuse_unequal_bucket(place - 1, rank)
        raise RuntimeError(
            f"shoal: before the last step, rank 0 and rank {rank} multiplied their gradients by "
            "different tensors. The ranks hold parts of one gradient, so all must scale it alike."
        )

    def begin_checkpoint(self, overwriting: bool, steps: list[int]) -> None:
        """`steps` are the counts to be saved or loaded. Where they are 0, no state is needed."""
        self.native.begin_checkpoint()
        self._stateless = {index for index, count in enumerate(steps) if not count}
        for index, state in enumerate(self._state):
            if "master" in state and not overwriting:
                _passes.adopt_edits(state["master"], self.native.weights_piece(index))

    def state_piece(self, index: int, name: str) -> torch.Tensor:
        """A flat view. For a moment in 8 bits, it has only the right length."""
        weights = self.native.weights_piece(index)
        is_spared = index in self._stateless and name not in self._state[index]
        if is_spared or name in self._packings:
            zero: torch.Tensor = weights.new_zeros(1, dtype=_passes.wide_type(weights.dtype))
            return zero.expand(len(weights))
        return self._kept(index, name, weights)

    def pack_moment(self, index: int, name: str, flat: torch.Tensor) -> None:
        if index in self._stateless:
            self._state[index].pop(name, None)
            return
        packed = self._kept(index, name, self.native.weights_piece(index))
        self._packings[name].pack(flat.to(self._device), packed)

    def unpack_moment(self, index: int, name: str, flat: torch.Tensor) -> None:
        packed = self._state[index].get(name)
        if packed is None:
            flat.zero_()
        else:
            flat.copy_(self._packings[name].unpack(packed, len(flat)))


def _state_names(settings: Any) -> tuple[str | None, ...]:
    """Of a Piece's three moments."""
    if settings.is_adam:
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if settings.amsgrad else None
    return "momentum_buffer" if settings.beta1 else None, None, None
