"""A rank that forms two groups in a row with no torch, and prints one line about them."""

import sys

import numpy as np

import shoal
import shoal.launch

job = shoal.launch.find()
for _ in range(2):
    with shoal.Communicator.from_env(timeout=float(sys.argv[1]) if sys.argv[1:] else 100) as comm:
        total = np.array([comm.rank + 1.0])
        comm.all_reduce(total)
        assert total[0] == comm.size * (comm.size + 1) / 2
        nodes = comm.nodes
assert "torch" not in sys.modules
local = f"{job.local_rank}/{job.local_size}"
sys.stdout.write(f"<{job.launcher} {job.rank}/{job.size} {local} on {nodes}>\n")
