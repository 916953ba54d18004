"""The 8-bit moments of src/kernels/float8/packing.h in torch's operators, where no kernel serves.

The names are those of src/kernels/float8/float8.h. A packed tensor is uint8, and has whole blocks.
"""

from dataclasses import dataclass

import torch

from shoal._native import native

BLOCK = 256

_UNIT_BYTES = 4
_MANTISSA_BITS = 3
_SHIFT = 23 - _MANTISSA_BITS
_INFINITY_BITS = 0x7F800000
_SIGN_BIT = 0x80


def size_of(count: int) -> int:
    """The bytes for this many values."""
    return -(-count // BLOCK) * (_UNIT_BYTES + BLOCK)


def seeds_for(parameter: int, step: int) -> int:
    """The first moment's seed in the low 32 bits, and the second's in the high."""
    return int(native.moment_seeds(parameter, step))


@dataclass(frozen=True)
class Packing:
    bias: int
    largest: float
    is_signed: bool

    def unpack(self, packed: torch.Tensor, count: int) -> torch.Tensor:
        units, stored = _fields(packed)
        codes = stored.int()
        magnitudes = codes & (_SIGN_BIT - 1) if self.is_signed else codes
        values = ((magnitudes << _SHIFT) + _power_bits(-self.bias)).view(torch.float32)
        is_subnormal = magnitudes < 1 << _MANTISSA_BITS
        values = torch.where(is_subnormal, 2 * values - 2.0 ** (1 - self.bias), values)
        if self.is_signed:
            values = torch.where(magnitudes == codes, values, -values)
        return (values * units).view(-1)[:count]

    def pack(
        self, values: torch.Tensor, packed: torch.Tensor, seed: int = 0, first_element: int = 0
    ) -> None:
        """Rounds float32 values stochastically."""
        blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
        magnitudes = blocks.abs()
        units, stored = _fields(packed)
        units.copy_(self._unit_for(magnitudes.amax(1, keepdim=True)))

        scaled = (magnitudes / units).clamp_(max=self.largest)
        power = scaled.clamp(min=2.0 ** (1 - self.bias)).view(torch.int32) & _INFINITY_BITS
        spacing = (power - (_MANTISSA_BITS << 23)).view(torch.float32)
        rounder = power + ((_SHIFT << 23) + (1 << 22))
        rounded = scaled + _dithers(seed, first_element, blocks) * spacing
        rounded += rounder.view(torch.float32)
        codes = rounded.view(torch.int32) - rounder
        codes += (power - _power_bits(1 - self.bias)) >> _SHIFT
        if self.is_signed:
            stored.copy_(codes | (blocks.view(torch.int32) >> 24) & _SIGN_BIT)
        else:
            stored.copy_(torch.maximum(codes, magnitudes.view(torch.int32).clamp(max=1)))

    def _unit_for(self, amax: torch.Tensor) -> torch.Tensor:
        # CUDA divides by a Python number as a product with its reciprocal, which may round up.
        unit = amax / torch.full_like(amax, self.largest)
        unit = unit.clamp_(min=2.0 ** (self.bias + _MANTISSA_BITS - 127))
        power = ((unit.view(torch.int32) + 0x7FFFFF) & _INFINITY_BITS).view(torch.float32)
        return power.masked_fill_(~amax.isfinite(), torch.nan)


FIRST_MOMENT = Packing(bias=7, largest=448, is_signed=True)
SECOND_MOMENT = Packing(bias=15, largest=122880, is_signed=False)


def _power_bits(exponent: int) -> int:
    return (127 + exponent) << 23


def _fields(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of each block's unit and of its codes."""
    records = packed.view(-1, _UNIT_BYTES + BLOCK)
    return records.view(torch.float32)[:, :1], records[:, _UNIT_BYTES:]


def _dithers(seed: int, first_element: int, like: torch.Tensor) -> torch.Tensor:
    def signed(number: int) -> int:
        return (number + 2**31) % 2**32 - 2**31

    factors = [signed(factor) for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)]
    mixed = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
    mixed = mixed * factors[0] + signed(first_element * factors[0] + seed)
    mixed = (mixed ^ (mixed >> 16) & 0xFFFF) * factors[1]
    mixed = (mixed ^ (mixed >> 13) & 0x7FFFF) * factors[2]
    return ((mixed >> 16) & 0xFFFF).float() * 2.0**-16 + (2.0**-17 - 0.5)
