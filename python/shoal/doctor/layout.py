"""The doctor's report as text."""

import textwrap
from collections.abc import Iterator

from shoal.doctor.machine import GPU_BUILDS, Findings

_WIDTH = 100
_MOST_LINKS = 40
_MOST_NAMES = 8


def as_text(report: Findings) -> str:
    first, *others = report["nodes"]
    usual = _rows(first)
    sections = [_section(first["name"], usual)]
    for node in others:
        if rows := {label: row for label, row in _rows(node).items() if row != usual[label]}:
            sections.append(_section(f"{node['name']} differs in", rows))
    if alike := len(others) + 1 - len(sections):
        sections.append(f"Other nodes like {first['name']}: {alike}")
    if report["links"]:
        sections.append("\n".join(_links(report["links"])))
    sections += [_problem(problem, bool(others)) for problem in report["problems"]]
    return "\n\n".join(sections if report["problems"] else [*sections, "No problems found."])


def _section(title: str, rows: dict[str, list[str]]) -> str:
    return "\n".join([title, *(_hang(f"  {label:<15}", row) for label, row in rows.items())])


def _hang(label: str, lines: list[str]) -> str:
    indent = " " * len(label)
    wrapper = textwrap.TextWrapper(
        _WIDTH - len(label), break_long_words=False, break_on_hyphens=False
    )
    return label + f"\n{indent}".join(part for line in lines for part in wrapper.wrap(line))


def _rows(node: Findings) -> dict[str, list[str]]:
    cpu, ucx, verbs = node["cpu"], node["ucx"], node["verbs"]
    quota = "no quota" if cpu["quota"] is None else f"a quota of {cpu['quota']:g}"
    return {
        "CPU": [f"{cpu['model'] or 'unknown model'}, {cpu['cores']} cores"],
        "CPU features": [" ".join(cpu["features"]) or "none of note"],
        "Kernels": [cpu["kernels"]],
        "CPU limits": [f"{cpu['allowed']} CPUs allowed, {quota}"],
        "NUMA": [
            f"node {numa['index']}: CPUs {numa['cpus'] or 'none'}, {numa['bytes'] / 2**30:.0f} GiB"
            for numa in node["numa_nodes"]
        ],
        "torch": [_torch(node["torch"])],
        "UCX": [f"{ucx['version']}, {ucx['library']}" if ucx else "does not start"],
        "Transports": [" ".join(ucx["transports"]) if ucx else "none"],
        "Verbs": [", ".join(filter(None, [verbs["release"], verbs["library"]])) or "not installed"],
        "RDMA ports": [_port(port) for port in node["rdma_ports"]] or ["none"],
        "Locked memory": [_locked_memory(node["locked_memory"])],
        "GPUs": [line for gpu in node["gpus"] for line in _gpu(gpu)] or ["none"],
    }


def _torch(torch: Findings | None) -> str:
    if torch is None:
        return "not installed"
    gpus = [f"{name} {torch[key]}" for key, name in GPU_BUILDS.values() if torch[key]]
    build = ", ".join(gpus) or "CPU only"
    built_against = torch["shoal_built_against"] or "none"
    return f"{torch['version']} ({build}); Shoal was built against {built_against}"


def _near(device: Findings) -> str:
    return "" if device["numa_node"] is None else f", NUMA node {device['numa_node']}"


def _port(port: Findings) -> str:
    kind = "RoCE" if port["link_layer"] == "Ethernet" else port["link_layer"]
    gids = " ".join(str(gid["index"]) for gid in port["gids"])
    text = f"{port['name']} {port['state']}, {kind}, {port['gbit_per_s']:g} Gb/s{_near(port)}"
    return f"{text}, GIDs {gids}" if gids else text


def _locked_memory(memory: Findings) -> str:
    if memory["limit_bytes"] is None:
        return "unlimited"
    exemption = ", lifted by CAP_IPC_LOCK" if memory["exempt"] else ""
    return f"{memory['limit_bytes'] // 1024} KiB{exemption}"


def _gpu(gpu: Findings) -> Iterator[str]:
    yield f"{gpu['address']} {gpu['model'] or gpu['vendor']}{_near(gpu)}"
    if gpu["links"] is None:
        yield "  links unknown: hwloc needs its NVML or RSMI plugin and the GPU's driver"
    for link in gpu["links"] or []:
        yield f"  {link['kind']} to {link['peer']}, {link['gb_per_s']:g} GB/s"


def _links(links: list[Findings]) -> Iterator[str]:
    shown = sorted(links, key=lambda link: min(link["gb_per_s"]))[:_MOST_LINKS]
    yield "Links, the slowest first" + f" ({len(shown)} of {len(links)})" * (
        len(links) > len(shown)
    )
    table = [["from", "to", "ranks", "latency (us)", "GB/s there", "GB/s back", "transport"]]
    table += [
        [
            *link["nodes"],
            ", ".join(map(str, link["ranks"])),
            f"{link['latency_us']:.1f}",
            *(f"{speed:.3g}" for speed in link["gb_per_s"]),
            ", ".join(dict.fromkeys(link["transports"])),
        ]
        for link in shown
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _problem(problem: Findings, is_job: bool) -> str:
    parts = {"Problem": problem["what"], "Fix": problem["fix"]}
    if is_job and (nodes := problem["nodes"]):
        more = len(nodes) - _MOST_NAMES
        parts["On"] = ", ".join(nodes[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
    return "\n".join(_hang(f"{label + ':':<9}", text.splitlines()) for label, text in parts.items())
