"""How the nodes of a job meet, before each start of their ranks, and learn of each other's end."""

import argparse
import contextlib
import os
from datetime import timedelta

from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    registry,
)

from shoal import launch
from shoal._command import CommandError
from shoal._compat.elastic import parse_rendezvous_config
from shoal._library import core
from shoal.launch._torch_store import LOOPBACK, await_key, open_torch_store

_CLUSTER_LAUNCHERS = ("srun", "Open MPI", "MPICH", "Intel MPI")


class Nodes(RendezvousHandler):
    """In place of torchrun's static rendezvous, whose one store outlives a restart.

    A node that came back would read its old keys there, and start without the others.
    """

    def __init__(self, node: launch.Launch, timeout: timedelta, store_port: int = 0) -> None:
        self.node = node
        self._timeout = timeout
        self._store_port = store_port
        self._stack = contextlib.ExitStack()

    def next_rendezvous(self) -> RendezvousInfo:
        self.shutdown()
        node = self.node
        self._rendezvous = self._stack.enter_context(launch.meet(node, self._timeout))
        self._finished = 0
        store = open_torch_store(node, self._rendezvous, self._timeout, self._store_port)
        # Node 0 learns from another which of its addresses can be reached.
        if node.rank == node.size - 1:
            self._rendezvous.set("address", self._rendezvous.host() or LOOPBACK)
        address = self._rendezvous.host() or await_key(self._rendezvous, "address", self._timeout)
        return RendezvousInfo(store, node.rank, node.size, RendezvousStoreInfo(address, store.port))

    def lost_node(self) -> int | None:
        """A node that has failed or died. One that has finished stays until all have."""
        try:
            left = self._rendezvous.find(core.LEFT_KEY)
            return None if left is None or self._rendezvous.find("finished") else int(left)
        except RuntimeError:
            return 0

    def finish(self) -> bool:
        """Says that this node's ranks have succeeded. Returns whether every node's have."""
        with contextlib.suppress(RuntimeError):  # lost_node() tells.
            self._rendezvous.set(f"finished-{self.node.rank}", "yes")
            while self.node.rank == 0 and self._rendezvous.find(f"finished-{self._finished}"):
                self._finished += 1
            if self._finished == self.node.size:
                self._rendezvous.set("finished", "yes")
            return bool(self._rendezvous.find("finished"))
        return False

    def shutdown(self) -> bool:
        self._stack.close()
        return True

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "shoal"

    def get_run_id(self) -> str:
        return "shoal"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        self.shutdown()


def choose_rendezvous(options: argparse.Namespace) -> RendezvousHandler:
    least, most = options.nnodes or (1, 1)
    if options.rdzv_endpoint and most > 1:
        parameters = RendezvousParameters(
            os.environ.get("PET_RDZV_BACKEND", "c10d"),
            options.rdzv_endpoint,
            os.environ.get("PET_RDZV_ID", "none"),
            least,
            most,
            **parse_rendezvous_config(os.environ.get("PET_RDZV_CONF", "")),
        )
        return registry.get_rendezvous_handler(parameters)
    if least != most:
        raise CommandError("--nnodes MIN:MAX needs --rdzv-endpoint")
    node = _this_node(options, most)
    timeout = launch.duration(options.timeout)
    return Nodes(node, timeout, options.master_port or 0 if node.size == 1 else 0)


def _this_node(options: argparse.Namespace, count: int) -> launch.Launch:
    if options.node_rank is None and options.nnodes != (1, 1):
        found = launch.find()
        if found.launcher in _CLUSTER_LAUNCHERS and (not options.nnodes or count == found.size):
            return found
    node: launch.Launch = core.Launch()
    node.launcher, node.size, node.rank = "shoal run", count, options.node_rank or 0
    if node.rank >= count:
        raise CommandError(f"--node-rank is {node.rank}, but must be below --nnodes, {count}")
    if count > 1:
        if options.node_rank is None or not options.master_addr:
            raise CommandError(
                f"a job of {count} nodes needs this command on each, with --node-rank and "
                "--master-addr. srun or mpirun can start it on all of them, and supply both."
            )
        node.host, node.port = options.master_addr.strip("[]"), options.master_port or 29500
    return node
