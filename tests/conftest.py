"""Its presence puts this folder on sys.path, so that every suite can import `ranks`."""

from contextlib import ExitStack

import pytest

from benchmarks.hosts import make_hosts, why_no_hosts

collect_ignore = ["cluster", "torch_suite", "with_paddle"]


@pytest.fixture
def new_hosts():
    """`make_hosts`, for the length of the test, which is skipped if there can be none."""
    if reason := why_no_hosts():
        pytest.skip(reason)
    with ExitStack() as stack:
        yield lambda count, **options: stack.enter_context(make_hosts(count, **options))
