"""Markdown tables of times, speed-ups and targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.plan import Timings
from shoal.bench.cells import Cell
from shoal.bench.sizes import format_size

# A peer's time over Shoal's.
Speedups = dict[Cell, float]
Row = Sequence[str]


def speedups(timings: Timings, peer: str, ours: str) -> Speedups:
    return {cell: times[peer] / times[ours] for cell, times in timings.items() if peer in times}


def only(ratios: Speedups, keep: Callable[[Cell], bool]) -> Speedups:
    return {cell: ratio for cell, ratio in ratios.items() if keep(cell)}


def print_table(heads: Row, rows: Iterable[Row], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` are aligned right."""
    table = [heads, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * (w - 1) + ("-" if i < text_columns else ":") for i, w in enumerate(widths)]
    for row in [heads, rule, *table[1:]]:
        fields = (
            text.ljust(width) if i < text_columns else text.rjust(width)
            for i, (text, width) in enumerate(zip(row, widths, strict=True))
        )
        print("|", " | ".join(fields), "|")
    print(flush=True)


def print_timings(
    title: str, timings: Timings, contenders: Mapping[str, str], ratios: Mapping[str, Speedups]
) -> None:
    """`contenders` maps names to column heads. Columns with no figures are left out."""
    columns = {
        head: {cell: _number(times[name]) for cell, times in timings.items() if name in times}
        for name, head in contenders.items()
    }
    means = dict.fromkeys(columns, "")
    for head, column in ratios.items():
        columns[head] = {cell: _ratio(ratio) for cell, ratio in column.items()}
        means[head] = _ratio(geometric_mean(column.values())) if column else ""
    heads = [head for head, column in columns.items() if column]

    rows = [
        [cell.collective, format_size(cell.size), *(columns[head].get(cell, "") for head in heads)]
        for cell in timings
    ]
    rows.append(["geometric mean", "", *(means[head] for head in heads)])
    print(f"### {title}\n")
    print_table(["collective", "size", *heads], rows)


class Targets:
    """A target on no cells, as in a partial run, is left out."""

    def __init__(self) -> None:
        self._rows: list[Row] = []

    def add(self, what: str, target: str, measured: str, met: bool) -> None:
        self._rows.append([what, target, measured, "met" if met else "**missed**"])

    def mean_at_least(self, bound: float, what: str, ratios: Speedups) -> None:
        if ratios:
            mean = geometric_mean(ratios.values())
            self.add(what, f"{bound}x in geometric mean", _ratio(mean), mean >= bound)

    def each_at_least(self, bound: float, what: str, ratios: Speedups) -> None:
        if not ratios:
            return
        worst = min(ratios, key=ratios.__getitem__)
        measured = f"{_ratio(ratios[worst])} at worst ({worst.collective}, "
        measured += f"{format_size(worst.size)})"
        if misses := sum(ratio < bound for ratio in ratios.values()):
            measured += f"; {misses} of {len(ratios)} cells below"
        self.add(what, f"{bound}x in every cell", measured, not misses)

    def print(self) -> None:
        print("## Targets\n")
        print_table(["comparison", "target", "measured", "outcome"], self._rows, text_columns=4)


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _ratio(value: float) -> str:
    return f"{_number(value)}x"
