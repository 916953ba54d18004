"""The findings on a launched job: each node's, and the speed of the links between them."""

import statistics
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import shoal
from shoal._library import core
from shoal._together import all_gather
from shoal.doctor.machine import Findings

_TIMEOUT = timedelta(minutes=2)
_ROUND_TRIPS = 50
# Messages double in size until one takes this long, so that a slow link is as quick to test as a
# fast one. The fastest of the last few counts.
_SECONDS_A_MESSAGE = 0.03
_SIZES = [2**power for power in range(18, 27)]
_REPEATS = 4
_MOST_RETESTS = 16


def examine_job(machine: Findings) -> tuple[int, list[Findings], list[Findings]]:
    """Collective. Returns this rank, the nodes and the links."""
    shoal.init(timeout=_TIMEOUT)
    try:
        node_of = [shoal.node_of(rank) for rank in range(dist.get_world_size())]
        is_first = node_of.index(node_of[dist.get_rank()]) == dist.get_rank()
        found = _gather(machine if is_first else None)
        nodes = {node_of[rank]: node for rank, node in enumerate(found) if node}
        for index, node in nodes.items():
            node["name"] = f"node {index} ({node['name']})"
            node["ranks"] = [rank for rank, home in enumerate(node_of) if home == index]
        names = [nodes[index]["name"] for index in node_of]

        links = [link for pairs in core.link_schedule(node_of) for link in _test(pairs, names)]
        # Pairs can share a switch's uplink, so a link is slow only if it is with the rest idle.
        for index in core.slow_links(links)[:_MOST_RETESTS]:
            (links[index],) = _test([links[index]["ranks"]], names)
        return dist.get_rank(), list(nodes.values()), links
    finally:
        dist.destroy_process_group()


def _gather(value: Any) -> list[Any]:
    return all_gather(value, dist.group.WORLD)


def _test(pairs: Sequence[Sequence[int]], names: list[str]) -> list[Findings]:
    rank = dist.get_rank()
    own = next((pair for pair in pairs if rank in pair), None)
    ends = _gather(own and _measure(peer=sum(own) - rank, leads=rank == own[0]))
    return [
        {
            "ranks": list(pair),
            "nodes": [names[end] for end in pair],
            "transports": [ends[end]["transport"] for end in pair],
            "gb_per_s": [ends[end]["gb_per_s"] for end in pair],
            "latency_us": ends[pair[0]]["latency_us"],
        }
        for pair in pairs
    ]


def _measure(peer: int, leads: bool) -> Findings:
    """One end's figures. Each end sends while the other answers, and `leads` says which first."""
    buffer = torch.empty(_SIZES[-1], dtype=torch.uint8)
    if not leads:
        _answer(peer, buffer)
    figures = _probe(peer, buffer)
    if leads:
        _answer(peer, buffer)
    return {"transport": shoal.transport_to(peer), **figures}


def _probe(peer: int, buffer: torch.Tensor) -> Findings:
    def round_trips(size: int, count: int) -> list[float]:
        dist.send(torch.tensor([size, count]), peer)
        message, reply, seconds = buffer[:size].zero_(), buffer[:1], []
        for _ in range(count):
            start = time.perf_counter()
            dist.send(message, peer)
            dist.recv(reply, peer)
            seconds.append(time.perf_counter() - start)
        return seconds

    latency = statistics.median(round_trips(1, _ROUND_TRIPS)) / 2
    for size in _SIZES:
        if min(round_trips(size, 2)) > _SECONDS_A_MESSAGE + 2 * latency:
            break
    seconds = min(round_trips(size, _REPEATS))
    round_trips(0, 0)
    return {"latency_us": latency * 1e6, "gb_per_s": size / seconds / 1e9}


def _answer(peer: int, buffer: torch.Tensor) -> None:
    order = torch.ones(2, dtype=torch.int64)
    while order[1] > 0:
        dist.recv(order, peer)
        size, count = order.tolist()
        message, reply = buffer[:size], buffer[:1]
        for _ in range(count):
            dist.recv(message, peer)
            dist.send(reply, peer)
