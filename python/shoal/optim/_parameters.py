"""What the optimizer needs to know about a parameter: its layout, its local part, its name."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shoal._compat.tensors import local_part
from shoal._native import native
from shoal.optim._living import living_modules

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Progress(NamedTuple):
    """How far a parameter has been trained, as `Progress` says in C++."""

    steps: int = 0
    has_moments: bool = False

    def keeps(self, name: str) -> bool:
        """State that is not kept is zeros, in memory that has not been touched."""
        return self.steps > 0 if name == "master" else self.has_moments


@dataclass(frozen=True)
class PackedMoment:
    """One rank's piece of a moment that is kept in 8 bits."""

    optimizer: Any
    index: int
    name: str
    count: int

    def read(self) -> torch.Tensor:
        """A flat copy in bfloat16, which holds every value exactly."""
        slot = getattr(native.Slot, self.name)
        flat: torch.Tensor = self.optimizer.read_state(self.index, slot, False)
        return flat.bfloat16()

    @contextlib.contextmanager
    def replacing(self) -> Iterator[torch.Tensor]:
        """Gives flat zeros, whose values become the moment's after the block."""
        flat = torch.zeros(self.count, dtype=torch.float32, device="cpu")
        yield flat
        self.optimizer.pack_moment(self.index, getattr(native.Slot, self.name), flat)


@dataclass(frozen=True)
class Shard:
    """What one rank holds of one parameter, for checkpoints.

    The rank's local tensor is the parameter, or a DTensor's local part. Its elements are numbered
    in `dim_order`, outermost first, and each of `tensors` is a flat, writable view of those from
    `first` on: "weight", then "master" for 16-bit weights, then the state under torch's names.
    Those that are in `packed` have no such view, and are meta tensors.
    """

    parameter: torch.Tensor
    dim_order: tuple[int, ...]
    first: int
    tensors: dict[str, torch.Tensor]
    packed: dict[str, PackedMoment] = field(default_factory=dict)


class Piece(NamedTuple):
    """A rank's part of one parameter, as `UpdateArgs` and `PackedMoments` describe it in C++.

    The gradient has the weights' type or their wide type, and the state has the wide type. State
    that the settings do not need is None. Moments in 8 bits are uint8, in whole blocks.
    """

    settings: Any  # A native.UpdateSettings. The pieces of a parameter group have the same object.
    step: int  # Counting this one.
    parameter: int
    first_element: int
    weights: torch.Tensor
    gradient: torch.Tensor
    master: torch.Tensor | None
    first_moment: torch.Tensor | None
    second_moment: torch.Tensor | None
    largest_second_moment: torch.Tensor | None


def local_gradient(parameter: DTensor) -> torch.Tensor | None:
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    if gradient is None:
        return None
    local = local_part(gradient)
    return local.wait() if hasattr(local, "wait") else local


def copies_of(parameter: DTensor) -> int:
    """How many ranks hold each element."""
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    dims = range(tensor.dim())
    strides = tensor.stride()
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=lambda d: -strides[d]))


def find_fault(parameter: torch.Tensor) -> str | None:
    """Why the optimizer cannot take this parameter, if it cannot."""
    local = local_part(parameter)
    if local.is_meta:
        return "is on the meta device; give it memory first, as with to_empty()"
    if local.dtype not in _DTYPES:
        return f"is {local.dtype}, and shoal.optim takes float16, bfloat16, float32 and float64"
    if torch.nn.parameter.is_lazy(local):
        return "is not initialised yet; run the lazy module once first"
    if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(local).__name__}, whose memory shoal.optim cannot update"
    if local.layout != torch.strided or not local.permute(dim_order(local)).is_contiguous():
        return "is sparse, or a view with gaps or repeats; make it from a contiguous() copy"
    if not parameter.is_leaf:
        return "is not a leaf tensor"
    return None


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def find_stray(parameters: list[torch.Tensor], device: torch.device | None = None) -> str | None:
    """What is not on `device`, or else on the first parameter's, if anything is."""
    for parameter in parameters:
        own = local_part(parameter).device
        if own != (device := device or own):
            return f"{describe(parameter)} is on {own}, and the optimizer is for {device}"
    return None


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def find_overlap(parameters: list[torch.Tensor]) -> tuple[int, int] | None:
    """The indices of two parameters that share memory, if any do."""
    parts = map(local_part, parameters)
    spans = sorted((p.data_ptr(), p.nbytes, index) for index, p in enumerate(parts) if p.numel())
    for (start, size, one), (next_start, _, other) in itertools.pairwise(spans):
        if start + size > next_start:
            return one, other
    return None


def describe(parameter: torch.Tensor) -> str:
    """Names a parameter for an error.

    An optimizer is rarely given names, so this looks for the outermost module that has it.
    """
    names = [
        name
        for module in living_modules()
        for name, candidate in module.named_parameters()
        if candidate is parameter
    ]
    if names:
        return f'parameter "{max(names, key=len)}"'
    return f"a parameter of shape {tuple(parameter.shape)}"


def is_plain(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
    )
