"""The MPI libraries in build/peers, and how to start their ranks. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


def prefix_of(name: str) -> Path:
    return Path(__file__).resolve().parent.parent / "build" / "peers" / name


def _for_mpi4py(name: str) -> dict[str, str]:
    return {"MPI4PY_LIBMPI": str(prefix_of(name) / "lib")}


@dataclass(frozen=True)
class Mpi:
    name: str
    options: list[str]
    environment: dict[str, str]
    # A command that the launcher runs under.
    wrapper: Sequence[str] = ()

    def command(self, ranks: int, bound: bool) -> list[str]:
        """The program follows it. `bound` ranks get a core each."""
        launcher = str(prefix_of(self.name) / "bin" / "mpiexec")
        binding = ["--bind-to", "core" if bound else "none"]
        return [*self.wrapper, launcher, *self.options, *binding, "-n", str(ranks)]


# The environments keep the ranks to shared memory and loopback.
LIBRARIES = {
    "openmpi": Mpi(
        "openmpi",
        ["--allow-run-as-root", "--oversubscribe"],
        {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"} | _for_mpi4py("openmpi"),
    ),
    "mpich": Mpi(
        "mpich",
        ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"],
        {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
        | _for_mpi4py("mpich"),
    ),
}
