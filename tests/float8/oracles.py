"""What the casts are compared with."""

import ml_dtypes
import numpy as np
import torch

from shoal import float8

TYPES = {
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
    torch.float8_e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
    torch.float8_e5m2fnuz: ml_dtypes.float8_e5m2fnuz,
}
WIDE_TYPES = [torch.float32, torch.bfloat16, torch.float16]


def bits(tensor):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    return tensor.contiguous().view(integers[tensor.element_size()])


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not torch.equal(bits(actual), bits(expected)):
        wrong = bits(actual) != bits(expected)
        raise AssertionError(f"{actual.float()[wrong]} instead of {expected.float()[wrong]}")


def check_casts(values, dtype):
    codes = float8.quantize(values, dtype, "none").data
    finite = values.isfinite()
    if not finite.all():
        decoded = codes[~finite].float()
        expected = values[~finite].float()
        if dtype != torch.float8_e5m2:
            expected.fill_(torch.nan)
        torch.testing.assert_close(decoded, expected, rtol=0, atol=0, equal_nan=True)
        values, codes = values[finite], codes[finite]
    largest = torch.finfo(dtype).max
    clamped = values.float().clamp(-largest, largest)
    assert_same_bits(codes, clamped.to(dtype))
    theirs = clamped.numpy().astype(TYPES[dtype]).view(np.uint8)
    assert_same_bits(codes, torch.from_numpy(theirs).view(dtype))
