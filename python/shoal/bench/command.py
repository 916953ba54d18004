"""`shoal bench`: its options and its output."""

import argparse
import json
import os
import sys
from collections.abc import Iterator

from shoal._command import CommandError, list_of, one_of, positive_float, positive_int
from shoal.bench.cells import COLLECTIVES, ITEM_SIZES, MAIN_COLLECTIVES, Cell, Result
from shoal.bench.lockstep import Lockstep
from shoal.bench.plot import check_chart, parse_chart_path, save_chart
from shoal.bench.sizes import STANDARD_SIZES, format_size, parse_size

DESCRIPTION = """Starts ranks on this machine and times collectives through torch.distributed.
The size is the whole vector: reduce_scatter's input, all_gather's output. The time is the median
over calls of the slowest rank, with fresh data written before each call. Algorithm and bus
bandwidth are as nccl-tests defines them. Results are verified."""

_MAX_RANKS = 1024
_BACKENDS = {"shoal": ["shoal"], "gloo": ["gloo"], "both": ["shoal", "gloo"]}
_ROW = "{:<14}  {:>13}  {:<12}  {:>11}  {:>12}  {:>12}  {}"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=positive_int, default=2, metavar="N", help="processes (default: 2)")
    add(
        "-c",
        "--collectives",
        type=list_of(one_of(COLLECTIVES)),
        default=MAIN_COLLECTIVES,
        metavar="LIST",
        help=f"any of {', '.join(COLLECTIVES)}, with commas (default: the first five)",
    )
    add(
        "-s",
        "--sizes",
        type=list_of(parse_size),
        default=STANDARD_SIZES,
        metavar="LIST",
        help="in bytes, with commas (default: 64,4K,64K,1M,16M,128M)",
    )
    add("-d", "--dtype", choices=ITEM_SIZES, default="float32", help="(default: float32)")
    add("--shared", action="store_true", help="give Shoal buffers from shoal.empty")
    add("--backend", choices=_BACKENDS, default="shoal", help="both: in turns (default: shoal)")
    add("--seconds", type=positive_float, default=0.25, help="time per row (default: 0.25)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "--plot",
        nargs="?",
        const="shoal-bench.png",
        type=parse_chart_path,
        metavar="FILE",
        help="also draw bandwidth against size, as PNG, SVG or PDF (default: shoal-bench.png)",
    )


def run(options: argparse.Namespace) -> None:
    _check(options)
    if not options.json:
        print(f"ranks: {options.ranks}, dtype: {options.dtype}\n")
        heads = "collective", "size", "backend", "time (us)", "algbw (GB/s)", "busbw (GB/s)"
        print(_ROW.format(*heads, "check"), flush=True)

    results = []
    for result in _measure(options):
        results.append(result)
        if not options.json:
            print(_as_row(result), flush=True)
    if options.json:
        rows = [_as_json(result) for result in results]
        document = {"ranks": options.ranks, "dtype": options.dtype, "results": rows}
        print(json.dumps(document, indent=2))
    if options.plot:
        save_chart(results, options.plot)
        print(f"shoal: the chart is in {options.plot}", file=sys.stderr)

    if wrong := sum(not result.correct for result in results):
        raise CommandError(f"{wrong} of {len(results)} results were wrong")


def _check(options: argparse.Namespace) -> None:
    if options.plot:
        check_chart(options.plot)
    if options.shared and options.backend == "gloo":
        raise CommandError("--shared is for Shoal's buffers; use --backend shoal or both")
    if options.ranks > _MAX_RANKS:
        raise CommandError(f"{options.ranks} ranks are too many; the limit is {_MAX_RANKS}")
    needed = 2 * options.ranks * max(options.sizes)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise CommandError(
            f"buffers of {format_size(max(options.sizes))} on {options.ranks} ranks need "
            f"{needed / 2**30:.0f} GiB, and this machine has {memory / 2**30:.0f} GiB; "
            "lower --sizes or --ranks"
        )


def _measure(options: argparse.Namespace) -> Iterator[Result]:
    from shoal.bench.measure import backend_contender, measure
    from shoal.launch._spawn import spawn

    backends = _BACKENDS[options.backend]
    lockstep = Lockstep(options.ranks)

    def work() -> Iterator[Result]:
        contenders = [
            backend_contender(name, shared=options.shared and name == "shoal") for name in backends
        ]
        for collective in options.collectives:
            for size in options.sizes:
                cell = Cell.of_size(collective, options.dtype, options.ranks, size)
                yield from measure(cell, contenders, lockstep, options.seconds)

    with spawn(work, options.ranks, backends[0]) as results:
        yield from results


def _as_row(result: Result) -> str:
    return _ROW.format(
        result.cell.collective,
        format_size(result.cell.size),
        result.contender,
        f"{result.microseconds:,.1f}",
        f"{result.algorithm_bandwidth:.3f}",
        f"{result.bus_bandwidth:.3f}",
        "ok" if result.correct else "WRONG",
    )


def _as_json(result: Result) -> dict[str, object]:
    return {
        "collective": result.cell.collective,
        "backend": result.contender,
        "bytes": result.cell.size,
        "count": result.cell.count,
        "calls": result.calls,
        "time_us": result.microseconds,
        "algbw_gb_per_s": result.algorithm_bandwidth,
        "busbw_gb_per_s": result.bus_bandwidth,
        "correct": result.correct,
    }
