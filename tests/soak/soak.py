"""Runs the soak, or some of its trials. See docs/testing.md."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

ROOT = Path(__file__).parents[2]
TRIALS = {"collectives": 100, "faults": 1000}


def run_collectives(options, trials: Sequence[int]) -> Iterator[tuple]:
    def run(trial):
        settings = {"SOAK_SEED": options.seed, "SOAK_TRIAL": trial, "SOAK_CALLS": options.calls}
        # What a thread's cache holds would count as allocated.
        settings["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
        with subprocess.Popen(
            [ROOT / "build/python/tests/collectives_test", "--gtest_filter=Soak.*"],
            env=os.environ | {name: str(value) for name, value in settings.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as job:
            jobs.append(job)
            output, _ = job.communicate()
        made = re.search(r"\d+ calls on nodes.*", output)
        return trial, made and made[0], None if made and job.returncode == 0 else output or "?"

    jobs, pool = [], ThreadPoolExecutor(options.jobs)
    try:
        for future in as_completed([pool.submit(run, trial) for trial in trials]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for job in jobs:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def run_faults(options, trials: Sequence[int]) -> Iterator[tuple]:
    sys.path.append(str(ROOT))
    from faults import run_trials

    # These mostly wait.
    return run_trials(options.seed, trials, min(6 * options.jobs, len(trials)))


def trial_list(text: str) -> list[int]:
    spans = [item.split("-") for item in text.split(",")]
    return [trial for span in spans for trial in range(int(span[0]), int(span[-1]) + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=TRIALS, help="(default: both)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=trial_list, help="such as 0-99,250")
    parser.add_argument("--calls", type=int, default=10_000, help="in a trial of collectives")
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="CPUs to use"
    )
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    is_clean = True
    for part in [options.part] if options.part else TRIALS:
        trials, passed = options.trials or range(TRIALS[part]), 0
        run = run_faults if part == "faults" else run_collectives
        for trial, what, failure in run(options, trials):
            print(f"{part} {trial}: {'FAILED' if failure else 'ok'}: {what}", flush=True)
            if failure:
                words = f"{part} --seed {options.seed} --trials {trial}"
                words += f" --calls {options.calls}" * (part == "collectives")
                replay = f'make test-long SUITE=soak OPTIONS="{words}"'
                print(f"{failure}\nTo replay it: {replay}", flush=True)
            passed += not failure
        print(f"{part}: {passed} of {len(trials)} trials passed", flush=True)
        is_clean &= passed == len(trials)
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
