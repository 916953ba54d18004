"""A linear layer's three matrix products, on operands that are rounded to float8."""

import contextlib
import math
from typing import Any

import torch

from shoal._compat.tensors import untracked_view
from shoal.float8 import _operators, _tensor_cores
from shoal.float8._casts import BLOCKS
from shoal.float8._gathered import Gathered
from shoal.float8._recipes import E4M3, RECIPES, Recipe
from shoal.float8._scaled_cast import scaled_cast

_round = torch.ops.shoal.float8_round.default


def rounded(matrix: torch.Tensor, dtype: torch.dtype, scaling: str, rule: str) -> torch.Tensor:
    """`dequantize(quantize(matrix))`. A transposed matrix stays so, with no copy."""
    if isinstance(matrix, Gathered):
        result = matrix.rounded()
    elif not matrix.is_contiguous() and matrix.T.is_contiguous():
        flipped = {"row": "column", "column": "row"}.get(scaling, scaling)
        result = _rounded(matrix.detach().T, dtype, flipped, rule).T
    else:
        result = _rounded(matrix.detach(), dtype, scaling, rule)
    if torch.is_grad_enabled() and matrix.requires_grad:
        # In a backward with create_graph, derivatives pass straight through the rounding.
        return result + (matrix - matrix.detach())
    return result


def _rounded(matrix: torch.Tensor, dtype: torch.dtype, scaling: str, rule: str) -> torch.Tensor:
    if matrix.is_cpu or matrix.is_meta:
        return _round(matrix, dtype, *BLOCKS[scaling], rule)  # type: ignore[no-any-return]
    if scaling == "column":
        operand: Any = scaled_cast(matrix, dtype, rule, None, scaling)[1]
        return _operators.decode(operand.codes, operand.scale, torch.float32).T
    operand = scaled_cast(matrix, dtype, rule, scaling)[0]
    return _operators.decode(operand.codes, operand.scale, torch.float32)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, name: str) -> torch.Tensor:
        ctx.recipe_name, recipe = name, RECIPES[name]
        ctx.is_native = _tensor_cores.obstacle(weight) is None and len(input) != 0
        input_amax = weight_amax = None
        with _without_autocast(input):
            if ctx.is_native:
                output, input_amax, weight_amax = _tensor_cores.forward(input, weight, recipe)
            else:
                left = rounded(input, E4M3, recipe.for_output, recipe.rule)
                right = rounded(weight, E4M3, recipe.for_output, recipe.rule)
                output = torch.mm(left, right.T)
                # Torch 2.11 compiles the gradient to zero if the last operation changes nothing.
                if output.dtype != input.dtype:
                    output = output.to(input.dtype)
        # Not the rounded operands: they would be a second copy of every weight and activation.
        ctx.save_for_backward(input, weight, input_amax, weight_amax)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # The tensor cores' product has no derivative, which create_graph needs.
        is_native = ctx.is_native and not torch.is_grad_enabled()
        products = _tensor_cores.backward if is_native else _emulated_backward
        with _without_autocast(gradient):
            of_input, of_weight = products(
                gradient, ctx.saved_tensors, ctx.needs_input_grad, RECIPES[ctx.recipe_name]
            )
        return of_input, of_weight, None


def _emulated_backward(
    gradient: torch.Tensor,
    saved: tuple[torch.Tensor, ...],
    needs: tuple[bool, ...],
    recipe: Recipe,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """In float32, as float8 hardware accumulates."""
    input, weight = saved[:2]
    of_input = of_weight = left = None
    if needs[0]:
        left = rounded(gradient, recipe.gradient_dtype, recipe.gradient_for_input, recipe.rule)
        right = rounded(weight, E4M3, recipe.weight_for_input, recipe.rule)
        of_input = torch.mm(left, right).to(input.dtype)
    if needs[1]:
        if recipe.for_weight is None:
            left, right = gradient.float(), input.float()
        else:
            if left is None or recipe.for_weight != recipe.gradient_for_input:
                left = rounded(gradient, recipe.gradient_dtype, recipe.for_weight, recipe.rule)
            right = rounded(input, E4M3, recipe.for_weight, recipe.rule)
        # In the weight's own layout, or autograd would copy it.
        is_plain = weight.is_contiguous()
        of_weight = torch.mm(left.T, right) if is_plain else torch.mm(right.T, left).T
        of_weight = of_weight.to(weight.dtype)
    return of_input, of_weight


def _is_autocast(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _without_autocast(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    if _is_autocast(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: str
) -> torch.Tensor:
    """`torch.nn.functional.linear` by a recipe."""
    if input.is_nested and input.layout == torch.strided:  # From nn.TransformerEncoder.
        parts = input.unbind()
        joined = linear(torch.cat(parts), weight, bias, recipe)
        return torch.nested.as_nested_tensor(list(torch.split(joined, [len(p) for p in parts])))
    if _is_autocast(input):
        input = input.to(torch.get_autocast_dtype(input.device.type))
    *tokens, features = input.shape
    matrix = input.reshape(math.prod(tokens), features)
    output: torch.Tensor = _Product.apply(matrix, weight, recipe)
    if bias is not None:
        output = output + bias.to(output.dtype)
    # Autograd must not see a view: changing one in place would drop FSDP2's hook on it.
    return untracked_view(output, (*tokens, weight.shape[0]))  # type: ignore[no-any-return]
