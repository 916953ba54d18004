"""Runs torch's own distributed tests on Gloo and on Shoal, and compares the outcomes.

Fails if a test fails on Shoal, or passes on Gloo and is skipped on Shoal, unless excused.py lists
it. A test that fails on Gloo as well is shown and not held against Shoal.
"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from excused import EXCUSED

BACKENDS = ["gloo", "shoal"]
OUTCOMES = ["passed", "skipped", "failed"]

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT": "120",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def run_backend(backend, pattern, verbose):
    """Returns each selected test's outcome and reason. Takes over the process's output."""
    import suite

    tests = suite.load(backend)
    names = [n for n in unittest.defaultTestLoader.getTestCaseNames(tests) if re.search(pattern, n)]
    gc.freeze()

    results = {}
    with os.fdopen(os.dup(1), "w") as progress, tempfile.TemporaryFile() as chatter:
        if not verbose:
            os.dup2(chatter.fileno(), 1)
            os.dup2(chatter.fileno(), 2)
        for name in names:
            outcome, reason = results[name] = suite.run(tests, name)
            if verbose or outcome != "skipped":
                print(f"{backend:6}{outcome:8}{name}", file=progress, flush=True)
            if verbose and reason:
                print(reason, file=progress, flush=True)
    return results


def find_problems(results):
    gloo = {name: outcome for name, (outcome, _) in results.get("gloo", {}).items()}
    for name, (outcome, reason) in results.get("shoal", {}).items():
        if name in EXCUSED and EXCUSED[name].symptom in reason:
            continue
        if name in EXCUSED and outcome == "passed":
            yield f"{name} passes on Shoal: remove it from excused.py"
        elif outcome == "failed" and gloo.get(name) != "failed":
            yield f"{name} failed on Shoal:\n{reason}"
        elif outcome == "skipped" and gloo.get(name) == "passed":
            yield f"{name} passes on Gloo and was skipped on Shoal: {reason}"


def print_summary(results):
    print(f"\n{'':6}" + "".join(f"{outcome:>9}" for outcome in OUTCOMES))
    for backend, tests in results.items():
        counts = Counter(outcome for outcome, _ in tests.values())
        print(f"{backend:6}" + "".join(f"{counts[outcome]:9}" for outcome in OUTCOMES))
    for name, (outcome, _) in results.get("gloo", {}).items():
        if outcome == "failed":
            print(f"fails on Gloo: {name}")
    for name, excuse in EXCUSED.items():
        if name in results.get("shoal", {}):
            print(f"excused on Shoal: {name}: {excuse.reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="run the tests whose names match")
    parser.add_argument("--backend", choices=BACKENDS, help="run on this backend alone")
    parser.add_argument("-v", "--verbose", action="store_true", help="show skips and all output")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)

    backends = [options.backend] if options.backend else BACKENDS
    results = {}
    for backend in backends:
        # The suite reads its backend on import, so each backend needs a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results[backend] = pool.submit(
                run_backend, backend, options.k, options.verbose
            ).result()

    problems = list(find_problems(results))
    for backend, tests in results.items():
        if not any(outcome != "skipped" for outcome, _ in tests.values()):
            problems.append(f"no test ran on {backend}")
    for problem in problems:
        print(f"\n{problem}")
    print_summary(results)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
