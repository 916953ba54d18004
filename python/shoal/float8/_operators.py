"""The casts of src/kernels/float8 in torch's operators, for devices. The host never waits."""

import math

import torch
from torch.nn import functional

_NAN_BITS = 0x7FC00000


def amax_of(values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """The largest magnitude, or NaN, in float32. It keeps `dims`."""
    if values.numel() == 0:
        return values.sum(dims, keepdim=True, dtype=torch.float32)
    amax: torch.Tensor = torch.linalg.vector_norm(values, math.inf, dims, keepdim=True)
    return amax.float()


def scale_for(amax: torch.Tensor, dtype: torch.dtype, rule: str) -> torch.Tensor:
    """By the rule "amax" or "power_of_two".

    Devices and compilers differ in the last bit of a float32 quotient or logarithm, but not in that
    of a float64 one that is rounded to float32.
    """
    scale = (torch.finfo(dtype).max / amax.double().clamp(min=1e-12)).float()
    if rule == "power_of_two":
        return scale.double().log2().float().floor().double().exp2().float()
    return scale


def encode(scaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype)


def decode(codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    decoded = codes.float()
    values = decoded / scale
    largest, beyond = torch.finfo(dtype).max, 2.0**16 if dtype == torch.float16 else math.inf
    saturates = (values.abs() <= beyond) & decoded.isfinite()
    return torch.where(saturates, values.clamp(-largest, largest), values).to(dtype)


def quantize(
    tensor: torch.Tensor, dtype: torch.dtype, block: tuple[int, int], rule: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and the scales in row-major order. `tensor` is not empty."""
    blocks = _in_blocks(tensor, block)
    if rule == "one":
        stored = scale = blocks.new_ones((1, 1, 1, 1), dtype=torch.float32)
    elif rule == "e8m0":
        exponent = amax_of(blocks, (1, 3)).view(torch.int32) >> 23 & 0xFF
        code = (exponent - math.floor(math.log2(torch.finfo(dtype).max))).clamp(min=0)
        stored = torch.where(exponent == 0xFF, 0xFF, code).byte().view(torch.float8_e8m0fnu)
        scale = _scale_of_e8m0(stored)
    else:
        stored = scale = _plain_nan(scale_for(amax_of(blocks, (1, 3)), dtype, rule))
    scaled = blocks * scale
    largest = torch.finfo(dtype).max
    odd = scaled if dtype == torch.float8_e5m2 else math.nan  # No other type has infinity.
    scaled = torch.where(scaled.isinf(), odd, scaled.clamp(-largest, largest))
    return _out_of_blocks(_plain_nan(scaled), tensor).to(dtype), stored


def dequantize(
    codes: torch.Tensor, stored: torch.Tensor, block: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    blocks = _in_blocks(codes.float(), block)
    scale = stored if stored.dtype == torch.float32 else _scale_of_e8m0(stored)
    scale = scale.reshape(blocks.shape[0], 1, blocks.shape[2], 1)
    return _out_of_blocks(decode(blocks, scale, dtype), codes)


def _scale_of_e8m0(stored: torch.Tensor) -> torch.Tensor:
    code = stored.view(torch.uint8).int()
    bits = torch.where(code == 0xFE, 1 << 22, (254 - code) << 23)
    return torch.where(code == 0xFF, _NAN_BITS, bits).view(torch.float32)


def _plain_nan(values: torch.Tensor) -> torch.Tensor:
    """Devices differ in the sign of the NaN that they make."""
    return torch.where(values.isnan(), math.nan, values)


def _as_matrix(tensor: torch.Tensor) -> tuple[int, int]:
    columns = tensor.shape[-1] if tensor.dim() else 1
    return tensor.numel() // columns, columns


def _in_blocks(tensor: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """As (blocks down, a block's rows, blocks across, a block's columns), filled up with zeros."""
    rows, columns = _as_matrix(tensor)
    high, broad = min(block[0] or rows, rows), min(block[1] or columns, columns)
    matrix = tensor.detach().reshape(rows, columns)
    if rows % high or columns % broad:
        matrix = functional.pad(matrix, (0, -columns % broad, 0, -rows % high))
    return matrix.reshape(-1, high, matrix.shape[1] // broad, broad)


def _out_of_blocks(blocks: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    rows, columns = _as_matrix(like)
    return blocks.flatten(2).flatten(0, 1)[:rows, :columns].reshape(like.shape).contiguous()
