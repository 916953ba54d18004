"""ZeRO optimizers, which replace both torch's and DistributedDataParallel."""

from shoal.optim._base import ShardedOptimizer
from shoal.optim._rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "ShardedOptimizer"]
