"""Random calls of each collective, checked against a plain reference.

All ranks draw the same call from a seed, and each can make any rank's input, so the reference
needs no communication. How a tensor lies in memory is drawn by each rank for itself.
"""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from backend.checks import all_gather_single, reduce_scatter_single
from ranks import nodes_of_ranks

import shoal

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *COMPLEX, *SIGNED, *UNSIGNED, torch.bool]

LAYOUTS = ["contiguous", "unaligned", "column", "transposed", "stepped", "channels_last"]
SHARING = ["none", "some", "all"]

COMBINE = {
    "SUM": np.add,
    "AVG": np.add,
    "PREMUL_SUM": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}

GUARD = 0xA5


def ops_for(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG"]
    common = ["SUM", "PRODUCT", "MIN", "MAX"]
    if dtype.is_floating_point:
        return [*common, "AVG", "PREMUL_SUM"]
    return [*common, "BAND", "BOR", "BXOR"] + ([] if dtype == torch.bool else ["AVG"])


def factor_of(rank):
    return (rank + 1) / 4


def reference(op, inputs):
    """Combines each node's ranks in order, then the nodes. 16-bit floats round once in each."""
    dtype = inputs[0].dtype

    def widen(x):
        return (x.float() if dtype in FLOATS[:2] else x).flatten().numpy()

    def narrow(array):
        return torch.from_numpy(array).to(dtype).reshape(inputs[0].shape)

    arrays = [widen(x) for x in inputs]
    if op == "AVG" and not (dtype.is_floating_point or dtype.is_complex):
        total = sum(array.astype(object if dtype.itemsize == 8 else np.int64) for array in arrays)
        return narrow((np.sign(total) * (abs(total) // len(arrays))).astype(arrays[0].dtype))
    if op == "PREMUL_SUM":
        arrays = [array * factor_of(rank) for rank, array in enumerate(arrays)]
    nodes = {}
    for node, array in zip(nodes_of_ranks(), arrays, strict=True):
        nodes.setdefault(node, []).append(array)
    parts = [functools.reduce(COMBINE[op], members) for members in nodes.values()]
    if len(parts) > 1:
        parts = [widen(narrow(part)) for part in parts]
    result = functools.reduce(COMBINE[op], parts)
    return narrow(result / len(inputs) if op == "AVG" else result)


def strides_of(layout, shape):
    order = list(reversed(range(len(shape))))  # From the fastest dimension to the slowest.
    if layout == "transposed":
        order.reverse()
    elif layout == "channels_last" and len(shape) > 2:
        order = [1, *order[:-2], 0]
    strides, step = [0] * len(shape), 3 if layout == "column" else 1
    for dim in order:
        strides[dim] = step * (2 if layout == "stepped" and dim == 0 else 1)
        step *= max(shape[dim], 1)
    return strides


@dataclass
class Placed:
    """A tensor within guard bytes, and what it must hold after the call."""

    tensor: torch.Tensor
    storage: torch.Tensor
    expected: torch.Tensor | None
    exact: bool

    def verify(self):
        x = self.tensor.detach()
        if self.expected is not None and not torch.equal(x, self.expected):
            tolerance = {"rtol": 0, "atol": 0} if self.exact else {}
            torch.testing.assert_close(x.resolve_neg(), self.expected, **tolerance)
        width = x.element_size()
        strides = [stride * width for stride in x.stride()]
        self.storage.as_strided((*x.shape, width), (*strides, 1), x.storage_offset() * width).fill_(
            GUARD
        )
        assert (self.storage.numpy() == GUARD).all(), "bytes around the view were written"


class Case:
    """One call. `fixed` pins any of the choices that would be drawn."""

    def __init__(self, seed, rank, size, max_bytes=100_000, min_bytes=1, **fixed):
        self.seed, self.rank, self.size, self.ranks = seed, rank, size, range(size)
        self._common = draw = random.Random(seed)
        self._local = random.Random(f"{seed}/{rank}")
        self._data_seed = draw.getrandbits(32)
        self._placed = []

        self.dtype = fixed.get("dtype", draw.choice(DTYPES))
        self.op_name = fixed.get("op", draw.choice(ops_for(self.dtype)))
        self.root = draw.randrange(size)
        length = min_bytes * (max_bytes / min_bytes) ** draw.random() / self.dtype.itemsize
        self.shape = fixed.get("shape", self._draw_shape(length))
        self.uneven = fixed.get("uneven", draw.random() < 0.5)
        self.layout = fixed.get("layout", draw.choice(["contiguous", "any"]))
        self.sharing = fixed.get("sharing", draw.choice(SHARING))
        self.async_op = self._local.random() < 0.5
        self.autograd = self._local.choice(["plain", "plain", "requires_grad", "inference"])

    def __str__(self):
        return ", ".join(f"{k}={v}" for k, v in vars(self).items() if k[0] != "_" and k != "ranks")

    def _draw_shape(self, length):
        inner = self._common.choice([(), (), (1,), (5,), (2, 3), (3, 2, 2)])
        return (int(length / math.prod(inner)), *inner)

    @property
    def op(self):
        if self.op_name == "PREMUL_SUM":
            return dist._make_nccl_premul_sum(factor_of(self.rank))
        return getattr(dist.ReduceOp, self.op_name)

    def part_shapes(self):
        """One shape for each rank. Where they are uneven, some are empty."""
        rows, *inner = self.shape
        if not self.uneven:
            return [self.shape] * self.size
        choices = [0, 1, rows // 2, rows, rows + 1]
        return [(self._common.choice(choices), *inner) for _ in self.ranks]

    def data(self, rank, shape, part=0):
        generator = np.random.default_rng([self._data_seed, rank, part])
        count = math.prod(shape)
        if self.dtype == torch.bool:
            values = torch.from_numpy(generator.random(count) < 0.5)
        elif self.dtype.is_floating_point or self.dtype.is_complex:
            values = torch.from_numpy(generator.uniform(-2, 2, count * (1 + self.dtype.is_complex)))
            values = values.to(self.dtype.to_real())
        else:
            values = torch.from_numpy(generator.integers(-(2**63), 2**63, count)).to(self.dtype)
        return (
            values.view(self.dtype).reshape(shape) if count else values.to(self.dtype).view(shape)
        )

    def reduced(self, shape, part=0):
        return reference(self.op_name, [self.data(rank, shape, part) for rank in self.ranks])

    def input(self, values):
        """A tensor that the call must leave as it is."""
        return self.place(values, values)

    def output(self, expected):
        return self.place(None, expected)

    def place(self, values, expected):
        """A tensor that holds `values` before the call and `expected` after it."""
        shape = (expected if values is None else values).shape
        layout = self._local.choice(LAYOUTS) if self.layout == "any" else self.layout
        strides = strides_of(layout, shape)
        offset = 64 + (layout == "unaligned")
        span = sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True)) + 1

        shared = self.sharing == "all" or (self.sharing == "some" and self._local.random() < 0.5)
        allocate = shoal.empty if shared else torch.empty
        storage = allocate((offset + span + 64) * self.dtype.itemsize, dtype=torch.uint8)
        tensor = storage.fill_(GUARD).view(self.dtype).as_strided(shape, strides, offset)
        if self.layout == "any" and self.dtype in FLOATS and self._local.random() < 0.15:
            tensor = tensor._neg_view()
        if values is not None:
            tensor.copy_(values)
        if self.autograd == "requires_grad" and self.dtype in FLOATS:
            tensor = tensor.detach().requires_grad_()

        # Dividing or multiplying by a reciprocal, fused or not: the last bit is not promised.
        exact = self.op_name not in ("AVG", "PREMUL_SUM") or self.dtype not in FLOATS + COMPLEX
        self._placed.append(Placed(tensor, storage, expected, exact))
        return tensor

    def check(self, collective):
        try:
            with torch.inference_mode(self.autograd == "inference"):
                work = collective(self)(async_op=self.async_op)
                if self.async_op:
                    work.wait()
                for placed in self._placed:
                    placed.verify()
        except Exception as error:
            raise AssertionError(f"{collective.__name__} failed on {self}") from error


# Each function below lays out this rank's tensors and returns the call, ready to be made.
call = functools.partial


def broadcast(c):
    x = c.place(c.data(c.rank, c.shape), c.data(c.root, c.shape))
    return call(dist.broadcast, x, c.root)


def all_reduce(c):
    return call(dist.all_reduce, c.place(c.data(c.rank, c.shape), c.reduced(c.shape)), c.op)


def all_reduce_coalesced(c):
    shapes = c.part_shapes()[:3]
    xs = [c.place(c.data(c.rank, s, i), c.reduced(s, i)) for i, s in enumerate(shapes)]
    return call(dist.all_reduce_coalesced, xs, c.op)


def reduce(c):
    mine = c.data(c.rank, c.shape)
    x = c.place(mine, c.reduced(c.shape)) if c.rank == c.root else c.input(mine)
    return call(dist.reduce, x, c.root, c.op)


def reduce_scatter(c):
    shapes = c.part_shapes()
    inputs = [c.input(c.data(c.rank, shapes[r], r)) for r in c.ranks]
    return call(dist.reduce_scatter, c.output(c.reduced(shapes[c.rank], c.rank)), inputs, c.op)


def reduce_scatter_tensor(c):
    x = c.input(torch.cat([c.data(c.rank, c.shape, r) for r in c.ranks]))
    return call(reduce_scatter_single, c.output(c.reduced(c.shape, c.rank)), x, c.op)


def all_gather(c):
    parts = [c.data(r, shape) for r, shape in enumerate(c.part_shapes())]
    return call(dist.all_gather, [c.output(part) for part in parts], c.input(parts[c.rank]))


def all_gather_tensor(c):
    parts = [c.data(r, c.shape) for r in c.ranks]
    join = torch.stack if c.uneven else torch.cat
    return call(all_gather_single, c.output(join(parts)), c.input(parts[c.rank]))


def all_gather_coalesced(c):
    shapes = c.part_shapes()[:2]
    parts = [[c.data(r, s, i) for i, s in enumerate(shapes)] for r in c.ranks]
    outputs = [[c.output(part) for part in row] for row in parts]
    return call(dist.all_gather_coalesced, outputs, [c.input(part) for part in parts[c.rank]])


def gather(c):
    parts = [c.data(r, shape) for r, shape in enumerate(c.part_shapes())]
    outputs = [c.output(part) for part in parts] if c.rank == c.root else None
    return call(dist.gather, c.input(parts[c.rank]), outputs, c.root)


def gather_tensor(c):
    parts = [c.data(r, c.shape) for r in c.ranks]
    output = c.output(torch.cat(parts)) if c.rank == c.root else None
    return call(dist.gather_single, c.input(parts[c.rank]), output, c.root)


def scatter(c):
    parts = [c.data(c.root, shape, r) for r, shape in enumerate(c.part_shapes())]
    inputs = [c.input(part) for part in parts] if c.rank == c.root else None
    return call(dist.scatter, c.output(parts[c.rank]), inputs, c.root)


def _exchanged_parts(c):
    shapes = [c.part_shapes() for _ in c.ranks]
    sent = [c.data(c.rank, shapes[c.rank][r], r) for r in c.ranks]
    received = [c.data(r, shapes[r][c.rank], c.rank) for r in c.ranks]
    return sent, received


def all_to_all(c):
    sent, received = _exchanged_parts(c)
    return call(dist.all_to_all, [c.output(x) for x in received], [c.input(x) for x in sent])


def all_to_all_tensor(c):
    sent, received = _exchanged_parts(c)
    splits = [[len(x) for x in parts] for parts in (received, sent)] if c.uneven else []
    output = c.output(torch.cat(received))
    return call(dist.all_to_all_single, output, c.input(torch.cat(sent)), *splits)


REDUCTIONS = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
COLLECTIVES = [
    *REDUCTIONS,
    broadcast,
    all_gather,
    all_gather_tensor,
    all_gather_coalesced,
    gather,
    *([gather_tensor] if hasattr(dist, "gather_single") else []),
    scatter,
    all_to_all,
    all_to_all_tensor,
]
