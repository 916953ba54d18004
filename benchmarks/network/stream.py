"""What plain TCP carries between two hosts."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.hosts import Host

_BYTES = 32 * 2**20
_TRIES = 3


def bytes_per_second(first: Host, second: Host) -> float:
    """In each direction, with both busy. The best of a few tries."""
    data = bytes(_BYTES)
    spaces = [bytearray(_BYTES), bytearray(_BYTES)]
    one, other = _connect(first, second)
    times = []
    with one, other, ThreadPoolExecutor(4) as threads:
        for _ in range(_TRIES):
            start = time.perf_counter()
            sends = [threads.submit(end.sendall, data) for end in (one, other)]
            list(threads.map(_receive, (one, other), spaces))
            times.append(time.perf_counter() - start)
            for send in sends:
                send.result()
    return _BYTES / min(times)


def _receive(end: socket.socket, space: bytearray) -> None:
    if end.recv_into(space, len(space), socket.MSG_WAITALL) != len(space):
        raise ConnectionError("the stream between the hosts ended early")


def _connect(first: Host, second: Host) -> tuple[socket.socket, socket.socket]:
    def connect() -> tuple[socket.socket, socket.socket]:
        first.enter()
        with socket.create_server((first.address, 0)) as server:
            second.enter()
            client = socket.create_connection(server.getsockname())
            return server.accept()[0], client

    # Only that thread moves, and a socket stays on the host where it was made.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(connect).result()
