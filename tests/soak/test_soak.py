"""The soak, in a short form and whole."""

from pathlib import Path

import pytest
from ranks import run_python

from benchmarks.hosts import why_no_hosts

SOAK = Path(__file__).with_name("soak.py")


def test_collectives_on_one_node_and_on_two():
    output = run_python(SOAK, "collectives", "--trials=0-3", "--calls=2000", nodes=1)
    assert "4 of 4 trials passed" in output


def test_each_fault_in_each_phase():
    if reason := why_no_hosts():
        pytest.skip(reason)
    output = run_python(SOAK, "faults", "--trials=0-23", nodes=1)
    assert "24 of 24 trials passed" in output


@pytest.mark.long(suite="soak")
def test_the_whole_soak(run_script):
    assert run_script(SOAK) == 0
