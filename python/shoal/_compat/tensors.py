"""Torch's tensors, their subclasses and their operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_aten = torch.ops.aten

tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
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
#: GradScaler's, which also reports whether any element is not finite.
unscale_ = _aten._amp_foreach_non_finite_check_and_unscale_


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that the operator changes in place."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return [given.get(it.name) for it in schema if it.alias_info and it.alias_info.is_write]


def forbid_access(tensor: torch.Tensor, message: str) -> None:
    """Gives it a storage whose every use raises."""
    tensor.data = tensor.new_empty(1).expand(tensor.shape)
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def is_held_natively(tensor: torch.Tensor) -> bool:
    """Whether torch itself refers to it, as it does to the base of a view."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined, unused-ignore]


def backward_call() -> int:
    """Numbers the backward call under way."""
    return torch._C._current_graph_task_id()


def call_after_backward(function: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)  # type: ignore[arg-type]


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
