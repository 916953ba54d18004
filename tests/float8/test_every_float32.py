"""All 2^32 inputs through each float8 type, against torch and ml_dtypes."""

import pytest
import torch
from oracles import TYPES, check_casts


@pytest.mark.long(suite="float8")
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_float32(dtype):
    chunk = torch.arange(2**18, dtype=torch.int32)
    for first in range(-(2**31), 2**31, len(chunk)):
        check_casts((chunk + first).view(torch.float32), dtype)
