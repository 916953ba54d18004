"""Tests that pass on Gloo and cannot pass on Shoal."""

from typing import NamedTuple


class Excuse(NamedTuple):
    reason: str
    # What the failure must say, so that the excuse covers no other fault.
    symptom: str


GLOO_WORDING = Excuse("asserts Gloo's wording of a timeout", 'does not match "shoal: timed out')

EXCUSED = {
    "test_monitored_barrier_failure_order": GLOO_WORDING,
    "test_monitored_barrier_gloo": GLOO_WORDING,
    "test_monitored_barrier_gloo_rank_0_timeout": GLOO_WORDING,
    "test_monitored_barrier_gloo_subgroup": GLOO_WORDING,
    "test_monitored_barrier_wait_all_ranks": GLOO_WORDING,
    "test_ddp_logging_data_cpu": Excuse(
        'torch logs every backend that is not built in as "custom"', "'custom' != 'shoal'"
    ),
}
