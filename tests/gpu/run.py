"""`make test-gpu`: every GPU test and benchmark, within ten minutes. It needs no network."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 585

_CHECK_CARD = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"make test-gpu needs an NVIDIA GPU, and torch {torch.__version__} finds none.")
"""


def stages(rehearse):
    """Each one's name, SHOAL_GPU_KERNELS, most seconds and arguments to Python."""
    workers = min(len(os.sched_getaffinity(0)) // 2, 8)
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short"]
    pytest += ["--collect-only", "-q"] if rehearse else [f"--numprocesses={workers}"]
    yield "loading the kernels", 1, 60, ["-c", "import torch, shoal._gpu_kernels"]
    yield "tests on the kernels", 1, 150, [*pytest, "tests/gpu", "tests/accelerator"]
    yield "tests on torch's operators", 0, 150, [*pytest, "tests/accelerator"]
    for part in ("step", "casts", "offload", "layers"):
        arguments = ["-m", "benchmarks.gpu", part, *(["--rehearse"] if rehearse else [])]
        yield f"benchmark: {part}", 1, 240, arguments


def run(arguments, environment, seconds):
    """Returns the outcome, and leaves none of the stage's group of processes behind."""
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True
    ) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only stages with one of these in their name")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: collect the tests, and run the benchmarks on the CPU at a tiny size",
    )
    options = parser.parse_args()
    chosen = [
        stage
        for stage in stages(options.rehearse)
        if any(word in stage[0] for word in options.words or [""])
    ]
    if not chosen:
        parser.error(f"no stage has any of {options.words} in its name")

    deadline = time.monotonic() + SECONDS
    environment = os.environ | {"TEST_DEVICE": "cuda", "PYTHONUNBUFFERED": "1"}
    if (packages := ROOT / "packages").is_dir():
        environment["PYTHONPATH"] = str(packages)
        libraries = [ROOT / "lib", packages / "shoal", environment.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(str(it) for it in libraries if it)
        environment["PATH"] += f"{os.pathsep}{packages / 'bin'}"
    if not options.rehearse and run(["-c", _CHECK_CARD], environment, 60) != "passed":
        sys.exit("Nothing was run.")

    outcomes = []
    for name, kernels, seconds, arguments in chosen:
        print(f"\n# {name}\n", flush=True)
        start = time.monotonic()
        environment["SHOAL_GPU_KERNELS"] = str(kernels)
        outcome = run(arguments, environment, max(min(seconds, deadline - start), 0))
        outcomes.append((outcome, time.monotonic() - start, name))
    print("\n# A rehearsal: nothing ran on a GPU\n" if options.rehearse else "\n# Summary\n")
    for outcome, seconds, name in outcomes:
        print(f"{outcome:12}{seconds:4.0f} s  {name}")
    sys.exit(any(outcome != "passed" for outcome, _, _ in outcomes))


if __name__ == "__main__":
    main()
