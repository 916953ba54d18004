"""Measuring collectives through torch.distributed."""
