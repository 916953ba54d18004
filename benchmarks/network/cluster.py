"""Runs the contenders on two test hosts."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.collectives import against_mpi, through_torch
from benchmarks.hosts import INTERFACE, Host, make_hosts, write_remote_shell
from benchmarks.mpi_libraries import Mpi
from benchmarks.plan import Timings, collect
from shoal._command import CommandError
from shoal.bench.cells import Cell
from shoal.launch._spawn import usable_cores

GIGABIT = 10**9


@dataclass(frozen=True)
class Cluster:
    hosts: list[Host]
    ranks_per_host: int

    @property
    def ranks(self) -> int:
        return len(self.hosts) * self.ranks_per_host

    def place(self, rank: int) -> None:
        self.hosts[rank // self.ranks_per_host].enter()
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE

    def against_gloo(self, cells: list[Cell], seconds: float) -> Timings:
        return through_torch.measure_cells(cells, seconds, all_contenders=False, place=self.place)

    def against_open_mpi(self, cells: list[Cell], seconds: float) -> Timings:
        slots = ",".join(f"{host.name}:{self.ranks_per_host}" for host in self.hosts)
        options = ["--allow-run-as-root", "--host", slots]
        with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
            environment = {
                "PRTE_MCA_plm_ssh_agent": str(
                    write_remote_shell(self.hosts, Path(folder, "shell"))
                ),
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,tcp" if self.ranks_per_host == 1 else "self,sm,tcp",
                "OMPI_MCA_mpi_yield_when_idle": str(int(self.ranks > usable_cores())),
            }
            mpi = Mpi("openmpi", options, environment, self.hosts[0].prefix)
            # Each host would bind its ranks to the same cores as the other.
            return collect(against_mpi.measure(mpi, cells, seconds, bound=False))


@contextmanager
def two_hosts(ranks_per_host: int, bits_per_second: int | None = None) -> Iterator[Cluster]:
    if "SHOAL_SPLIT" in os.environ:
        raise CommandError("unset SHOAL_SPLIT: the test hosts are the nodes here")
    with make_hosts(2) as hosts:
        if bits_per_second:
            for host in hosts:
                host.limit_rate(bits_per_second)
        yield Cluster(hosts, ranks_per_host)
