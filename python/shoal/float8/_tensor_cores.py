"""A linear layer's three matrix products on float8 tensor cores."""

import functools
from typing import Any

import torch
from torch.nn import functional

from shoal._compat.tensors import assume_constant_result, scaled_mm
from shoal.float8._gathered import Gathered
from shoal.float8._recipes import E4M3, Recipe
from shoal.float8._scaled_cast import Operand, scaled_cast, transpose

# scaled_mm wants a multiple of this for the summed dimension and for the result's columns.
_ALIGNMENT = 16


@functools.cache
def _has_cores(device: torch.device) -> bool:
    # AMD's cards report a capability too, but most that have float8 have other types of it.
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def has_cores(device: torch.device) -> bool:
    return _has_cores(device)


assume_constant_result(has_cores)


def obstacle(weight: torch.Tensor) -> str | None:
    """Why products with this weight cannot use tensor cores."""
    if not has_cores(weight.device):
        return "its device has no float8 tensor cores that Shoal uses"
    if any(side == 0 or side % _ALIGNMENT for side in weight.shape):
        return f"its weight's sides are not multiples of {_ALIGNMENT}"
    return None


def forward(
    input: torch.Tensor, weight: torch.Tensor, recipe: Recipe
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The output, and the amaxes of the input and the weight if backward() can use them."""
    left: Any = scaled_cast(input, E4M3, recipe.rule, recipe.for_output)[0]
    if isinstance(weight, Gathered):
        right: Any = weight.operand()
    else:
        right = scaled_cast(weight, E4M3, recipe.rule, recipe.for_output)[0]
    output = _multiply(left, right, input.dtype, is_hasty=True)
    return (
        (output, left.amax, right.amax) if recipe.for_output == "tensor" else (output, None, None)
    )


def backward(
    gradient: torch.Tensor,
    saved: tuple[torch.Tensor, ...],
    needs: tuple[bool, ...],
    recipe: Recipe,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    input, weight, input_amax, weight_amax = saved
    tokens, rule = len(input), recipe.rule
    for_input = recipe.gradient_for_input if needs[0] else None
    for_weight = recipe.for_weight if needs[1] else None
    if for_weight is not None and tokens % _ALIGNMENT:
        # Zeros change neither a scale nor a sum.
        gradient = functional.pad(gradient, (0, 0, 0, -tokens % _ALIGNMENT))
        input = functional.pad(input, (0, 0, 0, -tokens % _ALIGNMENT))
    by_token, by_feature = scaled_cast(gradient, recipe.gradient_dtype, rule, for_input, for_weight)

    of_input = of_weight = None
    if by_token is not None:
        if isinstance(weight, Gathered):
            right: Any = transpose(weight.operand())
        else:
            right = scaled_cast(weight, E4M3, rule, None, recipe.weight_for_input, weight_amax)[1]
        of_input = _multiply(by_token, right, input.dtype)[:tokens]
    # In the weight's own layout, or autograd would copy it.
    is_plain = weight.is_contiguous()
    if by_feature is not None:
        right = scaled_cast(input, E4M3, rule, None, for_weight, input_amax)[1]
        if is_plain:
            of_weight = _multiply(by_feature, right, weight.dtype)
        else:
            of_weight = _multiply(right, by_feature, weight.dtype).T
    elif needs[1]:
        of_weight = (gradient.T @ input if is_plain else (input.T @ gradient).T).to(weight.dtype)
    return of_input, of_weight


def _multiply(
    left: Operand, right: Operand, dtype: torch.dtype, is_hasty: bool = False
) -> torch.Tensor:
    """`left @ right.T`. A hasty sum stays in the cores' narrow accumulators, as torchao's does."""

    def product(of_left: torch.Tensor, of_right: torch.Tensor, result: torch.dtype) -> torch.Tensor:
        return scaled_mm(
            left.codes, right.codes.T, of_left, of_right, out_dtype=result, use_fast_accum=is_hasty
        )

    if left.scale.numel() == 1 and right.scale.numel() == 1:
        return product(left.reciprocal.view(()), right.reciprocal.view(()), dtype)
    of_rows = left.reciprocal.expand(len(left.codes), 1).contiguous()
    of_columns = right.reciprocal.expand(len(right.codes), 1).contiguous().view(1, -1)
    if dtype == torch.bfloat16:
        return product(of_rows, of_columns, dtype)
    # With scales by row, the result can be bfloat16 alone on some cards.
    one = of_rows.new_ones(())
    wide = product(one, one, torch.float32) * of_rows * of_columns
    return wide if dtype == torch.float32 else wide.to(dtype)  # See _Product.forward.
