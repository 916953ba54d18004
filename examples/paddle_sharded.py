"""Trains a PaddlePaddle model with its optimizer's state divided among the ranks.

    mpirun -n 2 python examples/paddle_sharded.py

Each rank gets the mean gradient of its own slice of the weights by reduce_scatter, which Paddle's
CPU group lacks. It updates that slice, and an all_gather gives every rank the new weights.
"""

from collections.abc import Callable, Iterator
from typing import Any

import paddle

import shoal

BATCH = 96


class ShardedOptimizer:
    """Wraps an optimizer that treats each element alike, such as SGD, Adam or AdamW.

    The parameters must be float32. One that has no gradient counts as having a zero gradient.
    """

    def __init__(
        self, comm: shoal.Communicator, parameters: list[Any], make: Callable[[list[Any]], Any]
    ) -> None:
        self.comm = comm
        for parameter in parameters:
            comm.broadcast(parameter)
        self.parameters = [p for p in parameters if not p.stop_gradient]
        count = sum(p.size for p in self.parameters)
        share = -(-count // comm.size)

        # Shared memory needs no staging copy. This holds the gradients, and then the new weights.
        memory = comm.empty(share * comm.size)
        memory[count:] = 0
        self.flat = paddle.from_dlpack(memory)
        self.pieces, first = [], 0
        for parameter in self.parameters:
            piece = memory[first : first + parameter.size].reshape(parameter.shape)
            piece[...] = parameter.numpy()
            self.pieces.append(paddle.from_dlpack(piece))
            first += parameter.size

        mine = paddle.nn.initializer.Assign(memory.reshape(comm.size, share)[comm.rank].copy())
        self.shard = paddle.create_parameter([share], "float32", default_initializer=mine)
        self.shard.grad = paddle.zeros([share])
        self.optimizer = make([self.shard])

    @paddle.no_grad()
    def step(self) -> None:
        """Updates the weights, and clears their gradients."""
        for parameter, piece in zip(self.parameters, self.pieces, strict=True):
            piece.zero_() if parameter.grad is None else paddle.assign(parameter.grad, piece)
            parameter.clear_gradient()
        self.comm.reduce_scatter(self.flat, self.shard.grad, op="avg")
        self.optimizer.step()
        self.comm.all_gather(self.shard, self.flat)
        for parameter, piece in zip(self.parameters, self.pieces, strict=True):
            paddle.assign(piece, parameter)


def make_model() -> Any:
    nn = paddle.nn
    return nn.Sequential(
        nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 1)
    )


def make_optimizer(parameters: list[Any]) -> Any:
    return paddle.optimizer.AdamW(learning_rate=3e-3, parameters=parameters)


def batches(steps: int) -> Iterator[tuple[Any, Any]]:
    """The same on every rank."""
    paddle.seed(1)
    for _ in range(steps):
        inputs = paddle.randn([BATCH, 8])
        yield inputs, inputs.sin().sum(axis=1, keepdim=True)


def train(comm: shoal.Communicator, model: Any, steps: int) -> Iterator[float]:
    """Gives each step's loss over the whole batch."""
    optimizer = ShardedOptimizer(comm, model.parameters(), make_optimizer)
    mine = slice(comm.rank, None, comm.size)
    for inputs, targets in batches(steps):
        # The ranks' mean is then the batch's, even if their shares of it differ.
        loss = (model(inputs[mine]) - targets[mine]).square().sum() * (comm.size / BATCH)
        loss.backward()
        optimizer.step()
        comm.all_reduce(loss, op="avg")
        yield float(loss)


def main() -> None:
    paddle.set_device("cpu")
    paddle.seed(0)
    with shoal.Communicator.from_env() as comm:
        for step, loss in enumerate(train(comm, make_model(), 200), start=1):
            if comm.rank == 0 and step % 20 == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
