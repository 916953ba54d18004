"""Loads and runs torch's own distributed tests for one backend. A process can do so once."""

import importlib
import multiprocessing
import os
import sys
import unittest
from unittest import mock

import torch
import torch.distributed as dist

WORLD_SIZE = 3


class Alias(str):
    """A backend's name that also passes the suite's checks for Gloo's and MPI's names.

    Those checks are comparisons, or look-ups in sets that hold "gloo". MPI's name unlocks the
    all_to_all tests.
    """

    def __eq__(self, other):
        return other in (str(self), "gloo", "mpi")

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash("gloo")


def _import_suite(backend):
    from torch.testing._internal import common_distributed, common_utils

    if common_utils.IS_SANDCASTLE:
        raise RuntimeError("unset SANDCASTLE and TW_JOB_USER: they make skipped tests pass")
    # The original starts the ranks only to have them skip.
    common_distributed.skip_if_no_gpu = unittest.skip("needs a GPU")
    # The original asks for 8 ranks, but the tests behind it use a subgroup of ranks 1 and 2.
    common_distributed.skip_if_small_worldsize = lambda test: test

    name = backend
    if backend != "gloo":
        importlib.import_module(backend)
        name = Alias(backend)
        for backends in common_distributed.DistTestCases.backend_feature.values():
            backends.add(backend)

    # The real os.environ would hand the suite a plain str.
    with mock.patch.object(os, "environ", {**os.environ, "BACKEND": name}):
        suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    return suite


def load(backend):
    """Returns the suite's test class."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(WORLD_SIZE))
    torch.set_num_threads(1)
    suite = _import_suite(backend)

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # This process has imported everything and runs no test itself: it is the fork server.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, test_name, parent_pipe):
            actual = dist.group.WORLD._get_backend(torch.device("cpu")).name()
            if actual != backend:
                sys.exit(f"the default group is on {actual}, not on {backend}")
            super().run_test(test_name, parent_pipe)

        def _check_return_codes(self, fn, elapsed_time):
            super()._check_return_codes(fn, elapsed_time)
            # torch looks at rank 0 alone, and would miss a crash of another rank.
            self.assertEqual([process.exitcode for process in self.processes], [0] * WORLD_SIZE)

        def tearDown(self):
            for process in self.processes:
                process.kill()
                process.join()
            super().tearDown()

    return Tests


def run(tests, name):
    """Returns "passed", "skipped" or "failed", and the reason."""
    result = unittest.TestResult()
    unittest.TestSuite([tests(name)]).run(result)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    if result.skipped:
        return "skipped", result.skipped[0][1]
    return "passed", ""
