"""Random training programs give the reference's result on every layout."""

import argparse
import shlex

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test
from programs.machine import EnginePrograms, OptimizerPrograms
from programs.on_ddp import OnDdp
from programs.pool import Pool
from programs.program import Layout

# Each has its share of the programs, which is smaller where a program takes longer.
LAYOUTS = {
    Layout(1): 4,
    Layout(2): 8,
    Layout(3): 6,
    Layout(2, "0,1"): 2,
    Layout(3, "0,1,0"): 2,
    Layout(2, backend="gloo"): 2,
    Layout(1, device="sim"): 2,
    Layout(2, device="sim"): 2,
    Layout(2, device="sim", offload=True): 2,
    Layout(2, stage=0): 2,
    Layout(3, stage=1): 2,
    Layout(2, "0,1", stage=1): 1,
    Layout(2, stage=2): 2,
    Layout(2, device="sim", offload=True, stage=2): 1,
    Layout(1, stage=3): 1,
    Layout(2, stage=3): 2,
    Layout(2, "0,1", stage=3): 1,
    Layout(2, device="sim", stage=3): 1,
}

on_every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)


def explore(pool, count, first_seed=0, shrinks=True):
    """Runs at least `count` programs, and raises at the first that fails."""
    __tracebackhide__ = True
    machine = OptimizerPrograms if pool.layout.stage is None else EnginePrograms
    options = settings(
        max_examples=count,
        stateful_step_count=12,
        deadline=None,
        database=None,
        derandomize=False,  # The seed does that, and under CI this would default to True.
        phases=[Phase.generate, *[Phase.shrink] * shrinks],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    seeded = seed(f"{first_seed} {pool.layout.name}")(lambda: machine(pool))
    run_state_machine_as_test(seeded, settings=options)
    assert pool.count >= count


@on_every_layout
def test_a_few_programs(layout):
    with Pool(layout) as pool:
        explore(pool, 5 * LAYOUTS[layout])


@pytest.mark.long(suite="programs")
@on_every_layout
def test_many_programs(layout, pytestconfig, capsys):
    parser = argparse.ArgumentParser("OPTIONS")
    parser.add_argument("--programs", type=int, default=10_000, help="on all layouts together")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args(shlex.split(pytestconfig.getoption("script_options")))
    count = -(-options.programs * LAYOUTS[layout] // sum(LAYOUTS.values()))
    with Pool(layout) as pool:
        explore(pool, count, options.seed, not options.no_shrink)
    _passed.append(pool.count)
    with capsys.disabled():
        print(f"\n{layout.name}: {pool.count} programs passed, and {sum(_passed)} in all ", end="")


_passed = []


def test_the_emulation_is_ddp():
    with Pool(Layout(3, backend="gloo"), OnDdp) as pool:
        explore(pool, 30)
