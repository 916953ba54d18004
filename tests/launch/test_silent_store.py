"""torch's TCPStore waits for ever for a server that is stopped or cut off. Start-up must not."""

import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import fetch, on_ranks, post

from shoal._library import core
from shoal.launch._torch_store import open_torch_store


@on_ranks(2, backend=None, limit=60, nodes=[0, 0])
def test_start_up_times_out_when_the_stores_supervisor_stops(rank, size):
    if rank == 0:
        descriptor, port = core.listen(0, True)
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        post("supervisor", (os.getpid(), port))
        return fetch("done")

    supervisor, port = fetch("supervisor")
    store, brief = dist.TCPStore("127.0.0.1", port), timedelta(seconds=0.3)
    meeting = mock.Mock(find=lambda _: str(port), host=lambda: "127.0.0.1")
    os.kill(supervisor, signal.SIGSTOP)
    try:
        with pytest.raises(dist.DistNetworkError, match="did not answer"):
            open_torch_store(mock.Mock(rank=1), meeting, brief)
        with pytest.raises(dist.DistBackendError, match=r"store on 127\.0\.0\.1 did not answer"):
            dist.init_process_group("shoal", store=store, rank=1, world_size=2, timeout=brief)
    finally:
        os.kill(supervisor, signal.SIGCONT)
        post("done")
