"""The split layers' arithmetic on a device, with torch's operators and the group's collectives."""

import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn import functional

from shoal.inference._plan import Cut
from shoal.inference.formats import DTYPES

_BLOCK = 32


@dataclass(frozen=True)
class Matrix:
    values: torch.Tensor  # With 8 bits, (rows, blocks, _BLOCK).
    scales: torch.Tensor | None  # (rows, blocks, 1)
    columns: int

    @property
    def bytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def widened(self, dtype: torch.dtype, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        if self.scales is None:
            return self.values[rows].to(dtype)
        # Not every device can index float8.
        codes = self.values.view(torch.uint8)[rows].view(self.values.dtype)
        # A scale may be too small for float16.
        wide = dtype if dtype == torch.bfloat16 else torch.float32
        return (codes.to(wide) * self.scales[rows]).flatten(-2)[..., : self.columns].to(dtype)


@dataclass(frozen=True)
class Part:
    matrix: Matrix
    bias: torch.Tensor | None
    cut: Cut
    dtype: torch.dtype


class DeviceExecutor:
    """What `native.inference.Executor` is for the CPU."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self._device, self._group = device, group

    def pack(self, weights: torch.Tensor, kind: str) -> Matrix:
        columns = weights.shape[1]
        if kind in DTYPES:
            # A copy, since a slice would keep the whole weight alive.
            dtype, layout = getattr(torch, kind), torch.contiguous_format
            return Matrix(
                weights.to(self._device, dtype, copy=True, memory_format=layout), None, columns
            )
        blocks = functional.pad(weights.to(self._device).float(), (0, -columns % _BLOCK))
        blocks = blocks.contiguous().unflatten(1, (-1, _BLOCK))
        largest = blocks.abs().amax(2, keepdim=True)
        if not largest.isfinite().all():
            raise ValueError("shoal: weights with NaN or infinity cannot be stored in 8 bits")
        top = 127 if kind == "int8" else 448
        scales = (largest / top).clamp(min=2.0**-100).bfloat16()
        codes = (blocks / scales).clamp(-top, top)
        narrow = codes.round().to(torch.int8) if kind == "int8" else codes.to(torch.float8_e4m3fn)
        return Matrix(narrow, scales, columns)

    def apply(self, part: Part, input: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self._joined(part, input).to(dtype)

    def _joined(self, part: Part, input: torch.Tensor) -> torch.Tensor:
        output = functional.linear(input.to(part.dtype), part.matrix.widened(part.dtype), part.bias)
        if part.cut.join == "sum":
            dist.all_reduce(output, group=self._group)
        if part.cut.join != "gather":
            return output
        # Vendors' libraries are fastest with parts of one size.
        widths = [last - first for first, last in itertools.pairwise(part.cut.starts)]
        mine = functional.pad(output, (0, max(widths) - output.shape[-1])).contiguous()
        parts = [torch.empty_like(mine) for _ in widths]
        dist.all_gather(parts, mine, self._group)
        return torch.cat([it[..., :width] for it, width in zip(parts, widths, strict=True)], -1)

    def look_up(self, table: Part, ids: torch.Tensor) -> torch.Tensor:
        mine = table.cut.outputs[0]
        rows = (ids - mine.start).clamp(0, len(mine) - 1)
        found = table.matrix.widened(table.dtype, rows)
        if table.cut.join == "gather":
            found = found.masked_fill((rows + mine.start != ids).unsqueeze(-1), 0).contiguous()
            dist.all_reduce(found, group=self._group)
        return found
