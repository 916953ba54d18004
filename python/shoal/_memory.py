"""Tensors in memory that a node's ranks share."""

from collections.abc import Sequence

import torch

from shoal._native import native


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.empty`, but collectives on the tensor or its slices need no staging copy.

    The call is local: ranks need not allocate alike, and no group has to exist yet. A forked child
    shares the contents with its parent, as after `Tensor.share_memory_()`, until the parent frees
    the tensor.
    """
    # The meta device checks the arguments, and words its complaints, as torch.empty does.
    like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    tensor: torch.Tensor = native.empty(like.shape, like.dtype)
    return tensor
