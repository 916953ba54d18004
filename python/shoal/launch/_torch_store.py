"""A new store of torch's for ranks that have met."""

import threading
import time
from concurrent.futures import Future
from datetime import timedelta

import torch.distributed as dist

from shoal._library import core
from shoal.launch import Launch, Store

LOOPBACK = "127.0.0.1"


def await_key(rendezvous: Store, key: str, timeout: timedelta) -> str:
    deadline, nap = time.monotonic() + timeout.total_seconds(), 0.0002
    while (value := rendezvous.find(key)) is None:
        if time.monotonic() > deadline:
            raise RuntimeError(f"shoal: the job's {key} did not come within {timeout}")
        time.sleep(nap := min(2 * nap, 0.05))
    return value


def _connect(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Once connected, torch waits for the server's first answer with no timeout and no Ctrl-C."""
    store: Future[dist.TCPStore] = Future()

    def connect() -> None:
        try:
            store.set_result(dist.TCPStore(host, port, timeout=timeout))
        except Exception as error:
            store.set_exception(error)

    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(min(timeout.total_seconds(), threading.TIMEOUT_MAX))
    if not store.done():
        raise dist.DistNetworkError(
            f"shoal: rank 0 ({host}, port {port}) did not answer within {timeout}, so it is "
            "stopped, or its host is down or cut off"
        )
    return store.result()


def open_torch_store(
    launch: Launch, rendezvous: Store, timeout: timedelta, port: int = 0
) -> dist.TCPStore:
    """Collective. Rank 0 keeps it, by default on a free port."""
    if launch.rank != 0:
        port = int(await_key(rendezvous, "port", timeout))
        return _connect(rendezvous.host() or LOOPBACK, port, timeout)
    # Left to itself, torch listens on every address.
    if not (listener := core.listen(port, launch.is_on_one_host)):
        raise RuntimeError(f"shoal: cannot listen on port {port}: another program or job has it")
    descriptor, port = listener
    rendezvous.set("port", str(port))
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
