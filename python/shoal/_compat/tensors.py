"""Torch's tensors, their subclasses and their operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_aten = torch.ops.aten

tree_map_only = _pytree.tree_map_only
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
no_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
can_assign_data = torch._has_compatible_shallow_copy_type
scaled_mm = torch._scaled_mm
#: A view that autograd takes for a new tensor.
untracked_view = _aten._unsafe_view.default

#: For each operator on lists that clipping and zero_grad() use, the operator on one tensor.
FOREACH_OPERATORS = {
    _aten._foreach_norm: _aten.linalg_vector_norm,
    _aten._foreach_zero_: _aten.zero_,
    _aten._foreach_mul_: _aten.mul_,
    _aten._foreach_div_: _aten.div_,
}


def is_grad_scalers(operator: Any) -> bool:
    return bool(operator.__name__.startswith("_amp_"))


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def assume_constant_result(function: Callable[..., object]) -> None:
    """As torch.compiler's, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What a DTensor wraps, of which `to_local()` may give only a view. Otherwise `tensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharding(placement: object) -> bool:
    """Whether it is a plain shard, or the strided one that FSDP2 makes over tensor parallelism."""
    from torch.distributed.tensor import placement_types

    return type(placement) in (placement_types.Shard, placement_types._StridedShard)
