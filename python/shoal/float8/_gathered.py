"""Has FSDP2 all-gather a layer's weight in float8, for the tensorwise recipe.

FSDP2 looks for two functions on a shard. They are set on the plain tensor, so optimizers and
checkpoints see nothing unusual.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal._compat.tensors import (
    is_mutating,
    local_part,
    make_wrapper_subclass,
    no_torch_function,
    tree_map_only,
)
from shoal.float8._casts import Quantized, dequantize, quantize
from shoal.float8._operators import amax_of, scale_for
from shoal.float8._recipes import E4M3
from shoal.float8._scaled_cast import Operand, scaled_cast

_aten = torch.ops.aten
_VIEWS = {_aten.alias, _aten.as_strided, _aten.detach, _aten.permute, _aten.t, _aten.view}


class Gathered(torch.Tensor):
    """A whole weight as codes with one scale. Other code than ours reads it as rounded values."""

    codes: torch.Tensor  # As bytes, which every backend can gather.
    largest: torch.Tensor  # The amax, which is the name of a method.

    def __new__(cls, codes: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> "Gathered":
        return make_wrapper_subclass(
            cls, codes.shape, codes.stride(), dtype=dtype, device=codes.device
        )

    def __init__(self, codes: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> None:
        self.codes, self.largest = codes, amax

    def operand(self) -> Operand:
        scale = scale_for(self.largest, E4M3, "amax")
        return Operand(self.codes.contiguous().view(E4M3), self.largest, scale, scale.reciprocal())

    def rounded(self) -> torch.Tensor:
        """In float32."""
        scale = scale_for(self.largest, E4M3, "amax").view(())
        if not self.codes.is_contiguous() and self.codes.T.is_contiguous():
            return dequantize(Quantized(self.codes.T.view(E4M3), scale, (0, 0))).T
        return dequantize(Quantized(self.codes.view(E4M3), scale, (0, 0)))

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket in _VIEWS:
            return cls(op(args[0].codes, *args[1:], **kwargs), args[0].largest, args[0].dtype)
        if is_mutating(op) and any(isinstance(it, cls) for it in (args[0], kwargs.get("out"))):
            raise RuntimeError(
                "shoal: this weight was gathered in float8, and cannot be changed. Change its "
                "shard, or convert with float8_gather=False."
            )
        args, kwargs = tree_map_only(cls, lambda it: it.rounded().to(it.dtype), (args, kwargs))
        return op(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "largest"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtype: torch.dtype, *_: Any) -> "Gathered":
        return Gathered(inner["codes"], inner["largest"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Gathered(float8, {list(self.shape)}, {self.dtype}, {self.device})"


def is_shard(weight: Any) -> bool:
    return local_part(weight) is not weight


def is_marked(weight: Any) -> bool:
    if isinstance(weight, Gathered):
        return True
    return is_shard(weight) and hasattr(local_part(weight), "fsdp_pre_all_gather")


def mark(weight: Any, is_wanted: bool) -> None:
    """FSDP2 loses the mark where it pads a shard or fetches it from the host, so those get none."""
    if not is_shard(weight):
        return
    shard: Any = local_part(weight)
    mesh = weight.device_mesh
    *outer, inner = weight.placements
    is_even = inner.is_shard(0) and mesh.size(-1) > 1 and len(weight) % mesh.size(-1) == 0
    is_plain = all(it.is_replicate() for it in outer) and weight.dtype.is_floating_point
    if is_wanted and is_even and is_plain and shard.device.type in (mesh.device_type, "meta"):
        shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather = _before_gather, _after_gather
    elif is_marked(weight):
        del shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather


def _before_gather(
    mesh: Any, _size: object, _stride: object, layer: nn.Module, policy: Any
) -> tuple[tuple[torch.Tensor], torch.Tensor | None]:
    weight: Any = layer.weight
    shard = local_part(weight).detach().to(policy.param_dtype or weight.dtype)
    if not getattr(layer, "float8_gather", False):
        mark(weight, False)  # An embedding was tied to it out of convert()'s sight.
        return (shard,), None
    amax = amax_of(shard, (0, 1)).abs()
    # As integers, since not every backend's MAX keeps NaN.
    dist.all_reduce(amax.view(torch.int32), dist.ReduceOp.MAX, mesh.get_group())
    if shard.is_cpu:
        codes = quantize(shard * scale_for(amax, E4M3, "amax"), E4M3, "none").data
    else:
        operand: Any = scaled_cast(shard, E4M3, "amax", "tensor", amax=amax)[0]
        codes = operand.codes
    return (codes.view(torch.uint8),), amax


def _after_gather(
    outputs: tuple[torch.Tensor], amax: torch.Tensor, dtype: torch.dtype, *, out: Any = None
) -> tuple[Gathered, tuple[torch.Tensor]] | None:
    if not amax.is_cpu:
        amax.record_stream(torch.accelerator.current_stream(amax.device))
    if out is None:
        return Gathered(outputs[0], amax, dtype), outputs
    out.largest = amax
    return None
