"""The models on three ranks, three records or three bulk_slots each. `make test-spin` runs them."""

import pytest
from test_models import Verifier


@pytest.mark.parametrize("model", ["staging", "wake_ups", "messages", "bulk_slots", "deaths"])
def test_large_model(model, tmp_path):
    Verifier(model, 3, tmp_path, "-O2").prove()
