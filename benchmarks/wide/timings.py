"""Tables of speed-ups, with a row for each case and a column for each size."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.report import Targets, print_table
from shoal.launch._spawn import spawn


class Timings:
    def __init__(self, title: str, method: str) -> None:
        self._title, self._method = title, method
        self._cells: dict[tuple[str, str], tuple[float, float]] = {}

    def add(self, case: str, size: str, ours: float, peer: float) -> None:
        """The times are in seconds."""
        self._cells[case, size] = ours, peer / ours

    def add_best(self, case: str, size: str, seconds: Mapping[str, float]) -> None:
        """Shoal against the fastest of the others."""
        peers = [time for name, time in seconds.items() if name != "Shoal"]
        self.add(case, size, seconds["Shoal"], min(peers))

    def add_from_process(
        self, work: Callable[[], Iterable[tuple[str, str, Mapping[str, float]]]]
    ) -> None:
        """Runs `work` on one rank. It gives the arguments of `add_best`."""
        with spawn(work, 1, "shoal") as results:
            for result in results:
                self.add_best(*result)

    def print(self, targets: Targets) -> None:
        cases: Sequence[str]
        cases, sizes = (list(dict.fromkeys(names)) for names in zip(*self._cells, strict=True))
        print(f"### {self._title}\n\n{self._method}\n")
        print_table(
            ["", *sizes], ([case, *(self._cell(case, size) for size in sizes)] for case in cases)
        )

        ratios = {key: ratio for key, (_, ratio) in self._cells.items()}
        worst = min(ratios, key=ratios.__getitem__)
        behind = sum(ratio < 1 for ratio in ratios.values())
        measured = (
            f"{geometric_mean(ratios.values()):.2f}x in geometric mean; {behind} of {len(ratios)} "
            f"behind; {ratios[worst]:.2f}x at worst ({', '.join(worst)})"
        )
        targets.add(self._title, "1x in every cell", measured, not behind)

    def _cell(self, case: str, size: str) -> str:
        if (case, size) not in self._cells:
            return ""
        seconds, ratio = self._cells[case, size]
        speedup = f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2f}x"
        return f"{speedup if ratio >= 1 else f'**{speedup}**'} ({format_seconds(seconds)})"


def format_seconds(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"
