"""Several hosts on one machine, for tests and benchmarks.

    with make_hosts(2) as (first, second):
        first.limit_rate(10**9)
        subprocess.run([*second.prefix, "ping", first.address])

A host is a set of network, mount and host-name namespaces. Its `eth0` leads to a bridge in one more
namespace, the switch, and no route leads anywhere else. Nothing has a name on this machine: each
namespace is held by a process that ends with its maker. Files and processes are common to all.
"""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

INTERFACE = "eth0"

_PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "nft": "nftables"}
_KINDS = ["net", "uts", "mnt"]
_CLONE_FS = 0x200

# Programs list interfaces from /sys, which shows the network of whoever mounted it. Before that, a
# tmpfs in the same place holds the host's own /etc/hosts.
_HOLD = """
mount -t tmpfs tmpfs /sys
printf %s "$2" > /sys/hosts
mount --bind /sys/hosts /etc/hosts
umount /sys
mount -t sysfs sysfs /sys
echo "$1" > /proc/sys/kernel/hostname
ip link set lo up
echo ready
exec cat
"""


class HostError(RuntimeError):
    """This machine cannot make such hosts."""


@dataclass(frozen=True)
class Namespaces:
    name: str
    holder: int

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows it here, in the current folder."""
        kinds = ["--net", "--uts", "--mount"]
        return ["nsenter", f"--target={self.holder}", *kinds, "env", f"--chdir={os.getcwd()}"]

    def enter(self) -> None:
        """Moves the calling thread here, with all that it starts from now on."""
        libc = ctypes.CDLL(None, use_errno=True)
        folder = os.getcwd()
        # Threads that share a current folder cannot change their mount namespace.
        libc.unshare(_CLONE_FS)
        for kind in _KINDS:
            with open(f"/proc/{self.holder}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0) != 0:
                    raise HostError(f"cannot enter {self.name}: {os.strerror(ctypes.get_errno())}")
        os.chdir(folder)

    def run(self, *command: str, input: str = "") -> str:
        done = subprocess.run([*self.prefix, *command], input=input, capture_output=True, text=True)
        if done.returncode != 0:
            raise HostError(f"`{shlex.join(command)}` failed on {self.name}: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(commands) + "\n")


@dataclass(frozen=True)
class Host(Namespaces):
    """Can be pickled, and used from any process, on any of the hosts."""

    address: str
    switch: Namespaces

    def add_bridge(self, name: str = "docker0", address: str = "172.17.0.1/16") -> None:
        """Adds a running bridge that leads only to a container, as Docker does on every host."""
        self.ip(
            f"link add {name} up type bridge",
            f"address add {address} dev {name}",
            f"link add {name}-port up master {name} type veth peer name {name}-end",
            f"link set {name}-end up",
        )

    def bytes_sent(self, interface: str = INTERFACE) -> int:
        """As the kernel counts them, with headers."""
        counter = f"/proc/{self.holder}/root/sys/class/net/{interface}/statistics/tx_bytes"
        return int(Path(counter).read_text())

    def limit_rate(self, bits_per_second: int, interface: str = INTERFACE) -> None:
        """Limits what this host sends."""
        # The burst must hold the largest packet that TCP hands down, 64 KiB and its headers.
        shape = f"tbf rate {bits_per_second}bit burst 128kb latency 50ms"
        self.run("tc", "qdisc", "replace", "dev", interface, "root", *shape.split())

    def lose_packets(self, share: float = 1) -> None:
        """From now on the switch silently drops this share of the IP packets to and from `eth0`.

        1 is a partition, and 0 ends it.
        """
        drop = f"meta protocol != arp numgen random mod 10000 <= {round(share * 10000) - 1}"
        rules = "".join(
            f'{side} "{_port(self, INTERFACE)}" {drop} counter drop\n'
            for side in ("iifname", "oifname")
            if share > 0
        )
        table = f"table bridge {self.name}"
        chain = f"chain loss {{\ntype filter hook forward priority 0\n{rules}}}"
        self.switch.run(
            "nft", "-f", "-", input=f"{table}\ndelete {table}\n{table} {{\n{chain}\n}}\n"
        )

    def packets_lost(self) -> int:
        """Since the last call of lose_packets."""
        listing = json.loads(self.switch.run("nft", "--json", "list", "table", "bridge", self.name))
        steps = [
            step for item in listing["nftables"] for step in item.get("rule", {}).get("expr", [])
        ]
        return sum(step["counter"]["packets"] for step in steps if "counter" in step)

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """A silent partition, or a pause, for the length of the block."""
        self.lose_packets(1)
        try:
            yield
        finally:
            self.lose_packets(0)

    def unplug(self, interface: str = INTERFACE) -> None:
        """Pulls the cable: the host loses its carrier, and not even ARP finds it."""
        self.switch.ip(f"link set {_port(self, interface)} down")


@cache
def why_no_hosts() -> str | None:
    """What keeps this process from making hosts, if anything does."""
    for tool, package in _PACKAGES.items():
        if not shutil.which(tool):
            return f"test hosts need `{tool}`, from the package {package}"
    try:
        with _hold("trial", {}):
            return None
    except HostError as error:
        return f"test hosts need root, with the right to make network namespaces ({error})"


@contextmanager
def make_hosts(count: int, *, loopback_names: bool = False) -> Iterator[list[Host]]:
    """Hosts `host0`, `host1`, ... at 10.77.0.1, 10.77.0.2, ..., which know each other's names.

    With `loopback_names`, a host's own name resolves to 127.0.1.1, as Debian sets it up.
    """
    if reason := why_no_hosts():
        raise HostError(reason)
    addresses = {f"host{index}": _address(0, index) for index in range(count)}
    with ExitStack() as stack:
        switch = Namespaces("switch", stack.enter_context(_hold("switch", {})))
        hosts = []
        for name, address in addresses.items():
            known = addresses | ({name: "127.0.1.1"} if loopback_names else {})
            hosts.append(Host(name, stack.enter_context(_hold(name, known)), address, switch))
        add_network(hosts, INTERFACE, 0)
        yield hosts


def add_network(hosts: Sequence[Host], interface: str, subnet: int) -> list[str]:
    """Joins `hosts` by a new bridge, with addresses in 10.77.`subnet`.0/24, and returns those."""
    bridge = f"bridge{subnet}"
    hosts[0].switch.ip(
        f"link add {bridge} up type bridge",
        *(
            f"link add {_port(host, interface)} up master {bridge} "
            f"type veth peer name {interface} netns {host.holder}"
            for host in hosts
        ),
    )
    addresses = [_address(subnet, index) for index in range(len(hosts))]
    for host, address in zip(hosts, addresses, strict=True):
        # Asking for the link's state makes the kernel notice the carrier now, not within a second.
        host.ip(
            f"address add {address}/24 dev {interface}",
            f"link set {interface} up",
            f"link show {interface}",
        )
    hosts[0].switch.ip(*(f"link show {_port(host, interface)}" for host in hosts))
    return addresses


def write_remote_shell(hosts: Sequence[Host], path: Path) -> Path:
    """Writes a stand-in for ssh, for launchers: `path HOST COMMAND...`."""
    cases = "".join(
        f'  {host.name}) shift; exec {shlex.join(host.prefix)} sh -c "$*" ;;\n' for host in hosts
    )
    path.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\necho "no host $1" >&2\nexit 255\n')
    path.chmod(0o755)
    return path


def _address(subnet: int, index: int) -> str:
    return f"10.77.{subnet}.{index + 1}"


def _port(host: Host, interface: str) -> str:
    """The switch's end of a host's cable."""
    return f"{host.name}-{interface}"


@contextmanager
def _hold(name: str, known: dict[str, str]) -> Iterator[int]:
    names = "".join(f"{at} {host}\n" for host, at in ({"localhost": "127.0.0.1"} | known).items())
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "--mount", "sh", "-ec", _HOLD, "sh", name, names],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as holder:
        try:
            assert holder.stdout is not None
            if (answer := holder.stdout.readline().strip()) != "ready":
                raise HostError(answer)
            yield holder.pid
        finally:
            holder.kill()
