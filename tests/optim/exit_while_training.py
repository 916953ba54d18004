"""Usage: exit_while_training.py FOLDER. Prints the status of each exit.

Pairs of ranks run off the end of this file with an optimizer at work. Unlike the ranks of other
tests, they go through the whole of the interpreter's shutdown.
"""

import gc
import itertools
import os
import sys

import torch
import torch._dynamo  # Every optimizer imports it, which is slow.
import torch.distributed as dist

import shoal.optim

SIZE = 2
LAST_CALLS = ["step", "backward", "backward on rank 0", "failed backward"]


def fork_ranks():
    """Returns the job and the rank in each child. The parent exits when all are done."""
    for job in itertools.product(["shoal", "gloo"], LAST_CALLS):
        for rank in range(SIZE):
            if os.fork() == 0:
                return job, rank
        for _ in range(SIZE):
            print(*job, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    sys.exit()


gc.freeze()
(backend, last_call), rank = fork_ranks()
store = dist.FileStore(f"{sys.argv[1]}/{backend} {last_call}", SIZE)
dist.init_process_group(backend, store=store, rank=rank, world_size=SIZE)
model = torch.nn.Linear(1000, 1000)
optimizer = shoal.optim.AdamW(model.parameters())
loss = model(torch.ones(1000)).sum()
if last_call == "failed backward":
    model.weight.register_hook(lambda _: 1 / 0)
    try:
        loss.backward()
    except ZeroDivisionError:
        sys.exit()
if last_call != "backward on rank 0" or rank == 0:
    loss.backward()
if last_call == "step":
    optimizer.step()
