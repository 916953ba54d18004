"""Well-formed inputs for each C++ target, from which libFuzzer starts."""

import struct
from importlib.metadata import version

VERSION = version("shoal")


def pack(*items):
    return "".join(f"{len(item)}:{item}" for item in items)


def text(value):
    return struct.pack("Q", len(value)) + value


def check(key):
    return b"\5" + struct.pack("Q", 1) + text(key)


def message(kind, number=0, body=b"text"):
    return struct.pack("Qiiii", number, 1, kind, 2, -1) + body


def record(kind, tag=0, payload=b""):
    byte = 20
    return struct.pack("BBiQQQ", kind, byte, tag, 0, 16, len(payload)) + payload


CARD = pack("socket", "0", "kernel", "11", "", pack("10.0.0.7"))

LAUNCHES = [
    "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=[::1] MASTER_PORT=1234",
    "TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True",
    "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=2 MASTER_ADDR=a",
    "PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1",
    "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[01-04]",
    "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=4 LOCAL_RANK=3 PET_MASTER_ADDR=a",
    "SHOAL_SPLIT=0,1,0 SHOAL_VERBOSE=1 SHOAL_INTERFACES=^eth1,fd00::7 OMP_NUM_THREADS=4",
    "SHOAL_SPLIT=2 SHOAL_INTERFACES=eth,10.0.0.9 MKL_NUM_THREADS=2,1",
]

SEEDS = {
    "slurm": ["rack[1-2]-node[007-010,15],login", "4(x2),3"],
    "environment": [launch.replace(" ", "\n") for launch in LAUNCHES],
    "pmi": [
        "cmd=my_kvsname kvsname=k rc=0\ncmd=barrier_out\ncmd=get_result rc=0 value=ab,80,10.0.0.7\n"
    ],
    "store_server": [
        b"\0\xce\xf7\x85\x3c" + check(b"shoal-greeting job\n2 1"),
        b"\1" + text(b"key") + text(b"value") + check(b"key") + b"\3" + text(b"key"),
    ],
    "store_client": [b"wa\0" + text(b"value"), b"wr" + text(b"reason"), b"\1\1"],
    "cpu_list": ["0-3,8,4090-4095\n"],
    "cgroup": ["0::/job\n|max 100000|150000 100000", "4:cpu,cpuacct:/a/b\n|||50000|100000"],
    "rdma": [
        f"4: ACTIVE|{layer}|100 Gb/sec (4X EDR)|fe80:0000:1|RoCE v2|0|0-3|mlx5_0|CapEff:\t4000|"
        "0 0 4294967295|/opt|echo MLNX_OFED_LINUX-5.8:"
        for layer in ("InfiniBand", "Ethernet")
    ],
    "packing": [pack("a", "", pack("b", "c"))],
    "discovery": [f"{CARD}|{pack('y', '0')}|{pack('key', 'value')}"],
    "store_values": [f"{VERSION} socket 1 2 0 {discovery}" for discovery in (0, 1)]
    + [pack("3", "why")],
    "all_gather": [pack(VERSION, "2", CARD), pack(VERSION, "2", "why", "3")],
    "link_messages": [
        b"|".join([message(2), message(2, 1), message(kind, 1)]) for kind in range(7)
    ],
    "messages": [
        b"|".join([record(0), record(3, 0, bytes(8)), record(3, 0, bytes(8)), record(1)]),
        b"|".join([record(0, 0, bytes(16)), record(0, 1, bytes(16)), record(0, 2), record(2)]),
    ],
    # It is read from the end: the type's code, bits and lanes come last.
    "dlpack": [
        bytes([*range(20, 0, -1), 1, 3, 1, bits, code])
        for code, bits in [(0, 8), (4, 16), (2, 32), (5, 64), (5, 128)]
    ],
}
