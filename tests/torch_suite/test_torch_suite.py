"""PyTorch's own distributed tests."""

from pathlib import Path

import pytest


@pytest.mark.long(suite="torch-suite")
def test_what_passes_on_gloo_passes_on_shoal(run_script):
    assert run_script(Path(__file__).with_name("run.py")) == 0
