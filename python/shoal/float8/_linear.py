"""A linear layer's three matrix products, on operands that are rounded to float8."""

import math
from typing import Any, NamedTuple

import torch

from shoal.float8._casts import BLOCKS

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_round = torch.ops.shoal.float8_round.default


class Recipe(NamedTuple):
    """For each product, which elements of its operands share a scale, or None for no rounding.

    The input is (tokens, in), the weight (out, in), and the output's gradient (tokens, out).
    """

    rule: str
    gradient_dtype: torch.dtype
    for_output: str
    gradient_for_input: str
    weight_for_input: str
    for_weight: str | None


RECIPES = {
    "tensorwise": Recipe("amax", _E5M2, "tensor", "tensor", "tensor", "tensor"),
    "rowwise": Recipe("power_of_two", _E4M3, "row", "row", "column", "column"),
    "rowwise_with_gw_hp": Recipe("power_of_two", _E4M3, "row", "row", "tensor", None),
}


def rounded(matrix: torch.Tensor, dtype: torch.dtype, scaling: str, rule: str) -> torch.Tensor:
    """`dequantize(quantize(matrix))` in one pass. A transposed matrix stays so, with no copy."""
    rows, columns = BLOCKS[scaling]
    result: torch.Tensor = (
        _round(matrix.T, dtype, columns, rows, rule).T
        if not matrix.is_contiguous() and matrix.T.is_contiguous()
        else _round(matrix, dtype, rows, columns, rule)
    )
    if torch.is_grad_enabled() and matrix.requires_grad:
        # In a backward with create_graph, derivatives pass straight through the rounding.
        return result + (matrix - matrix.detach())
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, name: str) -> torch.Tensor:
        # Not the rounded operands: they would be a second copy of every weight and activation.
        ctx.save_for_backward(input, weight)
        ctx.recipe_name, recipe = name, RECIPES[name]
        left = rounded(input, _E4M3, recipe.for_output, recipe.rule)
        right = rounded(weight, _E4M3, recipe.for_output, recipe.rule)
        return _multiply(left, right.T).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        recipe = RECIPES[ctx.recipe_name]
        of_input = of_weight = left = None
        if ctx.needs_input_grad[0]:
            left = rounded(gradient, recipe.gradient_dtype, recipe.gradient_for_input, recipe.rule)
            right = rounded(weight, _E4M3, recipe.weight_for_input, recipe.rule)
            of_input = _multiply(left, right).to(input.dtype)
        if ctx.needs_input_grad[1]:
            if recipe.for_weight is None:
                left, right = gradient.float(), input.float()
            else:
                if left is None or recipe.for_weight != recipe.gradient_for_input:
                    left = rounded(gradient, recipe.gradient_dtype, recipe.for_weight, recipe.rule)
                right = rounded(input, _E4M3, recipe.for_weight, recipe.rule)
            # In the weight's own layout, or autograd would copy it.
            is_plain = weight.is_contiguous()
            of_weight = _multiply(left.T, right) if is_plain else _multiply(right.T, left).T
            of_weight = of_weight.to(weight.dtype)
        return of_input, of_weight, None


def _multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In float32, as float8 hardware accumulates, whatever autocast says."""
    if not torch.is_autocast_enabled("cpu"):
        return torch.mm(left, right)
    with torch.autocast("cpu", enabled=False):
        return torch.mm(left, right)


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: str
) -> torch.Tensor:
    """`torch.nn.functional.linear` by a recipe."""
    if input.is_nested and input.layout == torch.strided:  # From nn.TransformerEncoder.
        parts = input.unbind()
        joined = linear(torch.cat(parts), weight, bias, recipe)
        return torch.nested.as_nested_tensor(list(torch.split(joined, [len(p) for p in parts])))
    if torch.is_autocast_enabled("cpu"):
        input = input.to(torch.get_autocast_dtype("cpu"))
    *tokens, features = input.shape
    matrix = input.reshape(math.prod(tokens), features)
    output: torch.Tensor = _Product.apply(matrix, weight, recipe)
    if bias is not None:
        output = output + bias.to(output.dtype)
    return output.view(*tokens, weight.shape[0])
