"""The GPU kernels through Python, against the CPU's, bit for bit.

They run on the emulator, or with TEST_DEVICE=cuda on a card.
"""

import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from optim.twins import noise
from ranks import run_python

import shoal.float8
import shoal.optim
from shoal import _gpu
from shoal._native import native
from shoal.float8._scaled_cast import scaled_cast
from shoal.optim import _kernels, _packing, _passes

ON_A_CARD = os.environ.get("TEST_DEVICE") == "cuda"
DEVICE = torch.device("cuda" if ON_A_CARD else "cpu")
EMULATED = Path(__file__).parents[2] / "build/python/tests/gpu/emulated_module.so"
TYPES = pytest.mark.parametrize("dtype", _gpu.WIDE_TYPES, ids=str)
NAME = "shoal._gpu_kernels"


def forget_kernels():
    _gpu.kernels.cache_clear()
    _gpu.code_of.cache_clear()


@pytest.fixture(scope="module")
def module():
    if ON_A_CARD:
        return importlib.import_module(NAME)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(NAME, EMULATED))


@pytest.fixture
def kernels(module, monkeypatch):
    """Turns them on, and records the calls."""
    if not ON_A_CARD:
        module.__spec__.loader.exec_module(module)
        monkeypatch.setattr(_gpu, "_is_on_a_card", lambda _: True)
        monkeypatch.setattr(_gpu, "queue_of", lambda _: nullcontext((0, 0)))
    spy = mock.Mock(wraps=module, TYPES=module.TYPES, MEASURE_ADDRESS=module.MEASURE_ADDRESS)
    monkeypatch.setitem(sys.modules, NAME, spy)
    monkeypatch.setenv("SHOAL_GPU_KERNELS", "1")
    forget_kernels()
    yield spy
    forget_kernels()


def on_device(tensor, offset=0):
    """A copy that starts this many elements into its memory."""
    room = torch.empty(offset + tensor.numel(), dtype=tensor.dtype, device=DEVICE)
    return room[offset:].view(tensor.shape).copy_(tensor.detach())


def assert_same(found, expected):
    """The same bits, or NaN in both."""
    found, expected = (tensor.detach().cpu().double() for tensor in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert (found.signbit() == expected.signbit())[~expected.isnan()].all()


def device_optimizer(weights, kind="AdamW", **options):
    with mock.patch.object(shoal.optim._parameters, "is_host", lambda _: False):
        return getattr(shoal.optim, kind)(weights, **options)


@TYPES
@pytest.mark.parametrize("state", [None, "float8"])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_update_gives_the_bits_of_the_cpu(kernels, dtype, state, offset):
    counts = [0, 1, 257, 4096, 6401, *[3] * 50, *[3_000_001] * ON_A_CARD]
    weights = [noise(n, i, dtype=dtype).requires_grad_() for i, n in enumerate(counts)]
    options = {"loss_scale": 1} | ({} if state is None else {"state": state})
    optimizer = shoal.optim.AdamW(weights, 0.01, (0.9, 0.95), 1e-8, 0.1, **options)
    settings = native.UpdateSettings.adam(0.01, 0.1, 0.9, 0.95, 1e-8, True, False, False)

    def arrays_for(weight):
        wide = torch.zeros(len(weight))
        master = None if dtype == torch.float32 else on_device(wide, offset)
        moment = torch.zeros(_packing.size_of(len(weight)), dtype=torch.uint8) if state else wide
        moments = (on_device(moment, offset * (4 if state else 1)) for _ in range(2))
        return on_device(weight, offset), master, *moments, None

    arrays = list(map(arrays_for, weights))
    factor = torch.tensor(0.25, dtype=torch.float64, device=DEVICE)
    for step in (1, 2, 3):
        pieces = []
        for number, (weight, (own, *kept)) in enumerate(zip(weights, arrays, strict=True)):
            weight.grad = noise(len(weight), number, step, dtype=dtype)
            gradient = on_device(4 * weight.grad.to(dtype if step == 1 else torch.float32), offset)
            pieces.append(_passes.Piece(settings, step, number, 0, own, gradient, *kept))
        pieces = pieces[::-1]
        _passes.update(pieces[:3], factor, torch.ones((), device=DEVICE))
        _passes.update(pieces, factor, torch.zeros((), device=DEVICE))
        optimizer.step()
        optimizer.zero_grad()
    assert kernels.adam.call_count == 6
    assert_same(torch.cat([own for own, *_ in arrays]), torch.cat(weights))


def test_the_norm_is_right_and_the_same_at_any_alignment(kernels):
    counts = [0, 1, 8192, 41_000, 5, *[30_000_001, *range(200)] * ON_A_CARD]
    values = [noise(n, dtype=_gpu.WIDE_TYPES[i % 3]) for i, n in enumerate(counts)]
    aligned, shifted = ([on_device(tensor, offset) for tensor in values] for offset in (0, 1))
    squares, largest = found = _kernels.measure(aligned).cpu()
    assert_same(_kernels.measure(shifted), found)
    expected = torch.stack([tensor.double().square().sum() for tensor in values])
    torch.testing.assert_close(squares, expected, rtol=1e-12, atol=0)
    assert largest.tolist() == [float(t.abs().max()) if len(t) else 0 for t in values]
    assert kernels.measure.call_count == 2


@pytest.mark.parametrize(
    ("dtype", "kind", "options", "has_kernel"),
    [
        (torch.float16, "AdamW", {"state": "float8", "loss_scale": 1}, True),
        (torch.bfloat16, "Adam", {"weight_decay": 0.1, "maximize": True}, True),
        (torch.float32, "AdamW", {"amsgrad": True}, False),
        (torch.float32, "SGD", {"momentum": 0.9}, False),
        (torch.float64, "AdamW", {}, False),
    ],
    ids=str,
)
def test_an_optimizer_clips_and_skips_as_on_the_cpu(kernels, dtype, kind, options, has_kernel):
    theirs = [noise(shape, dtype=dtype).requires_grad_() for shape in (5, (70, 61), 0, 300)]
    ours = [on_device(weight).requires_grad_() for weight in theirs]
    options = {"lr": 0.01, "max_grad_norm": 1, **options}
    optimizers = (
        device_optimizer(ours, kind, **options),
        getattr(shoal.optim, kind)(theirs, **options),
    )
    for step in range(4):
        for weights, optimizer in zip((ours, theirs), optimizers, strict=True):
            for weight in weights:
                gradient = noise(weight.shape, step, dtype=dtype)
                weight.grad = (gradient / (step != 1)).to(weight.device)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizers[0].skipped_steps == optimizers[1].skipped_steps == 1
    assert optimizers[0].grad_norm == pytest.approx(optimizers[1].grad_norm, 1e-6)
    assert kernels.adam.call_count == 4 * has_kernel
    for found, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(found.cpu(), expected)


def check_cast(matrix, dtype, rule, straight, transposed):
    operands = scaled_cast(matrix, dtype, rule, straight, transposed)
    wanted = (matrix, straight), (matrix.T, transposed)
    for operand, (values, scaling) in zip(operands, wanted, strict=True):
        assert (operand is None) == (scaling is None)
        if operand is None:
            continue
        values, block = values.cpu(), "tensor" if scaling == "tensor" else "row"
        expected = shoal.float8.quantize(values, dtype, block, power_of_two=rule != "amax")
        assert operand.codes.is_contiguous() and operand.codes.dtype == dtype
        assert_same(operand.codes, expected.data)
        assert_same(operand.scale, expected.scale.view(-1, 1))
        assert_same(operand.reciprocal, 1 / expected.scale.view(-1, 1))
        assert_same(operand.amax, values.abs().amax(1 if block == "row" else (0, 1), True))


@TYPES
def test_casts_give_the_bits_of_the_cpu(kernels, dtype):
    values = noise((136, 264), dtype=dtype) * torch.logspace(-4, 2, 264).to(dtype)
    values[3], values[:, 5] = 0, -0.0
    spoilt = values[:9].clone()
    spoilt[1, 2], spoilt[7, 200] = -torch.inf, torch.nan
    whole = on_device(values)
    matrices = [whole, whole.T, whole[1:7, 3:140], whole[:5, ::2], whole[:1].expand(3, -1)]
    matrices += [on_device(spoilt), on_device(spoilt[:4], 1)]
    if ON_A_CARD:
        matrices += [on_device(noise(shape, dtype=dtype)) for shape in [(1024, 4352), (999, 4099)]]
    scalings = list(itertools.product(["tensor", "row", None], ["tensor", "column", None]))[:-1]
    forms = list(
        itertools.product([torch.float8_e4m3fn, torch.float8_e5m2], ["amax", "power_of_two"])
    )
    for (i, matrix), (j, scaling) in itertools.product(enumerate(matrices), enumerate(scalings)):
        check_cast(matrix, *forms[(i + j) % 4], *scaling)
    assert kernels.cast.call_count == len(matrices) * len(scalings)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float16_in_range_rounds_as_on_the_cpu(kernels, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    values = values.where(values.abs() <= torch.finfo(dtype).max, 0)
    check_cast(on_device(values.view(256, 256)), dtype, "amax", "tensor", "tensor")


def test_a_known_amax_sets_the_scale_and_stays_as_it_is(kernels):
    matrix, amax = noise((20, 30), dtype=torch.float32), torch.full((1, 1), 896.0, device=DEVICE)
    by_row, turned = scaled_cast(
        on_device(matrix), torch.float8_e4m3fn, "amax", "row", "tensor", amax
    )
    assert (amax.item(), turned.scale.item()) == (896, 0.5)
    assert_same(turned.codes, (matrix.T / 2).to(torch.float8_e4m3fn))
    assert_same(by_row.amax, matrix.abs().amax(1, True))


def test_what_has_no_kernel_is_cast_by_torch(kernels):
    matrix = on_device(noise((4, 6), dtype=torch.float32))
    check_cast(matrix, torch.float8_e4m3fnuz, "amax", "row", "tensor")
    assert scaled_cast(matrix[:0], torch.float8_e5m2, "amax", "row")[0].codes.shape == (0, 6)
    compiled = torch.compile(scaled_cast, fullgraph=True, backend="eager")
    assert compiled(matrix, torch.float8_e5m2, "amax", "row")[0].codes.shape == (4, 6)
    assert not kernels.cast.called


@pytest.mark.skipif(not ON_A_CARD, reason="the emulator has no streams")
def test_kernels_follow_the_current_stream_and_can_be_captured(kernels):
    matrix, graph = torch.zeros(300, 500, device=DEVICE), torch.cuda.CUDAGraph()
    scaled_cast(matrix, torch.float8_e4m3fn, "amax", "tensor", "column")
    _kernels.measure([matrix.view(-1)])[0]
    with torch.cuda.graph(graph):
        operand, _ = scaled_cast(matrix, torch.float8_e4m3fn, "amax", "tensor", "column")
        squares = _kernels.measure([matrix.view(-1)])[0]
    matrix.fill_(2)
    graph.replay()
    assert (operand.scale.item(), squares.item()) == (224, 4 * matrix.numel())


@pytest.mark.parametrize("value", ["", "0"])
def test_they_are_off_by_default(kernels, monkeypatch, value):
    monkeypatch.setenv("SHOAL_GPU_KERNELS", value)
    monkeypatch.setitem(sys.modules, NAME, None)  # Importing it fails.
    weight = on_device(torch.ones(3, 4)).requires_grad_()
    optimizer = device_optimizer([weight])
    weight.sum().backward()
    optimizer.step()
    assert (weight < 1).all()
    check_cast(weight.detach(), torch.float8_e4m3fn, "amax", "row", None)


def test_turning_on_kernels_that_were_not_built_is_an_error(kernels, monkeypatch):
    monkeypatch.setitem(sys.modules, NAME, None)
    with pytest.raises(RuntimeError, match=r"built without its CUDA kernels.*SHOAL_BUILD_CUDA"):
        device_optimizer([on_device(torch.ones(3)).requires_grad_()])
    monkeypatch.setenv("SHOAL_GPU_KERNELS", "maybe")
    with pytest.raises(ValueError, match='SHOAL_GPU_KERNELS is "maybe"'):
        device_optimizer([on_device(torch.ones(3)).requires_grad_()])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc to compile the kernels")
def test_the_cuda_build_loads_and_names_a_failed_launch():
    script = f"""
import {NAME} as kernels
try:
    kernels.measure((1000, 0), [], 0, 0)
except RuntimeError as error:
    print(error)
"""
    assert "could not be queued" in run_python("-c", script)


def test_the_gpu_suite_fails_with_no_gpu():
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("run.py")],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "needs an NVIDIA GPU" in result.stderr
